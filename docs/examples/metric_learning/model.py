"""Embeds scikit-learn's digits so that equal digits lie close together."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat


class Embedder(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, width))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return nn.functional.normalize(self.layers(images))


class MapAtR(Metric):
    """Each image queries all the others, and is scored on its R nearest, where R is how many match it.

    As a torchmetrics Metric with list states, it sees every rank's embeddings, each exactly once.
    """

    def __init__(self) -> None:
        super().__init__()
        self.add_state("embeddings", [], dist_reduce_fx="cat")
        self.add_state("labels", [], dist_reduce_fx="cat")

    def update(self, embeddings: torch.Tensor, labels: torch.Tensor) -> None:
        self.embeddings.append(embeddings)
        self.labels.append(labels)

    def compute(self) -> torch.Tensor:
        embeddings, labels = dim_zero_cat(self.embeddings).double(), dim_zero_cat(self.labels)
        nearest = (embeddings @ embeddings.T).fill_diagonal_(-2).argsort(descending=True)[:, :-1]
        matches = labels[nearest] == labels[:, None]
        r, ranks = matches.sum(1, keepdim=True), torch.arange(1, len(labels), device=labels.device)
        precision = matches.cumsum(1).double() / ranks
        return ((precision * (matches & (ranks <= r))).sum(1, keepdim=True) / r)[r > 0].mean()


def digits(part: list[int]) -> TensorDataset:
    """The images whose number, modulo 5, is in `part`."""
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    rows = torch.isin(torch.arange(len(labels)) % 5, torch.tensor(part))
    return TensorDataset(images[rows].float() / 16, labels[rows])
