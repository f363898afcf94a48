defaults:
  - lstm
  - override sync: async_downpour
  - _self_

sync:
  every: 2   # Summed changes overshoot when each covers many steps.
