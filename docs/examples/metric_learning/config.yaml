# Needs pytorch-metric-learning and the samplers plugin.
#   engine train config.yaml
#   engine test runs/metric_learning devices=2     # the same MAP@R as on one process
name: metric_learning
seed: 0

model: model.py:Embedder
loss: pytorch_metric_learning.losses:MultiSimilarityLoss
metrics:
  map_at_r: model.py:MapAtR

data:
  train: {name: model.py:digits, args: {part: [0, 1, 2]}}
  val: {name: model.py:digits, args: {part: [3]}}
  test: {name: model.py:digits, args: {part: [4]}}
  eval_batch_size: 128
sampler: {name: balance, args: {n_labels: 5, n_instances: 12}}

optimizer: {name: adamw, args: {lr: 3e-3}}
max_steps: 400

# With ten labels an epoch is two batches, so validate and save less often than every epoch.
trainer: {check_val_every_n_epoch: 25}
checkpoint: {monitor: val/map_at_r, mode: max, every_epochs: 25}
