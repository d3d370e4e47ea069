"""The worker's life while its parent holds a run: one thread renews the lease, and another uploads."""

import json
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from trainrig import ConfigError, replacing
from trainrig_buckets import layout
from trainrig_buckets.bucket import join
from trainrig_buckets.commits import Commits, FolderChanged, FolderEmptied
from trainrig_buckets.layout import CHECKPOINTS, RECORD, REQUESTS
from trainrig_buckets.lease import RENEWALS, Lease, LeaseLost
from trainrig_buckets.messages import Progress

_SECONDS_BETWEEN_LOOKS = 0.2
_RESTS_PER_COMMIT = 10
"""A commit with no new checkpoint is followed by a pause this many times as long, so long logs go up less often."""


class Holding:
    def __init__(self, lease: Lease, folder: Path) -> None:
        self.lease, self._folder = lease, folder
        self._tell: Callable[[Progress], None] = lambda progress: None
        self._is_over, self._is_asked, self._telling = threading.Event(), threading.Event(), threading.Lock()
        self._asked = self._done = 0
        self._may_delete = False
        self._failure: str | None = None
        self._troubles: dict[str, tuple[float, str]] = {}
        """For each thread whose requests fail: since when, and why."""
        self._request_came_at = -math.inf
        self._threads: list[threading.Thread] = []
        self._commits: Commits | None = None
        self._committed: tuple[list[str], float, float] = [], 0, 0
        """The checkpoints of the last commit, when it ended, and how long to rest after it."""
        self._repeat(self._renew)

    def start(self, tell: Callable[[Progress], None]) -> None:
        """Begin to upload, once the folder has the run. The first commit shows whether the key may write and delete."""
        self._commits = commits = Commits(self.lease, self._folder)
        with suppress(FolderChanged, EOFError, FolderEmptied):
            commits.commit()
        commits.swap_and_clear()
        commits.write_notes()
        self._tell, self._committed = tell, (self._checkpoints(), time.monotonic(), 0.0)
        self._repeat(self._upload)
        self._repeat(self._bring_requests)

    def flush(self, ticket: int, may_delete: bool) -> None:
        self._may_delete, self._asked = may_delete, ticket
        self._is_asked.set()

    def upload_if_failed(self, seconds: float) -> None:
        """The watchdog records a stall and then kills the holder, which cannot flush that record itself."""
        with suppress(OSError, ValueError, LookupError, TypeError):  # There is no sound record.
            if self._commits and json.loads((self._folder / RECORD).read_bytes())["status"] == "failed":
                self.flush(self._asked + 1, may_delete=False)
                until = time.monotonic() + seconds
                while self._done < self._asked and time.monotonic() < until:
                    time.sleep(0.02)

    def release(self, *, is_tidy: bool) -> None:
        """Where it fails, the lease runs out by itself, and the next holder clears up."""
        self._is_over.set()
        self._is_asked.set()
        with self._telling:
            self._tell = lambda progress: None
        with suppress(LeaseLost, ConfigError, OSError):
            if is_tidy and self._commits:
                for thread in self._threads:
                    thread.join()
                self._commits.write_notes()
                self._commits.swap_and_clear(lease_seconds=0)
            else:
                self.lease.swap(lease_seconds=0)

    def _repeat(self, work: Callable[[], None]) -> None:
        def repeat() -> None:
            while not (self._is_over.is_set() or self._failure):
                began = time.monotonic()
                try:
                    work()
                    self._troubles.pop(work.__name__, None)
                except (FolderChanged, EOFError):
                    self._is_over.wait(0.02)
                except LeaseLost:
                    self._failure = (
                        f"another process has taken over {self._url} while this one gave no sign. This one has "
                        "changed nothing since, and stops."
                    )
                except (ConfigError, OSError) as error:
                    self._troubles[work.__name__] = self._troubles.get(work.__name__, (began,))[0], str(error)
                    self._is_over.wait(min(self.lease.seconds / RENEWALS, 1))
                except Exception as error:
                    self._failure = f"the upload to {self._url} has failed: {error!r}"
                self._report()

        self._threads.append(threading.Thread(target=repeat, daemon=True))
        self._threads[-1].start()

    def _report(self) -> None:
        with self._telling:
            since, cause = min(list(self._troubles.values()), default=(None, None))
            self._tell(Progress(self._done, self._failure, since, cause))

    def _renew(self) -> None:
        if "_renew" in self._troubles or not self._is_over.wait(self.lease.seconds / RENEWALS):
            self.lease.swap()

    def _upload(self) -> None:
        assert self._commits is not None
        if self._asked == self._done:
            self._is_asked.wait(_SECONDS_BETWEEN_LOOKS)
        self._is_asked.clear()
        ticket, checkpoints, began = self._asked, self._checkpoints(), time.monotonic()
        before, ended, rest = self._committed
        is_awaited = began - self._request_came_at < self.lease.seconds
        is_due = began - ended > max(rest, self.lease.seconds / (RENEWALS if is_awaited else 3))
        has_news = checkpoints != before and began - ended > min(self.lease.seconds / RENEWALS, 1)
        is_needed = ticket > self._done or has_news or "_upload" in self._troubles
        if self._is_over.is_set() or not (is_due or is_needed):
            return
        try:
            self._commits.commit(may_delete=self._may_delete)
        except FolderEmptied:  # It may be a moment between two renames, unless the holder has come to rest.
            if ticket > self._done:
                self._failure = f"{self._folder} has lost files. {self._url} is left as it was. Resume it."
            return
        ended = time.monotonic()
        self._committed = checkpoints, ended, 0 if checkpoints != before else (ended - began) * _RESTS_PER_COMMIT
        self._done = ticket

    def _bring_requests(self) -> None:
        if self._is_over.wait(self.lease.seconds / RENEWALS):
            return
        bucket = self.lease.bucket
        if found := bucket.objects(join(self.lease.run, REQUESTS)):
            self.lease.swap()  # They may be meant for a successor.
        for each in found:
            data = b"".join(bucket.parts(each["path"], each["size"]))
            bucket.delete(each["path"])
            (self._folder / REQUESTS).mkdir(exist_ok=True)
            with replacing(self._folder / REQUESTS / Path(each["path"]).name) as file:
                file.write(data)
            self._request_came_at = time.monotonic()

    def _checkpoints(self) -> list[str]:
        found = layout.files_in(self._folder, f"{CHECKPOINTS}/")
        return sorted(name + layout.signature(status) for name, status in found.items() if name.endswith(".ckpt"))

    @property
    def _url(self) -> str:
        return f"{self.lease.bucket.url}/{self.lease.run}"
