"""Writes predictions to a file, a part at a time where the format allows."""

import os
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import torch

from trainrig._base.errors import ConfigError, RunFailed, trouble_in
from trainrig._base.terminal import say
from trainrig._folder.outputs import is_replaceable, writing_output
from trainrig._stages.evaluation.collected import Collected
from trainrig._stages.evaluation.formats import FORMATS, Format
from trainrig._stages.evaluation.rows import PerLoader


def whole(loaders: Sequence[Collected]) -> Any:
    return loaders[0].whole() if len(loaders) == 1 else PerLoader(each.whole() for each in loaders)


def write_predictions(loaders: Sequence[Collected], file: Path) -> None:
    try:
        with writing_output(file) as stream:
            if kind := FORMATS.get(file.suffix.lower()):
                _write_rows(loaders, kind(loaders), stream, file.parent)
            elif file.suffix.lower() == ".parquet":
                from trainrig._stages.evaluation.parquet import write_parquet

                write_parquet(loaders, stream, file.parent)
            else:
                torch.save(_loadable(whole(loaders)), stream)
    except (TypeError, ValueError) as error:
        names = (f"{file.name}.{number}.pt" if number else f"{file.name}.pt" for number in count())
        kept = next(filter(is_replaceable, map(file.with_name, names)))
        with writing_output(kept) as stream:
            torch.save(_loadable(whole(loaders)), stream)
        raise ConfigError(f"--output: the predictions do not fit {file.suffix}: {error}. They are in {kept}.") from None
    except (OSError, RuntimeError) as error:  # torch has its own error for a write that fails half way.
        if (trouble := trouble_in(error)) is None and not isinstance(error, OSError):
            raise
        raise RunFailed(f"cannot write {file}: {os.strerror(trouble.errno) if trouble else error}.") from error
    say(f"Wrote the predictions to {file}")


def _write_rows(loaders: Sequence[Collected], form: Format, stream: BinaryIO, folder: Path) -> None:
    stream.write(form.opening())
    for number, loader in enumerate(loaders):
        rows = (row for part in loader.parts() for row in form.rows(part, number))
        stream.writelines(loader.in_order(rows, folder))
    form.close(stream)


def _loadable(predictions: Any) -> Any:
    """Without our own kinds of tuple and list, so that `torch.load` reads the file as it is."""
    if isinstance(predictions, dict):
        return {key: _loadable(each) for key, each in predictions.items()}
    if isinstance(predictions, tuple):
        return tuple(map(_loadable, predictions))
    return list(map(_loadable, predictions)) if isinstance(predictions, list) else predictions
