"""A sweep's own files, which any number of processes share. Its runs lie beside them."""

import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from trainrig import ConfigError, Lock, RunFailed, replacing, scratch_folder

FORMAT = 1
_HEADER, _FIRST_CONFIG = "sweep.json", "trials/first.yaml"

Model = TypeVar("Model", bound=BaseModel)


class Objective(BaseModel):
    metric: str | None
    """None if the runs log nothing to rank them by."""
    mode: Literal["min", "max"]
    counts_own_best: bool = False
    """Whether a ModelCheckpoint's metric counts at its best. Scores that were recorded without that do not compare."""


class Start(BaseModel):
    """What a `start_from` stood for when the first trial used it."""

    path: str
    path_from_sweep: str
    version: str
    """Empty unless the path is that of a name."""
    fingerprint: str | None


class Winner(BaseModel):
    version: str
    id: str | None


class Header(BaseModel):
    format: int = FORMAT
    id: str | None = None
    seed: int
    """For a config that has none."""
    first_settings: dict[str, Any]
    first_repeat: dict[str, Any]
    """first.yaml is the config of these two, which a resume compares its own with."""
    objective: Objective | None = None
    """The first run that finishes settles it."""
    starts: list[Start] = []
    best: Winner | None = None
    """Once every trial has ended. The engine takes the sweep's folder for this run."""


class Outcome(BaseModel):
    status: Literal["finished", "pruned", "failed"]
    score: float | None = None
    error: str | None = None
    run_id: str | None = None


class Trial(BaseModel):
    number: int
    settings: dict[str, Any]
    outcomes: dict[str, Outcome] = {}
    """By the label of the repeat. A run that has not ended has none."""
    curve: dict[int, float] = {}
    """The first repeat's metric, by the number of the validation. It is there once that run has ended."""
    rungs: dict[str, float] = {}
    """What Hyperband has noted."""
    pruned_at: int | None = None

    def version(self, label: str) -> str:
        return f"trial{self.number}-{label}" if label else f"trial{self.number}"

    def has(self, status: str) -> bool:
        return any(outcome.status == status for outcome in self.outcomes.values())


