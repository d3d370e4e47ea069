"""Keeps each checkpoint as one file of torch's. Nothing is unpickled unsafely unless the user asks for it."""

import os
import pickle
import re
import shutil
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from trainrig._base.errors import ConfigError
from trainrig._base.terminal import notice
from trainrig._checkpoints.inventory import damage_in
from trainrig._checkpoints.store import BEST, LAST, PREVIOUS, Damaged, Destination
from trainrig._folder.atomic import PARTIAL, replace, staged, sync_folder
from trainrig._folder.storage import fetched

_FIRST_SAFE_TORCH = "2.10"


@dataclass(frozen=True)
class FileStore:
    unsafe: bool = False

    def writes_on(self, rank: int) -> bool:
        return rank == 0

    def prepare(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        return checkpoint

    def write(self, checkpoint: dict[str, Any], folder: Path, to: Destination) -> None:
        """It is serialised once, however many names it gets."""
        new = folder / f".new{PARTIAL}"
        new.unlink(missing_ok=True)  # One left by a kill may be linked to a checkpoint.
        try:
            with new.open("wb") as file:
                torch.serialization.save(checkpoint, file)  # A script may have replaced `torch.save`.
                file.flush()
                os.fsync(file.fileno())
            if to.ranked:
                # The best weights get a copy of their own, so that damage to last.ckpt cannot reach them.
                _duplicate(new, folder / to.ranked, link=not (to.last and to.is_scored))
            if to.ranked and to.best:
                _duplicate(folder / to.ranked, folder / BEST, link=True)
            if to.last:
                if (folder / LAST).exists() and not _link(folder / LAST, folder / PREVIOUS):
                    replace(folder / LAST, folder / PREVIOUS)  # A kill just now leaves that one to resume from.
                replace(new, folder / LAST)
        finally:
            new.unlink(missing_ok=True)
        sync_folder(folder)
        for name in to.obsolete:
            self.remove(folder / name)

    def read(self, path: Path, *, lazily: bool = True) -> Any:
        fetched(path)
        if not self.unsafe and torch.__version__ < _FIRST_SAFE_TORCH:
            notice(
                f"In torch before {_FIRST_SAFE_TORCH}, a crafted checkpoint can run code (CVE-2026-24747). Upgrade it."
            )
        try:
            # Windows cannot replace a file that is mapped, and an optimizer keeps the tensors that it has loaded.
            is_mapped = lazily and sys.platform != "win32" and zipfile.is_zipfile(path)
            return torch.load(path, map_location="cpu", weights_only=not self.unsafe, mmap=is_mapped)
        except (ImportError, AttributeError) as error:
            raise ConfigError(f"{path} holds an object whose class cannot be imported: {error}.") from error
        except Exception as error:  # A damaged pickle can raise nearly anything.
            if isinstance(error, pickle.UnpicklingError) and (why := _why_unsafe(path, str(error))):
                raise ConfigError(
                    f"{path} {why}, and unpickling that could run code. If you trust the file, set "
                    "checkpoint.unsafe: true, or for start_from alone write start_from: {path: ..., unsafe: true}."
                ) from None
            reason = error.strerror if isinstance(error, OSError) else str(error).partition(". ")[0] or "it is empty"
            raise Damaged(f"{path} is damaged, or is no checkpoint: {reason}.") from None

    def damage(self, path: Path) -> str | None:
        return damage_in(path)

    def copy(self, source: Path, target: Path) -> None:
        _duplicate(source, target, link=False)

    def link(self, source: Path, target: Path) -> None:
        """A second name, or where there are no hard links, a copy."""
        _duplicate(source, target, link=True)

    def remove(self, path: Path) -> None:
        path.unlink(missing_ok=True)


def _link(source: Path, target: Path) -> bool:
    """False if this file system has no hard links. Any other trouble shows in what is done instead."""
    try:
        with staged(target) as partial:
            os.link(source, partial)
    except OSError:
        return False
    return True


def _why_unsafe(path: Path, refusal: str) -> str | None:
    if found := re.search(r"GLOBAL (\S+)", refusal):
        return f"holds a {found[1]}"
    start = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)
    with path.open("rb") as file:  # Newer versions of torch say the same of any file that is no zip file.
        is_old = "not in the zipfile format" in refusal and file.read(len(start)) == start
    return "has the format from before torch 1.6" if is_old else None


def _duplicate(source: Path, target: Path, *, link: bool) -> None:
    if link and _link(source, target):
        return
    with staged(target) as partial:
        shutil.copyfile(source, partial)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
