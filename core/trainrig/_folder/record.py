"""run.json: what a run is, and how far it has come."""

import math
import os
import re
import zlib
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from trainrig._base.errors import ConfigError
from trainrig._base.secrets import hide_secrets
from trainrig._base.terminal import notice
from trainrig._folder.atomic import write_text
from trainrig._folder.storage import address_of
from trainrig._registry.usage import Usage

FORMAT = 1

FILE, SPARE = "run.json", ".run.json"
_IN_EVERY_RELEASE = ("status", "step", "saved_step", "metrics", "best", "stages", "plugins", "source_root")

Status = Literal["running", "finished", "interrupted", "failed"]


class _Section(BaseModel):
    model_config = ConfigDict(extra="allow", defer_build=True)


class KeptScore(_Section):
    mode: str
    value: float


class StageRecord(_Section):
    """An entry of `stages` in run.json."""

    name: str
    batch_size: int | None = None
    accumulate: int = 1
    global_batch_size: int | None = None
    first_processes: int | None = None
    """The number that the config's `batch_size` and `accumulate` are meant for."""
    steps: int = 0
    optimizer_steps: int = 0
    total_steps: int | None = None
    epochs: int = 0
    ended_by: str | None = None
    """`max_epochs`, `max_steps`, `early stop` or a plugin's reason."""
    changes: dict[str, Any] | None = None
    """What `prepare` returned."""
    start_from: str | None = None
    """The fingerprint of the files that it started from."""
    kept: dict[str, KeptScore] = {}
    """By monitor, the best score for which a ModelCheckpoint of the user's has kept a file."""

    @property
    def has_reached_length(self) -> bool:
        return self.ended_by in ("max_steps", "max_epochs")


class FirstBuild(_Section):
    """What the user's code has built for a stage, on the processes that the run began on."""

    batch_size: int | None = None
    numbers: dict[str, float] = {}
    """The settings of a LightningModule's own optimizers and schedulers."""


class Best(_Section):
    monitor: str
    mode: str
    value: float
    stage: str
    step: int


class Parent(_Section):
    folder: str
    id: str
    checkpoint: str
    step: int


class Job(_Section):
    id: str
    array_task: str | None = None


class RequestedStop(_Section):
    job: str | None = None
    """The SLURM job that it has reached, whose later turns leave the run alone."""


class RunRecord(_Section):
    """The keys of run.json. Those with a default may be absent from older runs.

    A script's run also has `script`: its arguments, seeds, loggers' versions and tuners' findings.
    """

    format: int = FORMAT
    name: str
    id: str
    created: str
    ordered_as: str | None = None
    """In place of `created`, where the clock was behind that of an earlier run."""
    former_ids: list[str] = []
    """Those of the runs that this one is a copy of. Its older checkpoints have them."""
    inode: int | None = None
    """Of the folder, which keeps it when it is moved, unlike a copy."""
    status: Status = "running"
    """A killed run still says `running` here. `engine runs` and `Run.status` see that it is `interrupted`."""
    error: str | None = None
    requested_stop: RequestedStop | None = None
    """From a stop by `engine control` until the run trains again."""
    seed: int
    step: int = 0
    saved_step: int = 0
    """That of the newest checkpoint on disk. After a kill, last.ckpt may be a few seconds newer."""
    metrics: dict[str, float] = {}
    """The latest value of each."""
    modes: dict[str, str] = {}
    """min or max, for each metric whose direction the config or the metric itself has given."""
    best: Best | None = None
    """The `monitor`, `mode`, `value`, `stage` and `step` of best.ckpt, once that is on disk."""
    parent: Parent | None = None
    """For a branch: the `folder`, `id`, `checkpoint` and `step` that it started from."""
    parent_fingerprint: str | None = None
    """Of the checkpoint that it has branched from."""
    stages: list[StageRecord] = []
    first_builds: dict[str, FirstBuild] = {}
    """By a checksum of the stage's settings. A resume on another number of processes compares with them."""
    hardware: dict[str, Any] = {}
    """What it last ran on, like `versions`, `plugins` and `git_commit`."""
    versions: dict[str, str] = {}
    plugins: dict[str, str | None] = {}
    components: list[Usage] = []
    plugin_checksums: dict[str, dict[str, str]] = {}
    """By plugin and file, for those that have given a component."""
    git_commit: str | None = None
    job: Job | None = None
    """The `id` and `array_task` of the SLURM job that trained it last."""
    source_root: str | None = None
    """The folder that source/ is a partial copy of."""
    live_objects: list[str] = []
    """The keys that held live Python objects."""
    config_checksum: str | None = None
    source_checksums: dict[str, str] = {}

    @field_validator("metrics", mode="before")
    @classmethod
    def _null_is_nan(cls, metrics: Any) -> Any:
        if not isinstance(metrics, dict):
            return metrics
        return {name: math.nan if value is None else value for name, value in metrics.items()}

    def identity(self) -> dict[str, Any]:
        """What never changes once the run has a checkpoint."""
        return {"id": self.id, "created": self.created, "seed": self.seed}

    @property
    def of_script(self) -> dict[str, Any] | None:
        """What an attached Trainer has recorded. Such a run has no config."""
        return (self.model_extra or {}).get("script")

    @property
    def ids(self) -> list[str]:
        """From the original's to its own."""
        return [*self.former_ids, self.id]

    @property
    def order(self) -> str:
        """Among the runs of a name, one that was made later has a higher one."""
        return self.ordered_as or self.created

    @property
    def kept_scores(self) -> dict[str, Best | KeptScore]:
        """By monitor, the best scores whose weights are kept, by the engine or by the user's ModelCheckpoints."""
        users = next((stage.kept for stage in reversed(self.stages) if stage.steps), {})
        return {**users, **({self.best.monitor: self.best} if self.best else {})}

    def mode_of(self, metric: str) -> str | None:
        """A test metric has the direction of its twin in validation."""
        modes = self.modes | {monitor: kept.mode for monitor, kept in self.kept_scores.items()}
        return modes.get(metric) or modes.get(re.sub("^test", "val", metric))

    def is_same_run(self, identity: Mapping[str, Any]) -> bool:
        """Damage may have changed one of the two."""
        return bool(identity["id"] in self.ids or self.created == identity["created"])

    def correct(self, identity: Mapping[str, Any], folder: Path) -> None:
        for key, found in self.identity().items():
            if found != (value := identity.get(key, found)) and value not in self.former_ids:
                notice(f"{folder / FILE} has {key} {found}, but the run was trained with {value}, which is used.")
                setattr(self, key, value)

    def write(self, folder: Path) -> None:
        text = self.model_dump_json(indent=2) + "\n"
        write_text(folder / FILE, text)
        write_text(folder / SPARE, text)


