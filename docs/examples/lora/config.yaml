# Needs transformers and peft, and downloads the model from huggingface.co.
#   engine train config.yaml
#   engine export runs/lora --output timetable --merge
name: lora
seed: 0

model: {name: timetable.py:with_lora, args: {base: &base distilbert/distilgpt2, rank: 4}}
weight_by: next_tokens

data:
  train: {name: timetable.py:announcements, args: {tokenizer: *base, count: 96, seed: 0}}
  val: {name: timetable.py:announcements, args: {tokenizer: *base, count: 16, seed: 1}}
  collate: timetable.py:padded
  batch_size: 4
accumulate: 2

optimizer: {name: adamw, args: {lr: 5e-3}}
schedulers: [{name: linear_warmup, end: 10%}, {name: cosine_annealing, interval: step, begin: 10%}]
max_epochs: 2
checkpoint: {monitor: val/perplexity, trained_only: true}
