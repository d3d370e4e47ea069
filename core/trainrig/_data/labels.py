"""Finds a data set's labels and categories without loading its samples."""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import ConcatDataset, Subset, TensorDataset

from trainrig._base.errors import ConfigError


def labels_of(dataset: Any) -> list[Any]:
    if callable(getattr(dataset, "get_labels", None)):
        found = dataset.get_labels()
    elif isinstance(dataset, Subset):
        inner = labels_of(dataset.dataset)
        found = [inner[index] for index in dataset.indices]
    elif isinstance(dataset, ConcatDataset):
        found = [label for part in dataset.datasets for label in labels_of(part)]
    elif getattr(dataset, "labels", None) is not None:
        found = dataset.labels
    elif getattr(dataset, "targets", None) is not None:
        found = dataset.targets
    elif isinstance(dataset, TensorDataset) and len(dataset.tensors) > 1:
        found = dataset.tensors[1]
    else:
        raise ConfigError(
            f"this needs each sample's label, and {type(dataset).__name__} has none to show. "
            "Give the data set a get_labels() method, or a labels or targets attribute."
        )
    labels = list(found.tolist() if hasattr(found, "tolist") else found)
    if len(labels) != len(dataset):
        raise ConfigError(f"{type(dataset).__name__} has {len(dataset)} samples but {len(labels)} labels.")
    return labels


def categories_of(dataset: Any) -> Mapping[Any, Any]:
    if callable(getattr(dataset, "get_label2category", None)):
        return dict(dataset.get_label2category())
    if isinstance(dataset, Subset):
        return categories_of(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        merged: dict[Any, Any] = {}
        for part in dataset.datasets:
            for label, category in categories_of(part).items():
                if merged.setdefault(label, category) != category:
                    raise ConfigError(f"the label {label!r} is in both {merged[label]!r} and {category!r}.")
        return merged
    raise ConfigError(
        f"this needs each label's category, and {type(dataset).__name__} has no get_label2category() method."
    )
