"""The config needs no Python. This is for the comparison alone."""

from alike import drawn_once
from torchgeo.datamodules import L7IrishDataModule


class FixedPatches(L7IrishDataModule):
    def __init__(self):
        super().__init__(paths="data", batch_size=2, patch_size=16, length=8)

    def train_dataloader(self):
        return drawn_once(super().train_dataloader())
