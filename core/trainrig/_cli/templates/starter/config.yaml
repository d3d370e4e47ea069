# Train:  engine train config.yaml
# Change: engine train config.yaml optimizer.args.lr=1e-3 max_epochs=10
name: digits
seed: 0

model: {name: model.py:Net, args: {hidden: 128}}
loss: torch.nn:CrossEntropyLoss
metrics:
  accuracy: {name: torchmetrics:Accuracy, args: {task: multiclass, num_classes: 10}}

data:
  train: {name: model.py:digits, args: {split: train}}
  val: {name: model.py:digits, args: {split: val}}
  test: {name: model.py:digits, args: {split: test}}
  predict: {name: model.py:digits, args: {split: test}}
  batch_size: 64

optimizer: {name: adamw, args: {lr: 1e-2}}
schedulers: [cosine_annealing]
max_epochs: 30

checkpoint: {monitor: val/accuracy, mode: max}
