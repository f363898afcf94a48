# Any key can be set on the command line too. `python train.py --cfg job` prints them all.
defaults:
  - paceline
  - override sync: average   # Or gradient, diloco, slow_link, ...
  - _self_

# Keys of your own go here, or in data.
epochs: 3
lr: 2e-3
width: 256

data:
  examples: 8000
  batch_size: 32   # For each rank. auto finds the largest that fits.
memory:
  baseline: true   # Report each rank's memory beside a run on one device.
