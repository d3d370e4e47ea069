# A LightningModule with manual optimization, two optimizers and its own loader.
#   engine train config.yaml
name: gan
seed: 0
model: {name: model.py:Gan, args: {noise: 16}}
max_steps: 600
