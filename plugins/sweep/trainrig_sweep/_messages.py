"""What the sweep's process and its launcher tell each other."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from trainrig_sweep._folder import SweepFolder


@dataclass(frozen=True)
class Setup:
    engine: bytes
    preloaded: list[str] | None
    """The overrides of a run whose imports suit all runs. None if the runs differ in what they import."""
    prunes: bool
    workers: int
    threads: int | None
    """A worker's share of the cores. None where the sweep does not divide them."""


@dataclass(frozen=True)
class Check:
    runs: list[tuple[str, list[str]]]
    """The description and the overrides of each."""
    slot: int = 0


@dataclass(frozen=True)
class Train:
    slot: int
    overrides: list[str]
    log: Path
    environment: dict[str, str]
    folder: SweepFolder


@dataclass(frozen=True)
class Ended:
    slot: int
    status: Literal["finished", "interrupted", "killed", "blocked", "failed"]
    """`blocked`: the disk is full."""
    problems: list[str] = field(default_factory=list)
