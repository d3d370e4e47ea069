"""The process that talks to buckets. It answers its parent's calls one at a time, and ends with it."""

import os
import resource
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from trainrig import STOP_SIGNALS, ConfigError, RunBusy, connect_to_parent
from trainrig_buckets.bucket import Bucket
from trainrig_buckets.cache import Cache
from trainrig_buckets.holding import Holding
from trainrig_buckets.lease import Lease, LeaseLost
from trainrig_buckets.messages import Place

_SECONDS_TO_LET_GO = 3


class Worker:
    def __init__(self, send: Callable[[object], None]) -> None:
        self._send, self._leaving = send, threading.Lock()
        self.holding: Holding | None = None

    def answer(self, place: Place, call: str, *arguments: Any) -> object:
        try:
            if call in ("reserve", "hold", "release"):
                return getattr(self, call)(place, *arguments)
            return getattr(_cache(place), call)(*arguments)
        except ConfigError as error:
            return (RunBusy if isinstance(error, RunBusy) else ConfigError)(*error.args)
        except OSError as error:
            return error

    def reserve(self, place: Place, run: Path) -> bool:
        with suppress(RunBusy):
            return self._take(place, run, is_new=True)
        return False

    def hold(self, place: Place, run: Path) -> None:
        is_new = self.holding is not None
        if not is_new and not self._take(place, run, is_new=False):
            raise ConfigError(f"there is no run at {place.url}/{_cache(place).key(run)} any more.")
        assert self.holding is not None
        try:
            if not is_new:
                _cache(place).restore(run, self.holding.lease.manifest)
            self.holding.start(self._send)
        except (ConfigError, OSError, LeaseLost) as error:
            self.release(place, False)
            if isinstance(error, LeaseLost):
                raise RunBusy(f"another process has just taken over a run in {place.url}.") from None
            raise

    def release(self, place: Place | None = None, is_tidy: bool = False) -> None:
        holding, self.holding = self.holding, None
        if holding:
            holding.release(is_tidy=is_tidy)

    def leave(self) -> NoReturn:
        """The parent has gone, so a successor need not wait for the lease to run out."""
        self._leaving.acquire()  # Two threads notice it, and the second must not exit while the first is at work.
        try:
            if holding := self.holding:
                holding.upload_if_failed(_SECONDS_TO_LET_GO)
            (thread := threading.Thread(target=self.release, daemon=True)).start()
            thread.join(_SECONDS_TO_LET_GO)
        finally:
            os._exit(0)

    def _take(self, place: Place, run: Path, *, is_new: bool) -> bool:
        bucket, key = _cache(place).bucket, _cache(place).key(run)
        if bool((head := bucket.head(key)).manifest.files) == is_new:
            return False
        self.holding = Holding(lease := Lease(bucket, key, head, place.lease_seconds), run)
        if bool(lease.manifest.files) == is_new:  # Its holder has made or deleted it while we waited.
            self.release()
        return self.holding is not None


@cache
def _cache(place: Place) -> Cache:
    return Cache(Bucket(place.url, place.lease_seconds), place.folder)


def main() -> None:
    for number in STOP_SIGNALS:  # A scheduler signals every process of a job, and the last upload comes after that.
        signal.signal(number, signal.SIG_IGN)
    os.nice(10)  # Training comes first where cores are short.
    parent, connection, sending = os.getppid(), connect_to_parent(end_with_it=False), threading.Lock()
    with suppress(ValueError, OSError):  # A commit has each changed file open.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    def send(message: object) -> None:
        with sending, suppress(OSError):  # The parent has gone.
            connection.send(message)

    def watch() -> None:
        """The parent's forks may keep the connection open, and a call may take long."""
        while os.getppid() == parent:
            time.sleep(0.25)
        worker.leave()

    worker = Worker(send)
    threading.Thread(target=watch, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        while True:
            place, call, *arguments = connection.recv()
            if call != "flush":
                send(worker.answer(place, call, *arguments))
            elif worker.holding:
                worker.holding.flush(*arguments)
    worker.leave()


if __name__ == "__main__":
    main()
