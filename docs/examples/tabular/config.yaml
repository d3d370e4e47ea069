# Needs pandas and pyarrow. In this folder:
#   engine train config.yaml
#   engine predict runs/churn --keep customer --probabilities --output scores.parquet
name: churn
seed: 0

model: churn.py:net
loss: torch.nn:BCEWithLogitsLoss
data:
  train: {name: churn.py:customers, args: {file: train.csv}}
  val: {name: churn.py:customers, args: {file: val.csv}}
  predict: {name: churn.py:customers, args: {file: new.csv}}
  input_keys: [x]
  batch_size: 32
  drop_last: true

optimizer: {name: adamw, args: {lr: 1e-2}}
checkpoint: {monitor: val/loss}
max_epochs: 15
