"""Locks between processes, on any number of machines that share a folder.

`flock` ends with its process, but between machines it may fail, or succeed for both: on Lustre with `localflock`, NFS
with `nolock` and most FUSE mounts. So a holder has a lease as well, which is a file that it keeps touching.
"""

import errno
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Self

import psutil
from filelock import FileLock, SoftFileLease, Timeout, lock_descriptor

from trainrig._base.errors import ConfigError, RunBusy
from trainrig._base.terminal import notice
from trainrig._folder.storage import address_of, held, mirror_of

LOCK, LEASE = ".lock", ".lease"
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EBADF)
_SECONDS_FOR_A_LOOK = 2
"""Long enough to outlast `engine runs` looking in."""
_LEASE_SECONDS = 30
_RENEWALS = 30
"""Within one lease. The sooner a holder shows that it lives, the sooner another process can be refused."""
_POLL_SECONDS = 0.02

_runs_locked_here: dict[Path, "Lock"] = {}


class Lock:
    """Keeps other processes out, also where `flock` does not. `with Lock(path):` waits for its turn.

    The lock of a process that was killed is free at once on its own machine, and after 30 seconds on any other.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self._marker = self.path.with_name(self.path.name.removesuffix(LOCK) + LEASE)
        self._flock = FileLock(self.path, fallback_to_soft=False, thread_local=False)
        self._lease = SoftFileLease(
            self._marker,
            lease_duration=_LEASE_SECONDS,
            heartbeat_interval=_LEASE_SECONDS / _RENEWALS,
            thread_local=False,
        )
        self._first_renewal: float | None = None
        self._draft: tuple[float, float] | None = None
        self._acquired_as: os.stat_result | None = None
        self.has_live_holder = False
        """After `try_acquire` has failed: whether the holder is known to live. If not, keep trying."""

    def __enter__(self) -> Self:
        while not self.try_acquire():
            time.sleep(_POLL_SECONDS)
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def try_acquire(self) -> bool:
        """One attempt, which does not wait. The lock's folder must exist."""
        os.stat(self.path.parent)  # filelock would make it, also where it has just been deleted.
        with ExitStack() as undo:
            try:
                self._flock.acquire(blocking=False)
                undo.callback(self._flock.release)
            except Timeout:
                self.has_live_holder = True
                return False
            except OSError as error:
                if error.errno not in _NO_FLOCK:
                    raise
            renewal, is_open = self._renewal(), self._is_open_here()
            if is_open:
                self.has_live_holder = True
                return False
            # filelock itself breaks the lease of a process that is gone, which is safer against a rival.
            is_stale = is_open is False and psutil.pid_exists(self._lease.pid or -1)
            if (is_stale or self._is_abandoned_draft(renewal)) and renewal == self._renewal():
                self._lease.force_break()
            try:
                self._lease.acquire(blocking=False)
            except Timeout:
                self._first_renewal = self._first_renewal or renewal
                self.has_live_holder = renewal != self._first_renewal
                return False
            undo.callback(self._lease.release)
            self._acquired_as, self._first_renewal = self._marker.stat(), None
            undo.pop_all()
        return True

    def release(self) -> None:
        with ExitStack() as undo:
            undo.callback(self._flock.release)
            self._lease.release()

    @property
    def is_lost(self) -> bool:
        """Whether its folder was moved or replaced, or another process took over while this one gave no sign."""
        try:
            is_same_file = self._acquired_as is not None and os.path.samestat(self._acquired_as, self._marker.stat())
        except (FileNotFoundError, NotADirectoryError):
            return True
        owner = self._lease.owner
        return not is_same_file or (owner is not None and owner.token != self._lease.token)

    @property
    def is_held(self) -> bool:
        """By any process. It writes nothing and does not wait, so for another machine it goes by the lease's age."""
        if self._is_flocked():
            return True
        if (renewal := self._renewal()) is None:
            return False
        is_open = self._is_open_here()
        return time.time() - renewal < _LEASE_SECONDS if is_open is None else is_open

    def _is_abandoned_draft(self, renewal: float | None) -> bool:
        """A kill between making a lease and writing it leaves one that names no owner, which filelock never breaks."""
        if renewal is None or self._lease.owner is not None:
            return False
        if self._draft is None or self._draft[0] != renewal:
            self._draft = renewal, time.monotonic()
        return time.monotonic() - self._draft[1] > _SECONDS_FOR_A_LOOK

    def _is_flocked(self) -> bool:
        try:
            descriptor = os.open(self.path, os.O_RDWR if os.access(self.path, os.W_OK) else os.O_RDONLY)
        except (FileNotFoundError, PermissionError):
            return False
        try:
            return not lock_descriptor(descriptor, blocking=False)
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
            return False
        finally:
            os.close(descriptor)

    def _renewal(self) -> float | None:
        try:
            with self._marker.open("rb") as file:  # NFS answers a bare `stat` from its cache.
                return os.fstat(file.fileno()).st_mtime
        except (FileNotFoundError, PermissionError):
            return None

    def _is_open_here(self) -> bool | None:
        """Whether the lease's owner has it open. A zombie has not, and neither has the owner of a lease that was copied
        with its folder. None if there is no owner on this machine that we may ask.
        """
        owner = self._lease.owner
        if owner is None or owner.hostname != _this_machine():
            return None
        try:
            process = psutil.Process(owner.pid)
            files = [] if process.status() == psutil.STATUS_ZOMBIE else process.open_files()
        except psutil.NoSuchProcess:
            return False
        except psutil.AccessDenied:
            return None
        with suppress(FileNotFoundError):
            return any(os.path.samefile(self._marker, each.path) for each in files if each.path.endswith(LEASE))
        return None


@cache
def _this_machine() -> str | None:
    """As a lease spells it, which tells containers with one host name apart."""
    with suppress(OSError), tempfile.TemporaryDirectory() as folder:
        lease = SoftFileLease(Path(folder) / LEASE)
        with lease:
            return lease.owner.hostname if lease.owner else None
    return None


@contextmanager
def locked(folder: Path, *, may_delete: bool = False) -> Iterator[None]:
    """The right to change a run. One at a URL loses its last checkpoint there only with `may_delete`."""
    lock, began, has_told = Lock(folder / LOCK), time.monotonic(), False
    try:
        while not lock.try_acquire():
            if time.monotonic() - began > _SECONDS_FOR_A_LOOK:
                if lock.has_live_holder:
                    raise RunBusy(f"another process is training {address_of(folder)}. Wait for it, or stop it.")
                if not has_told:
                    notice(f"Another machine had {folder}. It takes up to {_LEASE_SECONDS} s to see that it has gone.")
                has_told = True
            time.sleep(_POLL_SECONDS)
    except OSError as error:
        raise ConfigError(f"cannot write to {folder}: {error.strerror}.") from error
    _runs_locked_here[path := folder.absolute()] = lock
    try:
        with held(folder, may_delete=may_delete):
            yield
    finally:
        if _runs_locked_here.get(path) is lock:
            del _runs_locked_here[path]
        lock.release()


def lock_held_here(folder: Path) -> Lock | None:
    """By the path that was locked, which may lead elsewhere by now, or else by another way to the folder."""
    others = (lock for path, lock in list(_runs_locked_here.items()) if path.resolve() == folder.resolve())
    return _runs_locked_here.get(folder.absolute()) or next(others, None)


def is_locked(folder: Path) -> bool:
    return Lock(folder / LOCK).is_held or bool((mirror := mirror_of(folder)) and mirror.is_live(folder.resolve()))
