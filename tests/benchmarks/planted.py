"""A model that sleeps in its data, its steps and its saves, and notes each sleep. For a config, or as a script."""

import json
import time

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader, Dataset

EPOCHS, STEPS_IN_EPOCH = 4, 40
SECONDS = {"data": 0.12, "compute": 0.08, "validation": 0.02, "checkpoint": 1.5}


def sleep(cause, step=None):
    began = time.time()
    time.sleep(SECONDS[cause])
    with open("sleeps.jsonl", "a") as file:
        print(json.dumps({"cause": cause, "seconds": time.time() - began, "step": step}), file=file)


class Rows(Dataset):
    def __init__(self, cause):
        self.cause = cause

    def __len__(self):
        return STEPS_IN_EPOCH

    def __getitem__(self, index):
        sleep(self.cause)
        return torch.ones(2)


class Planted(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def train_dataloader(self):
        return DataLoader(Rows("data"))

    def val_dataloader(self):
        return DataLoader(Rows("validation"))

    def training_step(self, batch):
        sleep("compute", self.global_step + 1)
        self.log("loss", loss := self.layer(batch).square().mean())
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.layer(batch).square().mean())

    def on_save_checkpoint(self, checkpoint):
        sleep("checkpoint")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


if __name__ == "__main__":
    Trainer(max_epochs=EPOCHS, accelerator="cpu", logger=False, enable_checkpointing=False).fit(Planted())
