# Three widths, each scored by 5-fold cross-validation.
#   engine sweep folds.yaml
extends: config.yaml
version: folds

sweep:
  parameters:
    model.args.hidden: [8, 32, 128]
  repeats:
    data.val.args.fold: [0, 1, 2, 3, 4]
  workers: 2
