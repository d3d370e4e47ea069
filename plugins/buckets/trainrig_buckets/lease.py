"""Taking a run, keeping it and letting it go. Clocks only decide when to try: the swap decides who writes."""

import threading
import time
import uuid
from contextlib import suppress
from functools import partial
from typing import Any

from trainrig import ConfigError, RunBusy
from trainrig_buckets.bucket import Bucket, BucketError, Head, Refused
from trainrig_buckets.layout import Manifest

RENEWALS = 10
"""How often the holder renews within one lease's time."""


class LeaseLost(Exception):
    """Another process has taken the run."""


class Lease:
    def __init__(self, bucket: Bucket, run: str, head: Head, seconds: float) -> None:
        """Takes the run, which `head` has just been read from. Raises `RunBusy`."""
        self.bucket, self.run, self.seconds = bucket, run, seconds
        self._writer, self._lock = uuid.uuid4().hex, threading.Lock()
        self._head = before = self._wait_until_free(head)
        self.renewed_at = 0.0
        take = partial(self.swap, turn=before.manifest.turn + 1, writer=self._writer, lease_seconds=seconds)
        try:
            with suppress(BucketError):  # obstore does not repeat a conditional write that has timed out.
                take()
            if not self.renewed_at:
                take()
        except LeaseLost:
            raise self._busy() from None
        with suppress(Refused):  # A write with an outdated condition must be refused.
            bucket.swap(run, before, self.manifest)
            self.swap(lease_seconds=0)
            raise ConfigError(
                f"{bucket.url} ignores the conditions of a write, so two machines could write one run at once. Use a "
                "server that has If-Match and If-None-Match."
            )

    @property
    def manifest(self) -> Manifest:
        return self._head.manifest

    def swap(self, **changes: Any) -> None:
        """With no changes, it renews the lease. Raises `LeaseLost`, or `BucketError`, which leaves the outcome open."""
        with self._lock:
            if self.renewed_at and not self.manifest.lease_seconds:  # Another thread has let go.
                raise LeaseLost
            for attempts_left in reversed(range(4)):
                began = time.time()
                wanted = self.manifest.model_copy(update=changes | {"write": self.manifest.write + 1})
                try:
                    self._head, self.renewed_at = self.bucket.swap(self.run, self._head, wanted), began
                    return
                except Refused:
                    # After a lost reply, what stands in the way is our own write. S3 also refuses both of two at once.
                    found = self.bucket.head(self.run)
                    if found.manifest.writer != self._writer and found.version != self._head.version:
                        raise LeaseLost from None
                    self._head = found
                    if not attempts_left:
                        raise

    def _wait_until_free(self, head: Head) -> Head:
        """Raise `RunBusy` if the holder renews. Watch for several renewals, in case our clock is ahead."""
        seconds = head.manifest.lease_seconds
        until = time.monotonic() + min(max(head.live_until - time.time(), seconds / 3), seconds)
        while head.manifest.lease_seconds and time.monotonic() < until:
            time.sleep(min(seconds / RENEWALS, 1))
            before, head = head, self.bucket.head(self.run)
            if head.manifest.lease_seconds and head.version != before.version:
                raise self._busy()
        return head

    def _busy(self) -> RunBusy:
        return RunBusy(f"another process is training {self.bucket.url}/{self.run}. Wait for it, or stop it.")
