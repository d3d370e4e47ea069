"""Names each event file so that it sorts last. TensorBoard reads them in that order, and names them by the clock."""

import os
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import FileWriter, SummaryWriter

_PREFIX = "events.out.tfevents."
RUN_STEP = "trainrig: the run's step for the next event"
"""The message of a note that precedes a value on an axis of its own. TensorBoard passes over such notes."""


def next_file(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    stamps = [file.name.removeprefix(_PREFIX).partition(".")[0] for file in event_files(folder)]
    stamp = max([int(time.time()), *(int(each) + 1 for each in stamps if each.isdecimal())])
    return folder / f"{_PREFIX}{stamp:010}.{socket.gethostname()}.{os.getpid()}"


def event_files(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"{_PREFIX}*"))


def file_header(purge_step: int | None) -> list[Event]:
    """With a `purge_step`, TensorBoard hides all that it has read so far at that step or a later one."""
    events = [Event(wall_time=time.time(), file_version="brain.Event:2")]
    if purge_step is not None:
        events.append(Event(wall_time=time.time(), step=purge_step, session_log=SessionLog(status=SessionLog.START)))
    return events


class OrderedWriter(SummaryWriter):
    file_writer: Any
    all_writers: Any

    def __init__(self, folder: str, run_step: Callable[[], int | None]) -> None:
        self._run_step = run_step
        super().__init__(folder)

    def _get_file_writer(self) -> Any:
        """Called for each event. A writer that has been closed starts another file."""
        if self.file_writer is None:
            self.file_writer = _FileWriter(Path(self.log_dir), self._run_step)
            self.all_writers = {self.log_dir: self.file_writer}
        return self.file_writer


class _FileWriter(FileWriter):
    def __init__(self, folder: Path, run_step: Callable[[], int | None]) -> None:
        # TensorBoard's server ignores the first purge in a folder, so a new run writes one that hides nothing.
        header = file_header(None if event_files(folder) else 1)
        self.event_writer, self._run_step = _EventFile(next_file(folder)), run_step
        for event in header:
            self.event_writer.add_event(event)

    def add_event(self, event: Event, step: Any = None, walltime: float | None = None) -> None:
        if step is not None and (now := self._run_step()) not in (None, int(step)):
            super().add_event(Event(session_log=SessionLog(msg=RUN_STEP)), now)
        super().add_event(event, step, walltime)


class _EventFile:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._records = RecordWriter(file.open("xb"))

    def get_logdir(self) -> str:
        return str(self._file.parent)

    def add_event(self, event: Event) -> None:
        self._records.write(event.SerializeToString())
        self._records.flush()

    def flush(self) -> None:
        """Each event is in the file already."""

    def close(self) -> None:
        self._records.close()
