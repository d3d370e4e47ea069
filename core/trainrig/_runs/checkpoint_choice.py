"""Which file an evaluation's `checkpoint` means, as far as that can be told without reading one."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from trainrig._errors import ConfigError
from trainrig._runs.record import read_record

CheckpointName = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Choice:
    file: Path
    users_best: Literal["use", "mention", "ignore"] = "ignore"
    """Where the run has no best of its own, `file` is its last, which knows that of the user's ModelCheckpoint."""


def choose_checkpoint(folder: Path, name: CheckpointName) -> Choice:
    ours = folder / "checkpoints"
    if name and name not in ("best", "last"):
        return Choice(_existing(Path(name), ours / name))
    if name == "last":
        return Choice(_existing(ours / "last.ckpt"))
    if read_record(folder).best is not None:
        return Choice(_existing(ours / "best.ckpt"))
    return Choice(_existing(ours / "last.ckpt"), "use" if name else "mention")


def _existing(*files: Path) -> Path:
    for file in files:
        if file.is_file():
            return file.resolve()
    raise ConfigError(f"there is no checkpoint {files[0]}.")
