"""From a stage's plan to its objects: model, data, optimizer and Trainer."""
