"""The light records that hooks return."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator

from trainrig._base.secrets import with_variables

KEEP_VARIABLES = "keep variables"
"""The context in which `Options` take a recorded `${env:NAME}` as it is."""

_NAME = r"\w[\w-]*"
PATH_FIELDS = ("target", "prepare", "device", "launcher", "store", "construct")


class Options(BaseModel):
    """A component's typed arguments. Unknown keys are errors; descriptions feed `engine describe`."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _flags_are_not_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        field = cls.model_fields.get(info.field_name or "")
        if isinstance(value, bool) and field and not _takes_flag(field.annotation):
            raise ValueError("should not be true or false")
        return value

    @field_validator("*", mode="before")
    @classmethod
    def _fill_variables(cls, value: Any, info: ValidationInfo) -> Any:
        """A plugin reads its section from `run.config`, which has `${env:NAME}` for a text from the environment.

        Lists stay as they are. They hold lines of a script or values to sweep, which a plugin writes into files.
        """
        field = cls.model_fields.get(info.field_name or "")
        if field is None or info.context == KEEP_VARIABLES or get_origin(field.annotation) is list:
            return value
        if isinstance(value, dict):
            return {key: with_variables(key, item) if isinstance(item, str) else item for key, item in value.items()}
        return with_variables(info.field_name, value) if isinstance(value, str) else value


def _takes_flag(annotation: Any) -> bool:
    if annotation in (bool, Any, object) or isinstance(annotation, bool):
        return True
    return any(map(_takes_flag, get_args(annotation)))


@dataclass(frozen=True)
class Component:
    """Names an implementation by import path, so that listing it imports nothing heavy.

    A model, loss, metric or data set takes only `aliases`, `callbacks`, `requires` and `prepare` of the keyword fields.
    """

    name: str
    target: str
    """`package.module:Thing`: a class or factory that returns the torch or Lightning type of its kind."""
    options: type[Options] | None = None
    """Without it, arguments are checked against the target's signature."""
    summary: str = ""
    _: KW_ONLY
    aliases: Sequence[str] = ()
    """Its earlier names. Configs and runs that use one keep working, unless another component has that name."""
    callbacks: Sequence[str] = ()
    """Callbacks that it cannot work without, by name or import path. Each is added unless the config has it.

    Not for a strategy or optimizer that the engine may choose by itself.
    """
    requires: Sequence[str] = ()
    """Modules without which the component is unavailable."""
    default: bool = False
    """Used when the config names none of its kind, or for a strategy with a launcher, on several processes.

    A plugin's goes before the core's. Two default strategies, optimizers or samplers are an error.
    """
    order: int = 0
    """Callbacks run from low to high, and in the config's order where equal."""
    interval: Literal["step", "epoch"] = "epoch"
    """A scheduler's default interval."""
    prepare: str | None = None
    """`function(stage, options) -> StageChanges | None`, called before a stage that uses the component is built.

    It is called on every rank, once for each slot that names the component.
    """
    device: str | None = None
    """A strategy's `Device` subclass. Without it, the strategy runs on cpu, cuda and mps."""
    launcher: str | None = None
    """A strategy's `function(job)`, which starts or joins its processes.

    If `job.rank` is None, it starts `job.processes` of them, with RANK, LOCAL_RANK and WORLD_SIZE set. Each rank brings
    up torch's default group and calls `job.run()`.
    """
    store: str | None = None
    """For a strategy that shards the model: `function(files) -> CheckpointStore`, given the store of whole files.

    A file with the strategy's name under `trainrig_store` is read through it, whatever the reader's strategy. Each
    stage then gets a new model. The LightningModule around a plain module has that as `plain_model`.
    """
    construct: str | None = None
    """A strategy's `function(build, options) -> model`, which calls `build()` to construct the model on each rank."""
    every_rank: bool = False
    """A logger that keeps to rank 0 by itself, as Lightning's do. Any other is built on rank 0 alone."""

    def __post_init__(self) -> None:
        _check_labels("component", self)
        for field in ("aliases", "callbacks"):
            names = getattr(self, field)
            if isinstance(names, str) or not all(isinstance(each, str) for each in names):
                raise TypeError(f"{self.name}: {field} must be a list of names")
        if odd := [name for name in self.aliases if not re.fullmatch(_NAME, name)]:
            raise ValueError(f"{self.name}: an alias has only letters, digits, _ and -, unlike {odd[0]!r}")
        for field in PATH_FIELDS:
            if field == "target" or getattr(self, field) is not None:
                _check_path(self, field)
        if self.options is not None:
            _check_options(self)
        if isinstance(self.requires, str) or not all(
            isinstance(x, str) and x[:1].isidentifier() for x in self.requires
        ):
            raise TypeError(f"{self.name}: requires must be a list of module names")
        if self.interval not in ("step", "epoch"):
            raise ValueError(f"{self.name}: interval must be 'step' or 'epoch'")

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.aliases)


@dataclass(frozen=True)
class Command:
    """A subcommand of `engine`."""

    name: str
    target: str
    """`package.module:function`: typer reads its parameters. It is imported only when the command is used."""
    summary: str = ""
    takes_script: bool = False
    """From a Python file or `-m` on, no word is taken for an option of the command, as if `--` stood before it."""

    def __post_init__(self) -> None:
        _check_labels("command", self)
        _check_path(self, "target")


@dataclass(frozen=True)
class Section:
    """A top-level key of the config. It is checked and recorded with the rest, and is free to change on resume.

    It cannot stand in a stage, and a run can be evaluated without the plugin. A `Path` in it starts from the config's
    folder.
    """

    name: str
    options: type[Options]
    summary: str = ""

    def __post_init__(self) -> None:
        _check_labels("section", self)
        _check_options(self)


@dataclass(frozen=True)
class Storage:
    """A URL scheme, such as `s3`, at which runs can be kept."""

    name: str
    target: str
    """`function(url, config, folder) -> Mirror`, for `scheme://bucket`. `config` has the plugins' sections.

    `folder` is None, or the mirror's folder where that is known already.
    """
    summary: str = ""

    def __post_init__(self) -> None:
        _check_labels("storage", self)
        _check_path(self, "target")


def _check_labels(what: str, record: Component | Command | Section | Storage) -> None:
    if not re.fullmatch(_NAME, record.name):
        raise ValueError(f"A {what}'s name has only letters, digits, _ and -, unlike {record.name!r}")
    if not isinstance(record.summary, str):
        raise TypeError(f"{record.name}: summary must be text, not {record.summary!r}")


def _check_path(record: Component | Command | Storage, field: str) -> None:
    path = getattr(record, field)
    if not (isinstance(path, str) and ":" in path):
        raise TypeError(f"{record.name}: {field} must be a string like 'package.module:Thing'")


def _check_options(record: Component | Section) -> None:
    if not (isinstance(record.options, type) and issubclass(record.options, Options)):
        raise TypeError(f"{record.name}: options must be a subclass of trainrig.Options")
