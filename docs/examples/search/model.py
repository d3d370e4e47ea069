"""A small classifier for scikit-learn's digits, with five folds to validate on."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

FOLDS = 5


class Net(nn.Sequential):
    def __init__(self, hidden: int, dropout: float = 0.1) -> None:
        super().__init__(nn.Linear(64, hidden), nn.ReLU(), nn.Dropout(dropout), nn.Linear(hidden, 10))


def digits(split: str, fold: int = 0) -> TensorDataset:
    """Every sixth image is for the test, and is in no fold."""
    images, labels = load_digits(return_X_y=True)
    part = torch.arange(len(labels)) % (FOLDS + 1)
    rows = {"train": (part != fold) & (part != FOLDS), "val": part == fold, "test": part == FOLDS}[split]
    return TensorDataset(torch.tensor(images / 16, dtype=torch.float32)[rows], torch.tensor(labels)[rows])
