"""What a plugin's `Storage` implements. The engine works on local files, and a mirror keeps those and a URL's alike."""

from pathlib import Path
from typing import Protocol


class Hold(Protocol):
    """The right to change one run. While it lasts, the run's folder is uploaded in the background."""

    @property
    def failure(self) -> str | None:
        """Why nothing more will be uploaded, such as that another machine has taken the run. It must not block."""

    @property
    def is_behind(self) -> bool:
        """Whether so much could not be uploaded that training should wait."""

    def flush(self, *, is_patient: bool) -> None:
        """Upload the folder as it is now. Raises `RunFailed` on a `failure`, and in an outage unless it is patient."""

    def release(self, *, may_delete: bool) -> None:
        """It flushes first. Without `may_delete`, a folder that has lost its last checkpoint is taken for damaged."""


class Mirror(Protocol):
    """The local copy of one bucket. Each path that it is given lies in `folder`. Its errors are `ConfigError`s."""

    @property
    def folder(self) -> Path:
        """With no links in it. It stands for `scheme://bucket`."""

    def refresh(self, path: Path, *, has_weights: bool = False) -> None:
        """Bring the runs at, under or around a path up to date, but for those that this machine holds.

        A large file may be a stand-in of its size. With `has_weights`, a path that is in no run is downloaded.
        """

    def fetch(self, path: Path) -> None:
        """Download what the stand-ins at or under a path stand for."""

    def is_live(self, run: Path) -> bool:
        """Whether anybody held the run at its last refresh."""

    def wait_for_release(self, run: Path) -> None:
        """Give a holder that is on its way out some time to go, and refresh the run."""

    def reserve(self, run: Path) -> bool:
        """Keep a new run's place for this process's next `hold`. False if it is taken."""

    def hold(self, run: Path) -> Hold:
        """Unless it was reserved, the folder becomes what the storage has. Raises `RunBusy`."""

    def post(self, file: Path, data: bytes) -> None:
        """Send a new file in a run's requests/ folder to the holder."""

    def hand_over(self, file: Path) -> bytes:
        """On a node that does not see the holder's disk: upload a file of the run, delete it, and give a receipt."""

    def take_over(self, file: Path, receipt: bytes) -> None:
        """On the holder's node: make that file a part of the run."""
