"""The run folder of an attached fit: its record, its lock, and the checkpoint that it goes on from."""

import copy
import json
import pickle
import uuid
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch
from importlib_metadata import version as version_of
from lightning.pytorch import LightningDataModule, LightningModule
from torch.nn.parameter import is_lazy

from trainrig._base.errors import ConfigError, Interrupted
from trainrig._checkpoints.file_store import FileStore
from trainrig._checkpoints.reading import newest_sound
from trainrig._checkpoints.snapshot import ATOMS
from trainrig._checkpoints.state import SECTION, own_state_in
from trainrig._folder import folder as folders
from trainrig._folder.atomic import clear_partials, contents, write_text
from trainrig._folder.locks import locked
from trainrig._folder.record import RunRecord, StageRecord, Status, error_summary, is_run, read_record
from trainrig._folder.seeds import users_seed
from trainrig._trainer.resume import SavedFit

STAGE = "fit"
_JOURNAL = "model_checkpoints.json"
_PICKLED = "trainrig_pickled"
_NEVER_PICKLED = (SECTION, *(each.CHECKPOINT_HYPER_PARAMS_KEY for each in (LightningModule, LightningDataModule)))


class RunFolder:
    """A new one is made only once training starts, so that a fit which cannot be resumed leaves none."""

    record: RunRecord

    def __init__(self, parent: Path, version: str | None, *, resume: bool, unsafe: bool) -> None:
        self._parent, self._version, self.is_asked_to_resume = parent, version, resume
        self.store = ObjectStore(unsafe)
        self.path: Path | None = None
        self.saved: SavedFit | None = None
        self._lock, self._has_begun = ExitStack(), False
        self.new_files: list[str] = []
        """Those that the script's ModelCheckpoints have made in this run, in their order."""

    @contextmanager
    def held(self) -> Iterator[None]:
        """Around the fit. A resume that is refused leaves the record as it was."""
        with self._lock:
            self._open()
            try:
                yield
            except BaseException as error:
                try:
                    is_stopped = isinstance(error, Interrupted | KeyboardInterrupt)
                    self._end("interrupted" if is_stopped else "failed", None if is_stopped else error_summary(error))
                except Exception as trouble:  # The first error matters more.
                    error.add_note(f"run.json could not be updated: {trouble}")
                raise
            self._end("finished", None)

    def _open(self) -> None:
        if self._version is None:
            self.path = folders.newest(self._parent) if self.is_asked_to_resume else None
        elif is_run(path := self._parent / self._version) and self.is_asked_to_resume:
            self.path = path
        elif path.is_file() or (path.is_dir() and any(path.iterdir())):
            raise ConfigError(f"{path} exists, and a run is never overwritten. Set resume=True, or another version.")
        if self.path is None:
            return
        self._lock.enter_context(locked(self.path))
        self.record = record = read_record(self.path)
        if record.of_script is None:
            raise ConfigError(f"{self.path} was trained from a config. Give attach another name or version.")
        if obstacle := record.of_script.get("obstacle"):
            raise ConfigError(f"{self.path} cannot be resumed, because {obstacle}. Leave resume=True out.")
        self.new_files = json.loads(contents(self.path / _JOURNAL) or b"[]")
        if file := newest_sound(self.store, self.path / "checkpoints"):
            self.saved = self._read(file)
        elif record.saved_step:
            raise ConfigError(f"{self.path} has lost its checkpoints, so it cannot be resumed. Start a new run.")

    def _read(self, file: Path) -> SavedFit:
        checkpoints = [self.store.read(file, lazily=False)]
        state = own_state_in(checkpoints[0], file)
        if state.script is None or not state.run or not self.record.is_same_run(state.run):
            raise ConfigError(f"{file} was written by another run than the one in run.json. Move it away.")
        return SavedFit(file, state, lambda: _unpickled(checkpoints.pop()))

    def begin(self, script: dict[str, Any], hardware: dict[str, Any]) -> Path:
        """Once nothing stands in the way of training."""
        if self.path is None:
            self.record = record = RunRecord(
                name=self._parent.name,
                id=uuid.uuid4().hex[:12],
                created=datetime.now(UTC).isoformat(timespec="microseconds"),
                seed=-1 if (seed := users_seed()) is None else seed,
                stages=[StageRecord(name=STAGE)],
                script=script,
            )
            folders.place_after_others(record, self._parent)
            self.path = folders.create(self._parent, self._version, self._fill)
            self._lock.enter_context(locked(self.path))
        record, self._has_begun = self.record, True
        record.status, record.error, record.hardware = "running", None, hardware
        record.step = record.saved_step = self.saved.state.step if self.saved else 0
        record.versions = {name: version_of(name) for name in ("trainrig", "torch", "lightning")}
        clear_partials(self.path / "checkpoints")
        self.write()
        return self.path

    def _fill(self, draft: Path) -> None:
        (draft / "checkpoints").mkdir()
        self.record.inode = draft.stat().st_ino
        self.record.write(draft)

    def write(self) -> None:
        assert self.path is not None
        folders.check_is_own(self.path, self.record)
        self.record.write(self.path)

    def note_new_files(self, files: list[str]) -> None:
        """Before they are written, so that a resume finds those of the steps that were lost."""
        assert self.path is not None
        self.new_files = files
        write_text(self.path / _JOURNAL, json.dumps(files))

    def note_obstacle(self, obstacle: str) -> None:
        if self._has_begun and self.record.of_script is not None:
            self.record.of_script["obstacle"] = obstacle
            self.write()

    def _end(self, status: Status, error: str | None) -> None:
        if self._has_begun:
            self.record.status, self.record.error = status, error
            self.write()


class Unpicklable(Exception):
    """Its argument says what, and why."""


@dataclass(frozen=True)
class ObjectStore(FileStore):
    """Objects that callbacks and hooks put in a checkpoint are kept as bytes, so that the file still loads safely."""

    def prepare(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        return {key: x if key in _NEVER_PICKLED else self._pickled(x, str(key)) for key, x in checkpoint.items()}

    def _pickled(self, value: Any, place: str) -> Any:
        kind = type(value)
        if kind in ATOMS or kind in (torch.Tensor, torch.nn.Parameter) or is_lazy(value):
            return value
        if kind in (list, tuple):
            return kind(self._pickled(each, place) for each in value)
        if kind in (dict, OrderedDict) and all(type(key) in ATOMS for key in value):
            copied = copy.copy(value)  # With a state dict's `_metadata`.
            copied.update({key: self._pickled(each, f"{place}.{key}") for key, each in value.items()})
            return copied
        try:
            data = pickle.dumps(value)
        except (pickle.PickleError, AttributeError, TypeError, RuntimeError) as error:
            raise Unpicklable(f"its checkpoint's {place} does not pickle ({error})") from error
        return value if self.unsafe else {_PICKLED: torch.frombuffer(bytearray(data), dtype=torch.uint8)}


def _unpickled(value: Any) -> Any:
    """Only for a checkpoint that this run wrote."""
    if type(value) in (list, tuple):
        return type(value)(map(_unpickled, value))
    if type(value) in (dict, OrderedDict):
        if _PICKLED in value:
            return pickle.loads(value[_PICKLED].numpy().tobytes())
        value.update({key: _unpickled(each) for key, each in value.items() if key != SECTION})
    return value
