"""What passes between a process and its worker."""

from pathlib import Path
from typing import NamedTuple


class Place(NamedTuple):
    url: str
    folder: Path
    lease_seconds: float


class Progress(NamedTuple):
    """How the uploads of a held run stand."""

    ticket: int = 0
    """That of the latest flush which has got through."""
    failure: str | None = None
    outage_since: float | None = None
    """By `time.monotonic`, which the processes of a machine share."""
    cause: str | None = None
