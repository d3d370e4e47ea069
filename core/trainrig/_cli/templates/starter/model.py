"""A small classifier for scikit-learn's 8 x 8 images of digits."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset


class Net(nn.Module):
    def __init__(self, hidden: int = 128) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, hidden), nn.ReLU(), nn.Linear(hidden, 10))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.layers(images)
        return logits


def digits(split: str) -> TensorDataset:
    """70% of the 1,797 images for train, and 15% each for val and test."""
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    rows = {"train": order[:1257], "val": order[1257:1527], "test": order[1527:]}[split]
    return TensorDataset(torch.tensor(images / 16, dtype=torch.float32)[rows], torch.tensor(labels)[rows])
