# Fine-tunes on the digits 5 to 9: first the head alone, then the whole network.
#   engine train pretrain.yaml
#   engine train config.yaml start_from=runs/pretrain/base/checkpoints/last.ckpt
name: fine_tune
seed: 0

model: model.py:Net
loss: torch.nn:CrossEntropyLoss
metrics:
  accuracy: {name: torchmetrics:Accuracy, args: {task: multiclass, num_classes: 5}}
data:
  train: {name: model.py:digits, args: {first: 5, split: train}}
  val: {name: model.py:digits, args: {first: 5, split: val}}
  batch_size: 32

optimizer: {name: adamw, args: {lr: 1e-2}}
checkpoint: {monitor: val/accuracy, mode: max}

stages:
  - name: head
    freeze: ["backbone.*"]
    max_epochs: 4
  - name: all
    start_from: best
    optimizer:
      groups: [{match: "backbone.*", lr_mult: 0.3}]
    schedulers:
      - {name: linear_warmup, args: {steps: 20}}
      - {name: reduce_on_plateau, monitor: val/loss, args: {patience: 1, factor: 0.5}}
    callbacks: [{name: early_stopping, args: {monitor: val/loss, patience: 4}}]
    max_epochs: 20
