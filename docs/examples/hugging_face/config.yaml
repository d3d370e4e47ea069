# Needs transformers, and downloads the model from huggingface.co. The model is a plain module that returns its loss.
#   engine train config.yaml
name: hugging_face
seed: 0

model:
  name: transformers:AutoModelForSequenceClassification.from_pretrained
  args: {pretrained_model_name_or_path: &model sentence-transformers/all-MiniLM-L6-v2, num_labels: 2}
metrics:
  accuracy: {name: torchmetrics:Accuracy, args: {task: multiclass, num_classes: 2}}

data:
  train: {name: sentences.py:sentences, args: {tokenizer: *model, split: train}}
  val: {name: sentences.py:sentences, args: {tokenizer: *model, split: val}}
  collate: {name: sentences.py:padding, args: {tokenizer: *model}}
  batch_size: 8

optimizer:
  name: adamw
  args: {lr: 5e-5}
  groups: [{match: "classifier.*", lr_mult: 50}]
schedulers: [{name: linear_warmup, args: {steps: 4}}, polynomial]
max_epochs: 3
