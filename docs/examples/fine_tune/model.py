"""A backbone and a head, for five of scikit-learn's digits at a time."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU())
        self.head = nn.Linear(128, 5)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.backbone(images))


def digits(first: int, split: str) -> TensorDataset:
    """The digits from `first` to `first + 4`, labelled 0 to 4. Every fifth image is for validation."""
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    rows = (labels // 5 == first // 5) & ((torch.arange(len(labels)) % 5 == 0) == (split == "val"))
    return TensorDataset(images[rows].float() / 16, labels[rows] - first)
