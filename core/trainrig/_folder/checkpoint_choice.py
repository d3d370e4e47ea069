"""Which file an evaluation's `checkpoint` means, as far as that can be told without reading one."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from trainrig._base.errors import ConfigError, listed
from trainrig._folder.record import read_record
from trainrig._folder.storage import fetched, refreshed

CheckpointName = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Choice:
    folder: Path
    file: Path
    """Unless the user has named it, this is only the likely one: `chosen_file` checks what it holds."""
    kind: Literal["named", "best", "last", "default"]


def choose_checkpoint(folder: Path, name: CheckpointName) -> Choice:
    ours = folder / "checkpoints"
    if name and name not in ("best", "last"):
        return Choice(folder, _existing(refreshed(name, has_weights=True), ours / name), "named")
    if name == "last":
        return Choice(folder, _existing(ours / "last.ckpt"), "last")
    best = read_record(folder).best
    names = ("best.ckpt", f"{best.stage}-step{best.step}.ckpt") if best else ("last.ckpt",)
    return Choice(folder, _existing(*(ours / each for each in names)), "best" if name else "default")


def _existing(*files: Path) -> Path:
    for file in files:
        if file.is_file():
            return fetched(file.resolve())
    others = sorted(file.name for file in files[-1].parent.glob("*.ckpt"))
    raise ConfigError(f"there is no checkpoint {files[0]}." + (f" Name another: {listed(others)}." if others else ""))
