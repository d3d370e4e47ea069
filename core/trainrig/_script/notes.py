"""The section `script` of run.json: what a resume must know before it has read a checkpoint."""

import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from trainrig._folder.record import RunRecord


class _Notes(BaseModel):
    model_config = ConfigDict(extra="allow", defer_build=True, ser_json_inf_nan="constants")


class Seeds(_Notes):
    generators: int
    hashes: int


class FitNotes(_Notes):
    seed: int | None = None
    """torch's as it began, if anything had set one."""
    folders: list[str] = []
    """Those that the script has named for its checkpoints and logs."""
    has_ended: bool = False
    log_ids: dict[str, str] = {}
    """The ids of its runs in wandb and MLflow."""
    csv_at_start: dict[str, dict[str, Any]] = {}
    """How far its CSVLoggers had come before it."""
    kept_files: list[str] = []
    """Those that its ModelCheckpoints had kept at its end."""


class ScriptNotes(_Notes):
    config: dict[str, Any] = {}
    """The run's settings, as plugins see them."""
    arguments: list[str] | None = None
    """The script and its arguments, without secrets. Only `engine run` records them."""
    seeds: dict[int, Seeds] = {}
    """By rank."""
    log_versions: dict[str, list[int]] = {}
    """For each folder of logs, the versions that loggers took there, in their order."""
    findings: list[str] = []
    """What each search of a Tuner found, as JSON."""
    fits: list[FitNotes] = []
    hyperparameters: dict[str, Any] = {}
    """Those of the latest fit, for `engine runs`."""

    @classmethod
    def of(cls, record: RunRecord) -> "ScriptNotes":
        return cls.model_validate(record.of_script)

    def settings(self) -> dict[str, Any]:
        """What tells this run from others."""
        return self.hyperparameters | ({"arguments": " ".join(self.arguments[1:])} if self.arguments else {})


class Paths:
    """A path within the folder that the script was started in is recorded from there, so a project can be moved."""

    def __init__(self) -> None:
        self._start = Path.cwd()

    def recorded(self, path: str | os.PathLike[str]) -> str:
        if "://" in os.fspath(path):
            return os.fspath(path)
        full = Path(os.path.abspath(path))
        return str(full.relative_to(self._start) if full.is_relative_to(self._start) else full)

    def found(self, recorded: str) -> str:
        return recorded if "://" in recorded else str(self._start / recorded)
