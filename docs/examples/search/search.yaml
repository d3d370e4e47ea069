# Sixteen trials chosen by TPE, each the mean over three seeds. A trial that lags is ended early.
#   engine sweep search.yaml
extends: config.yaml
version: search

sweep:
  parameters:
    optimizer.args.lr: {low: 1e-4, high: 0.5, log: true}
    model.args.hidden: [32, 64, 128]
  repeats: {seed: [0, 1, 2]}
  trials: 16
  prune: median
  prune_after: 3
  workers: 2
