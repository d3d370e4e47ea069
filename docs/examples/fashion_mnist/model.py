"""Two convolutions on Fashion-MNIST, the data set of Xiao, Rasul and Vollgraf at Zalando Research."""

import gzip
import struct
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset


class ConvNet(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(
            nn.Conv2d(1, 32, 3, padding=1, bias=False),
            nn.MaxPool2d(2),
            nn.BatchNorm2d(32),
            nn.ReLU(),
            nn.Conv2d(32, 64, 3, padding=1, bias=False),
            nn.MaxPool2d(2),
            nn.BatchNorm2d(64),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(64 * 7 * 7, 128),
            nn.ReLU(),
            nn.Dropout(0.25),
            nn.Linear(128, 10),
        )


def fashion_mnist(folder: Path, split: str) -> TensorDataset:
    """`val` is the last 2,000 of the 60,000 training images, so the test set picks nothing."""
    prefix = "t10k" if split == "test" else "train"
    rows = {"train": slice(-2000), "val": slice(-2000, None), "test": slice(None)}[split]
    images = read_idx(folder / f"{prefix}-images-idx3-ubyte")[rows]
    labels = read_idx(folder / f"{prefix}-labels-idx1-ubyte")[rows]
    return TensorDataset((images[:, None] / 255 - 0.286) / 0.353, labels.long())


def read_idx(file: Path) -> torch.Tensor:
    data = file.read_bytes() if file.exists() else gzip.decompress(file.with_suffix(".gz").read_bytes())
    dimensions = data[3]
    shape = struct.unpack_from(f">{dimensions}I", data, 4)
    return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=4 + 4 * dimensions).reshape(shape)
