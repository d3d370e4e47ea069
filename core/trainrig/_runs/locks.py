"""The lock that a process holds on a run while it may change it."""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from trainrig._errors import ConfigError
from trainrig._terminal import notice

_LOCK, _LEASE = ".lock", ".lease"
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)
_SECONDS_FOR_A_LOOK = 2
"""Long enough to outlast `engine runs` looking in."""
_LEASE_SECONDS = 30

_locked_here: set[Path] = set()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    try:
        lock = _acquired(folder)
    except Timeout:
        raise ConfigError(f"another process is training {folder}. Wait for it, or stop it.") from None
    except OSError as error:
        raise ConfigError(f"cannot write to {folder}: {error.strerror}.") from None
    _locked_here.add(path := folder.resolve())
    try:
        yield
    finally:
        _locked_here.discard(path)
        lock.release()


def is_locked_here(folder: Path) -> bool:
    return folder.resolve() in _locked_here


def is_locked(folder: Path) -> bool:
    if _is_leased(folder):
        return True
    if not (folder / _LOCK).exists():
        return False
    if not os.access(folder / _LOCK, os.W_OK):
        return True  # Someone else's run: its record is all there is to go by.
    try:
        with FileLock(folder / _LOCK, timeout=0, fallback_to_soft=False):
            return False
    except Timeout:
        return True
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return False


def _acquired(folder: Path) -> BaseFileLock:
    """filelock's own fallback is a plain file, which a kill on another machine would leave there for ever."""
    lock: BaseFileLock = FileLock(folder / _LOCK, fallback_to_soft=False)
    try:
        lock.acquire(timeout=_SECONDS_FOR_A_LOOK)
        return lock
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    if (folder / _LEASE).exists():
        notice(f"This file system has no locks. It takes up to {_LEASE_SECONDS} s to see whether {folder} is in use.")
    lock = SoftFileLease(folder / _LEASE, lease_duration=_LEASE_SECONDS)
    lock.acquire(timeout=_LEASE_SECONDS + _SECONDS_FOR_A_LOOK)
    return lock


def _is_leased(folder: Path) -> bool:
    try:
        return time.time() - (folder / _LEASE).stat().st_mtime < 2 * _LEASE_SECONDS
    except FileNotFoundError:
        return False
