"""Keeps what other code prints out of a command's result, which a program may read."""

import ctypes
import io
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache

_replacements: list[object] = []
"""Streams that a plugin has put around ours. Collecting one would close the file under both."""


@contextmanager
def output_to_stderr() -> Iterator[None]:
    """Send all that the block prints to stderr, also what C code and child processes print."""
    stdout, stderr = sys.stdout, sys.stderr
    with ExitStack() as undo:
        _flush()
        with suppress(OSError):  # One of the two is closed.
            undo.callback(os.close, saved := os.dup(1))
            undo.callback(os.dup2, saved, 1)
            os.dup2(2, 1)
        sys.stdout = stderr
        try:
            yield
        finally:
            _replacements.extend(each for each in (sys.stdout, sys.stderr) if each is not stderr)
            sys.stdout, sys.stderr = stdout, stderr
            _flush()


def reserve_stdout() -> None:
    """From now on only the main thread's `sys.stdout` leads to the standard output, until `release_stdout`."""
    if isinstance(stream := sys.stdout, io.TextIOWrapper) and stream is sys.__stdout__:
        stream.flush()
        buffer = io.BufferedWriter(io.FileIO(os.dup(1), "w"))
        sys.stdout = _Reserved(buffer, stream.encoding, stream.errors, line_buffering=stream.line_buffering)
        os.dup2(2, 1)


def release_stdout() -> None:
    """The result is complete. What is printed as the process ends goes to stderr."""
    if isinstance(sys.stdout, _Reserved):
        _replacements.append(sys.stdout)
        sys.stdout = sys.stderr


class _Reserved(io.TextIOWrapper):
    def write(self, text: str) -> int:
        is_main = threading.current_thread() is threading.main_thread()
        return super().write(text) if is_main else sys.stderr.write(text)


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.__stdout__)):
        with suppress(OSError, ValueError, AttributeError):  # Whoever prints next meets the same trouble.
            stream.flush()
    if os.name == "posix":
        _fflush()(None)


@cache
def _fflush() -> Callable[[None], int]:
    return ctypes.CDLL(None).fflush
