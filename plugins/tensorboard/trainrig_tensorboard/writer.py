"""Names each event file so that it sorts last. TensorBoard reads them in that order, and names them by the clock."""

import os
import socket
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import FileWriter, SummaryWriter

_PREFIX = "events.out.tfevents."


class OrderedWriter(SummaryWriter):
    file_writer: Any
    all_writers: Any

    def _get_file_writer(self) -> Any:
        """Called for each event. A writer that has been closed starts another file."""
        if self.file_writer is None:
            self.file_writer = _FileWriter(Path(self.log_dir))
            self.all_writers = {self.log_dir: self.file_writer}
            if self.purge_step is not None:
                self.file_writer.add_event(Event(session_log=SessionLog(status=SessionLog.START)), self.purge_step)
                self.purge_step = None
        return self.file_writer


class _FileWriter(FileWriter):
    def __init__(self, folder: Path) -> None:
        self.event_writer = _EventFile(folder)
        self.add_event(Event(file_version="brain.Event:2"))


class _EventFile:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        stamps = [file.name.removeprefix(_PREFIX).partition(".")[0] for file in folder.glob(f"{_PREFIX}*")]
        stamp = max([int(time.time()), *(int(each) + 1 for each in stamps if each.isdecimal())])
        self._file = folder / f"{_PREFIX}{stamp:010}.{socket.gethostname()}.{os.getpid()}"
        self._records = RecordWriter(self._file.open("xb"))

    def get_logdir(self) -> str:
        return str(self._file.parent)

    def add_event(self, event: Event) -> None:
        self._records.write(event.SerializeToString())
        self._records.flush()

    def flush(self) -> None:
        """Each event is in the file already."""

    def close(self) -> None:
        self._records.close()
