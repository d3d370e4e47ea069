extends: pkg://team/presets/base.yaml
name: demo
seed: 0
accelerator: cpu
devices: 2

model: model.py:net
loss: torch.nn:CrossEntropyLoss
data:
  train: {name: model.py:points, args: {count: 320, seed: 0}}
  val: {name: model.py:points, args: {count: 101, seed: 1}}
  batch_size: 16
optimizer: {name: adamw, args: {lr: 0.01}}
max_epochs: 4
