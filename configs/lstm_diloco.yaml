defaults:
  - lstm
  - override sync: diloco
  - _self_

sync:
  outer_momentum: 0.5   # 0.9 suits runs of hundreds of syncs.
