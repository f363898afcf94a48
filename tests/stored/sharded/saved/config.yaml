run_dir: saved
seed: 0
timeout_s: 600.0
device: cpu
backend: auto
precision: fp32
clip_norm: null
sync:
  name: gradient
  every: 10
  max_share: 0.05
  warmup_steps: 0
  check_finite: true
  optimizer_state: local
  offload: false
  transport: auto
  compress: none
  overlap_steps: 0
  local_buffers: []
  reduce: mean
data:
  batch_size: 32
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
  shard: optimizer
  offload_optimizer: false
checkpoint:
  every: 2
  every_s: null
  keep: 2
stop:
  max_steps: null
  metric: null
  mode: min
  patience: null
