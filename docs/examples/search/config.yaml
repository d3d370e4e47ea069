# One run. search.yaml and folds.yaml build on it.
#   engine train config.yaml
name: digits
seed: 0

model: {name: model.py:Net, args: {hidden: 64}}
loss: torch.nn:CrossEntropyLoss
metrics:
  accuracy: {name: torchmetrics:Accuracy, args: {task: multiclass, num_classes: 10}}

data:
  train: {name: model.py:digits, args: {split: train, fold: "${config:data.val.args.fold}"}}
  val: {name: model.py:digits, args: {split: val, fold: 0}}
  test: {name: model.py:digits, args: {split: test}}
  batch_size: 64

optimizer: {name: adamw, args: {lr: 1e-2}}
schedulers: [cosine_annealing]
max_epochs: 12

checkpoint: {monitor: val/loss}
