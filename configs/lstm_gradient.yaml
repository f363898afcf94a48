defaults:
  - lstm
  - override sync: gradient
  - _self_
