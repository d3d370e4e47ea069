# Needs the four IDX files of Fashion-MNIST, gzipped or not. Debian's package is dataset-fashion-mnist.
#   FASHION_MNIST=/usr/share/datasets/fashion-mnist engine train config.yaml
#   engine test runs/fashion_mnist
name: fashion_mnist
seed: 0

model: model.py:ConvNet
loss: torch.nn:CrossEntropyLoss
metrics:
  accuracy: {name: torchmetrics:Accuracy, args: {task: multiclass, num_classes: 10}}

data:
  train: {name: model.py:fashion_mnist, args: {folder: "${env:FASHION_MNIST}", split: train}}
  val: {name: model.py:fashion_mnist, args: {folder: "${env:FASHION_MNIST}", split: val}}
  test: {name: model.py:fashion_mnist, args: {folder: "${env:FASHION_MNIST}", split: test}}
  batch_size: 128

optimizer: {name: adamw, args: {lr: 3e-3}}
schedulers: [one_cycle]
max_epochs: 5

precision: auto
channels_last: true
checkpoint: {monitor: val/accuracy, mode: max}