class _Format(_Section):
    format: int


def read_record(folder: Path) -> RunRecord:
    found = _read(folder / FILE)
    if isinstance(found, RunRecord):
        return found
    if isinstance(spare := _read(folder / SPARE), RunRecord):
        _tell_once(f"{found} Its spare copy is used.", (folder / SPARE).stat().st_ctime_ns)
        return spare
    if is_closed(folder) or any(_is_unreadable(folder / name) for name in (FILE, SPARE)):
        raise ConfigError(f"{folder} cannot be read: Permission denied. Ask its owner for access.")
    if not is_run(folder):
        raise ConfigError(f"{address_of(folder)} is no run folder: it has no run.json. See: engine runs")
    raise ConfigError(f"{found} To rebuild it, run its engine train command with version={folder.name} --resume.")


def record_if_any(folder: Path) -> RunRecord | None:
    """It says nothing of damage, which is for whoever needs the record to report."""
    return next((found for name in (FILE, SPARE) if isinstance(found := _read(folder / name), RunRecord)), None)


def is_record_sound(folder: Path) -> bool:
    return isinstance(_read(folder / FILE), RunRecord)


def is_run(folder: Path) -> bool:
    """Also if it has lost its records. A stock Trainer's folder may have a config.yaml and a last.ckpt."""

    def has(*names: str) -> bool:
        return any(os.path.isfile(folder / name) for name in names)

    is_ours = has("metrics.jsonl", ".lock", "checkpoints/previous.ckpt")
    return has(FILE, SPARE) or (is_ours and has("config.yaml", "checkpoints/last.ckpt"))


def is_closed(folder: Path) -> bool:
    """Whether it is a folder that this user may not look into, and so may be a run or hold some."""
    return _is_unreadable(folder, os.R_OK | os.X_OK) and os.path.isdir(folder) and folder.name != "lost+found"


def _is_unreadable(path: Path, mode: int = os.R_OK) -> bool:
    return not os.access(path, mode, effective_ids=os.access in os.supports_effective_ids) and os.path.exists(path)


def _read(file: Path) -> RunRecord | str:
    """The record, or what is wrong with the file."""
    try:
        data = file.read_bytes()
        check_format(_Format.model_validate_json(data).format, file)
        record = RunRecord.model_validate_json(data)
    except OSError as error:
        return f"{file} cannot be read: {error.strerror}."
    except ValidationError as error:
        detail = error.errors()[0]
        return f"{file} is damaged: {' '.join(map(str, [*detail['loc'], detail['msg']]))}."
    lacking = [key for key in _IN_EVERY_RELEASE if key not in record.model_fields_set]
    return f"{file} is damaged: it has no {lacking[0]}." if lacking else record


@lru_cache
def _tell_once(message: str, version_of_file: int) -> None:
    """A command reads the record many times."""
    notice(message)


def checksum(data: bytes) -> str:
    return f"{zlib.crc32(data):08x}"


def check_format(number: int, file: Path) -> None:
    if number > FORMAT:
        raise ConfigError(f"{file} has format {number}, and this trainrig reads up to {FORMAT}. Upgrade it.")


def error_summary(error: BaseException) -> str:
    lines = hide_secrets(str(error)).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0]}" + (f" ... {lines[-1]}" if len(lines) > 1 else "")
