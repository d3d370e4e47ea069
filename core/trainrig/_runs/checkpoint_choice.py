"""Which file an evaluation's `checkpoint` means, as far as that can be told without reading one."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from trainrig._errors import ConfigError, listed
from trainrig._runs.record import read_record
from trainrig._terminal import notice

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
    if best := read_record(folder).best:
        twin = ours / f"{best.stage}-step{best.step}.ckpt"
        if twin.is_file() and not (ours / "best.ckpt").exists():
            notice(f"{ours / 'best.ckpt'} is missing. {twin.name} has the same weights, and is used.")
            return Choice(twin.resolve())
        return Choice(_existing(ours / "best.ckpt"))
    return Choice(_existing(ours / "last.ckpt"), "use" if name else "mention")


def _existing(*files: Path) -> Path:
    for file in files:
        if file.is_file():
            return file.resolve()
    others = sorted(file.name for file in files[-1].parent.glob("*.ckpt"))
    raise ConfigError(f"there is no checkpoint {files[0]}." + (f" Name another: {listed(others)}." if others else ""))
