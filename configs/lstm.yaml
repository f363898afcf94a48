# examples/train_lstm.py, with plain averaging. Each lstm_RULE.yaml changes the rule.
defaults: [paceline, _self_]

epochs: 4
lr: 1e-2
clip_norm: 1.0
model: {width: 128, layers: 1}
data:
  path: null       # Any text file. With none, the source of Python's standard library.
  length: 35       # Bytes in an example
  examples: 12000  # The most that are taken from the text
  batch_size: 80
sync:
  every: 10
memory:
  baseline: true
stop:
  metric: valid_loss
  patience: 2
