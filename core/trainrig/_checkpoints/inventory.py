"""What a run's checkpoint files say of themselves. It needs no torch, reads no tensor, and runs nothing of a file's."""

import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainrig._checkpoints.state import SECTION
from trainrig._checkpoints.store import WRITTEN_BY
from trainrig._checkpoints.top_k import best_in, kept_in, ranked_name
from trainrig._folder.record import RunRecord
from trainrig._folder.storage import fetched


@dataclass(frozen=True)
class SavedCheckpoint:
    file: Path
    stage: str
    step: int
    best_files: list[str]
    """The names of the stage's best file and of the run's, as of this step. Going on from here needs them."""

    @property
    def damage(self) -> str | None:
        """It reads the whole file."""
        return damage_in(self.file)


def own_checkpoint(file: Path, record: RunRecord) -> SavedCheckpoint | None:
    """None unless the file shows that this run has written it, and has all of the checkpoint in it."""
    fetched(file)
    try:
        with zipfile.ZipFile(file) as archive:
            (name,) = (each for each in archive.namelist() if each.endswith("/data.pkl"))
            with archive.open(name) as stream:
                checkpoint = _PlainValues(stream).load()
        section = checkpoint[SECTION]
        if WRITTEN_BY in checkpoint or section["run"]["id"] not in record.ids:
            return None
        names = [each.file for each in kept_in(section["ranking"])[:1]]
        names += [ranked_name(best.stage, best.step)] if (best := best_in(section["ranking"])) else []
        return SavedCheckpoint(file, section["stages"][-1]["name"], section["step"], names)
    except Exception:  # A damaged or foreign pickle can raise nearly anything.
        return None


def damage_in(path: Path) -> str | None:
    """torch does not check an archive's checksums."""
    fetched(path)
    try:
        with zipfile.ZipFile(path) as archive:
            # torch reads nothing for an entry that is marked as a folder, and leaves its tensor unset.
            hollow = [each.filename for each in archive.infolist() if each.external_attr & 0x10 and each.file_size]
            has_checksums = any(each.CRC for each in archive.infolist())  # torch can be told to leave them out.
            bad = hollow[0] if hollow else archive.testzip() if has_checksums else None
    except Exception as error:  # Each of the decompressors has errors of its own.
        return f"it is cut short or overwritten ({error})"
    return None if bad is None else f"{bad} fails its checksum"


class _Anything:
    """Stands for every class and function that a pickle names."""

    def _ignore(self, *arguments: object, **keywords: object) -> None:
        return

    __init__ = __setstate__ = __setitem__ = extend = append = _ignore


class _PlainValues(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Anything

    def persistent_load(self, identity: Any) -> None:
        return
