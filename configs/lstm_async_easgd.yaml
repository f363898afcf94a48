defaults:
  - lstm
  - override sync: async_easgd
  - _self_
