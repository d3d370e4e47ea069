"""From a stage's plan to its objects: model, data, optimizer and Trainer. Start at `setup`, and then `objects`.

- A slot's object: `construct`, with `signature`, `arguments` and `scalars`.
- The model: `model`, and `weights` for what it loads.
- A plain nn.Module: `plain`. `counting` and `weighting` give each batch its weight, and `tally` sums up an evaluation.
- Data: `loaders` applies the config's keys, and `feeding` puts a feed of `_data` behind each loader.
"""
