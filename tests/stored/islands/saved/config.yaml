run_dir: saved
seed: 0
timeout_s: 600.0
device: cpu
backend: auto
precision: fp32
clip_norm: null
sync:
  name: sparse_link
  every: 2
  max_share: 0.05
  warmup_steps: 0
  check_finite: true
  optimizer_state: local
  offload: false
  transport: auto
  compress: sparse
  overlap_steps: 0
  local_buffers: []
  island_size: 2
  balance:
  - 2.0
  - 1.0
  - 2.0
  - 3.0
  block: 6
  outer_lr: 0.6
  error_decay: 0.95
data:
  batch_size: 2
  micro_batch_size: null
  shuffle: true
  drop_last: false
  num_workers: 0
memory:
  limit: null
  preallocate: null
  cache_fraction: null
  baseline: false
  budget: null
  shard: none
  offload_optimizer: false
checkpoint:
  every: 100
  every_s: null
  keep: 1
stop:
  max_steps: 3
  metric: null
  mode: min
  patience: null
