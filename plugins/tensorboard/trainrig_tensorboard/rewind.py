"""Hides what a killed process logged after its last checkpoint, and nothing else.

TensorBoard can only hide everything from some x on. A value on an axis of its own, as after `self.log("step", x)`,
may lie beyond that x and still be valid. So we purge from the lowest x that is void, and repeat the valid ones.
"""

import struct
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from trainrig import replacing
from trainrig_tensorboard.writer import RUN_STEP, event_files, file_header, next_file

_HEAD, _TAIL = struct.Struct("<Q4x"), 4
"""A record has its length and a checksum before its data, and another checksum after."""


class _Value(NamedTuple):
    x: int
    run_step: int
    file: Path
    start: int
    end: int
    """The bytes from `start` to here are its record, and the note of its run's step if it has one."""


def rewind(folder: Path, step: int) -> None:
    """Leave TensorBoard with what was logged up to this step of the run. Earlier files are not changed."""
    shown = _shown(folder)
    if not (void := [each.x for each in shown if each.run_step > step]):
        return
    purge_step = min(void)
    repeated = [each for each in shown if each.run_step <= step and each.x >= purge_step]
    with replacing(next_file(folder)) as target:  # A kill after the purge would lose the values still to be repeated.
        for event in file_header(purge_step):
            RecordWriter(target).write(event.SerializeToString())
        for file, values in groupby(repeated, lambda each: each.file):
            with file.open("rb") as source:
                for each in values:
                    source.seek(each.start)
                    target.write(source.read(each.end - each.start))


def _shown(folder: Path) -> list[_Value]:
    """The values that earlier purges have left."""
    shown: list[_Value] = []
    for file in event_files(folder):
        note: tuple[int, int] | None = None
        for event, start, end in _events(file):
            if event.session_log.status == SessionLog.START:
                shown = [each for each in shown if each.x < event.step]
            elif event.HasField("summary"):
                run_step, first = note or (event.step, start)
                shown.append(_Value(event.step, run_step, file, first, end))
            note = (event.step, start) if event.session_log.msg == RUN_STEP else None
    return shown


def _events(file: Path) -> Iterator[tuple[Event, int, int]]:
    """Each event, with its record's start and end. TensorBoard's reader is slow: it computes checksums in Python."""
    size, start = file.stat().st_size, 0
    with file.open("rb") as source:
        while start + _HEAD.size <= size:
            (length,) = _HEAD.unpack(source.read(_HEAD.size))
            end = start + _HEAD.size + length + _TAIL
            if end > size:  # A kill has cut it short.
                return
            try:
                event = Event.FromString(source.read(length + _TAIL)[:length])
            except DecodeError:  # TensorBoard, too, reads a file only as far as its first damaged record.
                return
            yield event, start, end
            start = end
