"""What `--keep` and `--probabilities` add to the predictions, and the names that they have in a file."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from lightning.pytorch import LightningModule

from trainrig._base.errors import ConfigError
from trainrig._stages.evaluation.probabilities import Probabilities, class_names
from trainrig._stages.evaluation.rows import NamedFields, as_builtin, plain, samples_in

PREDICTION, PROBABILITY = "prediction", "probability"
_LOGITS = "logits"


@dataclass(frozen=True)
class Columns:
    module: LightningModule
    keep: Sequence[str]
    probabilities: bool | str
    suffix: str | None
    """That of the file, if it has rows and columns."""
    loader: int | None = None
    """Which one, if there are several."""
    convert: Callable[[Any], Any] | None = None
    """From scores to probabilities, once it is known how."""

    @property
    def are_named(self) -> bool:
        """Whether the result is a dict of columns, whatever the model gives."""
        return bool(self.keep or (self.probabilities and self.suffix) or self.suffix == ".parquet")

    def settled(self, outputs: Iterable[Any], *, are_all: bool = True) -> "Columns":
        """`outputs` are the model's, joined. They show whether it gives probabilities already."""
        if not self.probabilities:
            return self
        scores = ((_LOGITS in fields, fields.get(_LOGITS, each)) for each in outputs for fields in [_fields(each)])
        return replace(self, convert=Probabilities(self.module, self.probabilities).conversion(scores, are_all=are_all))

    def arranged(self, output: Any, kept: Mapping[str, Any]) -> Any:
        fields = _fields(output)
        if self.convert and fields:
            if PROBABILITY in fields:
                raise ConfigError(f"--probabilities: the model gives a {PROBABILITY!r} itself. Leave this out.")
            fields[PROBABILITY] = self._by_class(self.convert(fields.pop(_LOGITS)))
            output = fields
        elif self.convert:
            fields = {PROBABILITY: self._by_class(output := self.convert(output))}
        if not self.are_named:
            return fields if fields and self.suffix == ".csv" else output
        fields = fields or {PREDICTION: output}
        for key in kept.keys() & fields.keys():
            if plain(kept[key]) != plain(fields.pop(key)):
                raise ConfigError(f"--keep: the model gives other values under {key!r} than the batch has. Rename one.")
        columns = {**kept, **fields}
        if self.loader is None or not self.suffix:
            return columns
        if "loader" in columns:
            raise ConfigError("with several loaders, the column 'loader' has their number. Rename your own.")
        return {"loader": [self.loader] * len(samples_in(output)), **columns}

    def _by_class(self, probabilities: Any) -> Any:
        """A file has a column for each class. A single one is that of the positive class."""
        if not (self.suffix and isinstance(probabilities, torch.Tensor) and probabilities.dim() == 2):
            return probabilities
        classes = probabilities.unbind(1)
        if len(classes) == 1:
            return classes[0]
        names = class_names(self.module, len(classes))
        return dict(zip(names, classes, strict=True)) if names else classes


def _fields(output: Any) -> dict[Any, Any]:
    """The parts that the model has named."""
    if isinstance(output, NamedFields):
        return dict(zip(output.names, output, strict=True))
    return dict(output) if isinstance(output, dict) else {}


def kept_from(batch: Any, key: str, *, is_default_batch: bool) -> Any:
    """A copy of the batch's value: a tensor or a list. The key is a name, a place in a tuple, or a path of those."""
    entries = _entries(batch)
    first, _, rest = (key, "", "") if key in entries else key.partition(".")
    if first not in entries:
        has = f"Its keys: {list(entries)}." if entries else "It has no keys: give each sample as a dict."
        raise ConfigError(f"--keep: the batch has no {key!r}. {has}")
    if rest:
        return kept_from(entries[first], rest, is_default_batch=is_default_batch)
    return _by_sample(entries[first], is_default_batch)


def _entries(batch: Any) -> dict[str, Any]:
    batch = as_builtin(batch)
    if isinstance(batch, list | tuple):
        return dict(zip(getattr(batch, "_fields", map(str, range(len(batch)))), batch, strict=True))
    return {str(key): batch[key] for key in batch.keys()} if hasattr(batch, "keys") else {}  # noqa: SIM118


def _by_sample(value: Any, is_default_batch: bool) -> Any:
    """torch's `default_collate` turns the samples' lists into one list of fields, unless those are text."""
    value = as_builtin(value)
    if isinstance(value, torch.Tensor):
        return torch.atleast_1d(value).to("cpu", copy=True)
    if isinstance(value, Mapping):
        return samples_in({key: _by_sample(each, is_default_batch) for key, each in value.items()})
    if not isinstance(value, list | tuple):
        return [value]
    if is_default_batch and value and not isinstance(value[0], str | bytes):
        return samples_in(tuple(_by_sample(each, is_default_batch) for each in value))
    return list(value)
