"""run.json: what a run is, and how far it has come."""

import math
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from trainrig._errors import ConfigError
from trainrig._runs.atomic import write_text
from trainrig._secrets import hide_secrets

FORMAT = 1
RULES = 2
"""A run keeps the rules under which it began, so that it resumes to the same weights. docs/resume.md lists them."""

Status = Literal["running", "finished", "interrupted", "failed"]


class _Section(BaseModel):
    model_config = ConfigDict(extra="allow", defer_build=True)


class StageRecord(_Section):
    name: str
    batch_size: int | None = None
    accumulate: int = 1
    steps: int = 0
    total_steps: int | None = None
    epochs: int = 0
    ended_by: str | None = None
    changes: dict[str, Any] | None = None
    """What `prepare` returned."""

    @property
    def has_reached_length(self) -> bool:
        return self.ended_by in ("max_steps", "max_epochs")


class Best(_Section):
    monitor: str
    mode: str
    value: float
    stage: str
    step: int


class RunRecord(_Section):
    format: int = FORMAT
    rules: int = 1
    name: str
    id: str
    created: str
    status: Status = "running"
    error: str | None = None
    seed: int
    step: int = 0
    saved_step: int = 0
    metrics: dict[str, float] = {}
    best: Best | None = None
    stages: list[StageRecord] = []
    hardware: dict[str, Any] = {}
    versions: dict[str, str] = {}
    plugins: dict[str, str | None] = {}
    git_commit: str | None = None
    source_root: str | None = None
    """The folder that source/ is a partial copy of."""
    live_objects: list[str] = []

    @field_validator("metrics", mode="before")
    @classmethod
    def _null_is_nan(cls, metrics: Any) -> Any:
        if not isinstance(metrics, dict):
            return metrics
        return {name: math.nan if value is None else value for name, value in metrics.items()}

    def identity(self) -> dict[str, Any]:
        """What never changes once the run has a checkpoint."""
        return {"id": self.id, "created": self.created, "seed": self.seed, "rules": self.rules}

    def write(self, folder: Path) -> None:
        write_text(folder / "run.json", self.model_dump_json(indent=2) + "\n")


class _Format(_Section):
    format: int


def read_record(folder: Path) -> RunRecord:
    file = folder / "run.json"
    try:
        data = file.read_bytes()
        check_format(_Format.model_validate_json(data).format, file)
        return RunRecord.model_validate_json(data)
    except OSError as error:
        raise ConfigError(f"{folder} is no run folder: run.json: {error.strerror}. See: engine runs") from None
    except ValidationError as error:
        detail = error.errors()[0]
        raise ConfigError(f"{file} is damaged: {' '.join(map(str, detail['loc']))} {detail['msg']}.") from None


def check_format(number: int, file: Path) -> None:
    if number > FORMAT:
        raise ConfigError(f"{file} has format {number}, and this trainrig reads up to {FORMAT}. Upgrade it.")


def error_summary(error: BaseException) -> str:
    lines = hide_secrets(str(error)).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0]}" + (f" ... {lines[-1]}" if len(lines) > 1 else "")
