# Learns the digits 0 to 4, to give config.yaml something to start from.
#   engine train pretrain.yaml
name: pretrain
version: base
seed: 0

model: model.py:Net
loss: torch.nn:CrossEntropyLoss
data:
  train: {name: model.py:digits, args: {first: 0, split: train}}
  batch_size: 32
optimizer: {name: adamw, args: {lr: 3e-3}}
max_epochs: 10