class SweepFolder:
    """Stay within `locked` from reading a file to writing it."""

    def __init__(self, path: Path, sweep_id: str | None = None) -> None:
        """It is the sweep of that id, or else the one whose header is read first."""
        self.path, self._id = path, sweep_id

    @property
    def id(self) -> str:
        self._id = self._id or _id_in(self.header())
        return self._id

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.check_is_own()
        with Lock(self.path / "locks" / "sweep.lock"):
            self.check_is_own()
            yield

    def check_is_own(self) -> None:
        if not (self.path / "trials").is_dir():
            raise RunFailed(f"{self.path} was deleted or moved. If it was moved, resume the sweep where it is now.")
        if self.id != _id_in(self.header()):
            raise RunFailed(
                f"{self.path} now holds another sweep, which is left alone. This one's was deleted or moved."
            )
        (self.path / "locks").mkdir(exist_ok=True)

    @classmethod
    def existing(cls, config: dict[str, Any]) -> "SweepFolder | None":
        """That of the config's version, or else the newest of its name."""
        path = _path(config, max(_numbers(config), default=0))
        return cls(path) if (path / "trials").is_dir() else None

    @staticmethod
    def next_path(config: dict[str, Any]) -> Path:
        return _path(config, max(_numbers(config), default=-1) + 1)

    @classmethod
    def create(cls, config: dict[str, Any], header: Header, first_config: dict[str, Any], join: bool) -> "SweepFolder":
        """A folder is whole or absent. With `join`, one that another process has just made will do."""
        work_dir = Path(config["work_dir"])
        try:
            work_dir.mkdir(parents=True, exist_ok=True)
            with scratch_folder(work_dir) as scratch:
                draft = cls(scratch, header.id)
                for name in ("trials", "locks", "logs"):
                    (draft.path / name).mkdir()
                draft.write_header(header)
                draft.write(_FIRST_CONFIG, as_yaml(first_config, YAML(typ="safe", pure=True)))
                return draft._renamed(config, join)
        except OSError as error:
            raise ConfigError(f"cannot write to {work_dir}: {error.strerror}. Choose another work_dir.") from error

    def header(self) -> Header:
        header = self._read(_HEADER, Header)
        if header.format > FORMAT:
            raise ConfigError(f"{self.path / _HEADER} has format {header.format}. Upgrade trainrig-sweep to read it.")
        return header

    def write_header(self, header: Header) -> None:
        self.write(_HEADER, json.dumps(header.model_dump(), indent=2))

    def first_config(self) -> dict[str, Any]:
        try:
            return dict(YAML(typ="safe", pure=True).load(self.path / _FIRST_CONFIG))
        except (OSError, YAMLError, TypeError, ValueError) as error:
            raise self._damaged(_FIRST_CONFIG, error) from None

    def count_trials(self) -> int:
        names = (re.fullmatch(r"(\d+)\.json", name) for name in os.listdir(self.path / "trials"))
        return max((int(name[1]) + 1 for name in names if name), default=0)

    def trial(self, number: int) -> Trial:
        return self._read(f"trials/{number}.json", Trial)

    def trials(self) -> list[Trial]:
        return [self.trial(number) for number in range(self.count_trials())]

    def write_trial(self, trial: Trial) -> None:
        self.write(f"trials/{trial.number}.json", json.dumps(trial.model_dump(), indent=2))

    def claim_on(self, version: str) -> Lock:
        return Lock(self.path / "locks" / f"{version}.lock")

    def has_unsent(self, version: str) -> bool:
        """Whether an outage has kept rows from a logger's service."""
        return os.path.exists(self.path / version / ".unsent")

    def log_of(self, version: str) -> Path:
        return self.path / "logs" / f"{version}.log"

    def write(self, name: str, text: str) -> None:
        with replacing(self.path / name) as file:
            file.write(text.encode())

    def _renamed(self, config: dict[str, Any], join: bool) -> "SweepFolder":
        while True:
            path = self.next_path(config)
            if join and (found := self.existing(config)):
                return found
            try:
                return SweepFolder(self.path.rename(path), self._id)
            except OSError:
                if not path.exists():
                    raise
                if config["version"] and not (join and self.existing(config)):
                    raise taken(path) from None

    def _read(self, name: str, model: type[Model]) -> Model:
        try:
            return model.model_validate(json.loads((self.path / name).read_bytes()))
        except (OSError, ValueError) as error:
            raise self._damaged(name, error) from None

    def _damaged(self, name: str, error: Exception) -> ConfigError:
        cause = error.strerror if isinstance(error, OSError) else str(error).partition("\n")[0]
        return ConfigError(
            f"{self.path / name} is damaged or missing ({cause}). Restore it, or start a new sweep. "
            "The runs do not need it, and engine runs still compares them."
        )


def _id_in(header: Header) -> str:
    """The sweeps of trainrig-sweep 0.2 have only their seed, which was drawn."""
    return header.id or str(header.seed)


def taken(path: Path) -> ConfigError:
    return ConfigError(f"{path} exists, and a sweep is never overwritten. Add --resume, or choose another version.")


def as_yaml(data: Any, yaml: YAML) -> str:
    text = io.StringIO()
    yaml.dump(data, text)
    return text.getvalue()


def _path(config: dict[str, Any], number: int) -> Path:
    return Path(config["work_dir"]) / f"{config['name']}-{config['version'] or f'sweep{number}'}"


def _numbers(config: dict[str, Any]) -> list[int]:
    pattern = re.compile(re.escape(config["name"]) + r"-sweep([0-9]+)")
    return [int(match[1]) for path in Path(config["work_dir"]).glob("*") if (match := pattern.fullmatch(path.name))]
