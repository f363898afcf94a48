# examples/train_bytes.py
defaults: [paceline, _self_]

epochs: 4
lr: 6e-3
model: {width: 64, layers: 2, heads: 4}
data:
  path: null       # Any text file. With none, the source of Python's standard library.
  length: 64       # Bytes in an example
  examples: 6000   # The most that are taken from the text
  batch_size: 16
memory:
  baseline: true
