run_dir: lone_steps/preempted
seed: 0
timeout_s: 600.0
device: cpu
backend: auto
precision: fp32
clip_norm: null
sync:
  name: diloco
  every: 3
  max_share: 0.05
  warmup_steps: 0
  check_finite: true
  optimizer_state: local
  offload: false
  transport: auto
  compress: none
  overlap_steps: 0
  local_buffers: []
  outer_lr: 0.7
  outer_momentum: 0.9
  local_share: 0.5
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
checkpoint:
  every: null
  every_s: null
  keep: 2
stop:
  max_steps: null
  metric: null
  mode: min
  patience: null
