defaults:
  - lstm
  - override sync: easgd
  - _self_
