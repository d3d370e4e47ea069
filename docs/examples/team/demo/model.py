"""Noisy points in ten classes, and a network whose outputs serve as their embeddings."""

import torch
from torch import nn
from torch.utils.data import TensorDataset


def net() -> nn.Module:
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10))


def points(count: int, seed: int) -> TensorDataset:
    labels = torch.arange(count) % 10
    noise = torch.randn(count, 32, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(3 * torch.eye(10, 32)[labels] + noise, labels)
