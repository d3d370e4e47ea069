"""The engine's side of a bucket. Every request is made by a worker process, so training never pays for one."""

import atexit
import os
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainrig import ChildProcess, ConfigError, RunFailed, address_of, notice, report_progress
from trainrig_buckets import BucketOptions, layout
from trainrig_buckets.messages import Place, Progress

_LEASES_FOR_A_HOLDER_TO_GO = 4
_LEASES_OF_WORK_AT_RISK = 10
_POLL_SECONDS = 0.02


class BucketMirror:
    def __init__(self, url: str, config: Mapping[str, Any], folder: Path | None) -> None:
        options = BucketOptions.model_validate(config.get("buckets") or {})
        usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "trainrig", "buckets")
        cache = Path(options.cache or os.environ.get("TRAINRIG_CACHE") or usual).expanduser()
        self.folder = folder or cache.joinpath(*url.split("://")).resolve()
        self._place = Place(url, self.folder, options.lease_seconds)

    def refresh(self, path: Path, *, has_weights: bool = False) -> None:
        if has_weights or not layout.is_held_here(path):
            self._call("refresh", path, has_weights)

    def fetch(self, path: Path) -> None:
        if layout.stand_ins(path):
            self._call("fetch", path)

    def is_live(self, run: Path) -> bool:
        return time.time() < layout.Notes.of(run).live_until

    def wait_for_release(self, run: Path) -> None:
        seconds = _LEASES_FOR_A_HOLDER_TO_GO * self._place.lease_seconds
        until = time.monotonic() + seconds
        if self.is_live(run):
            notice(f"Another machine has {address_of(run)}. This one waits up to {seconds:g} s for it to end.")
        while self.is_live(run) and time.monotonic() < until:
            time.sleep(min(self._place.lease_seconds / 10, 1))
            self.refresh(run)

    def reserve(self, run: Path) -> bool:
        worker = _Worker.idle()
        if worker.call(self._place, "reserve", run):
            _reserved[run] = worker
        else:
            worker.rest()
        return run in _reserved

    def hold(self, run: Path) -> "_Hold":
        worker = _reserved.pop(run, None) or _Worker.idle()
        worker.call(self._place, "hold", run)
        return _Hold(worker, self._place, address_of(run))

    def post(self, file: Path, data: bytes) -> None:
        self._call("post", file, data)

    def hand_over(self, file: Path) -> bytes:
        """The other ranks wait for it, so an outage is borne for as long as the holder would train on in one."""
        until = time.monotonic() + _LEASES_OF_WORK_AT_RISK * self._place.lease_seconds
        while True:
            try:
                return bytes(self._call("hand_over", file))
            except ConfigError as error:
                if time.monotonic() > until:
                    raise RunFailed(f"{file.name} cannot be uploaded. {error}") from None
                time.sleep(1)

    def take_over(self, file: Path, receipt: bytes) -> None:
        self._call("take_over", file, receipt)

    def _call(self, *call: object) -> Any:
        answer = (worker := _Worker.idle()).call(self._place, *call)
        worker.rest()
        return answer


class _Worker:
    """One that is idle is used again, unless it has other keys than this process has by now."""

    def __init__(self) -> None:
        self.environment = _environment()
        self.process = ChildProcess("trainrig_buckets.worker")

    @classmethod
    def idle(cls) -> "_Worker":
        with suppress(IndexError):
            while True:
                worker = _idle.pop()
                if worker.environment == _environment() and worker.process.poll() is None:
                    return worker
                worker.process.close()
        return cls()

    def rest(self) -> None:
        _idle.append(self)

    def call(self, place: Place, *call: object) -> Any:
        connection = self.process.connection
        try:
            connection.send((place, *call))
            answer: object = Progress()
            while isinstance(answer, Progress):
                report_progress()
                answer = connection.recv() if connection.poll(0.5) else answer
        except (EOFError, ConnectionError):
            self.process.close()
            raise RunFailed(f"the process that talks to {place.url} has ended.") from None
        except BaseException:
            self.process.close()
            raise
        if isinstance(answer, Exception):
            self.rest()
            raise answer
        return answer


class _Hold:
    def __init__(self, worker: _Worker, place: Place, url: str) -> None:
        self._worker, self._place, self._url = worker, place, url
        self._progress, self._ticket, self._has_told = Progress(), 0, False
        self._listener = threading.Thread(target=self._listen, name="uploads", daemon=True)
        self._listener.start()

    @property
    def failure(self) -> str | None:
        return self._progress.failure

    @property
    def is_behind(self) -> bool:
        return self._leases_of_outage > _LEASES_OF_WORK_AT_RISK

    def flush(self, *, is_patient: bool, may_delete: bool = False) -> None:
        self._ticket = ticket = self._ticket + 1
        self._send("flush", ticket, may_delete)
        while (progress := self._progress).ticket < ticket:
            if progress.failure:
                raise RunFailed(progress.failure)
            if self._leases_of_outage > 1 and not is_patient:
                raise RunFailed(
                    f"the newest files have not reached {self._url}, so a resume goes on from its last checkpoint "
                    f"there. {progress.cause}"
                )
            report_progress()
            time.sleep(_POLL_SECONDS)

    def release(self, *, may_delete: bool) -> None:
        is_flushed = False
        try:
            self.flush(is_patient=False, may_delete=may_delete)
            is_flushed = True
        finally:
            self._send("release", is_flushed)
            self._listener.join(self._place.lease_seconds if is_flushed else 2)
            if is_flushed and not self._listener.is_alive():
                self._worker.rest()
            else:  # It may still be uploading.
                self._worker.process.kill()
                self._listener.join()
                self._worker.process.close()

    @property
    def _leases_of_outage(self) -> float:
        since = self._progress.outage_since
        return 0 if since is None else (time.monotonic() - since) / self._place.lease_seconds

    def _send(self, *call: object) -> None:
        with suppress(OSError):  # The listener reports that the worker has gone.
            self._worker.process.connection.send((self._place, *call))

    def _listen(self) -> None:
        try:
            while isinstance(message := self._worker.process.connection.recv(), Progress):
                self._progress = message
                if self._leases_of_outage > 1 and not self._has_told:
                    self._has_told = True
                    notice(f"Nothing can be uploaded for now, and it is tried again. {message.cause}")
                elif self._has_told and message.cause is None:
                    self._has_told = False
                    notice(f"{self._url} can be reached again.")
        except (EOFError, OSError):
            self._progress = self._progress._replace(failure=f"the process that uploads to {self._url} has ended.")


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))}


def _close_idle() -> None:
    while _idle:
        _idle.pop().process.close()


def _forget_parents_workers() -> None:
    _inherited.extend(_idle)
    _idle.clear()
    _reserved.clear()


_idle: list[_Worker] = []
_reserved: dict[Path, _Worker] = {}
_inherited: list[_Worker] = []
"""A fork must neither use nor close its parent's."""

atexit.register(_close_idle)
os.register_at_fork(after_in_child=_forget_parents_workers)
