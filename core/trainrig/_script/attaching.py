"""`attach`: checks its settings, and decides which fits can be made resumable."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy
from pydantic import ValidationError

from trainrig._base.errors import ConfigError, suggest
from trainrig._config.schema import CheckpointKeys, FolderName
from trainrig._lightning.attached import is_wrapped, why_not_followable, wrap_fits
from trainrig._registry.component import Options
from trainrig._registry.old_package import IMPORTED_FIRST, is_from_old_package
from trainrig._script.fit import DEVICES, ScriptFit, cannot_resume
from trainrig._script.folder import RunFolder

T = TypeVar("T", bound=Trainer)

_CHECKPOINT_KEYS = ("every_steps", "every_epochs", "every_seconds", "background", "attributes", "unsafe")

_taken: set[tuple[Path, str | None]] = set()
"""The names and versions under which this process is fitting, or has finished a fit."""


class Settings(Options):
    resume: bool = False
    name: FolderName
    work_dir: Path = Path("runs")
    version: FolderName | None = None
    checkpoint: CheckpointKeys = CheckpointKeys()


def attach(trainer: T, **settings: Any) -> T:
    """Make a Trainer's fit resumable, and return that same Trainer. It trains as it would otherwise, bit for bit.

    The settings are `resume`, `name`, `work_dir`, `version` and `checkpoint`. See docs/reference/scripts.md.
    """
    if not isinstance(trainer, Trainer):
        problem = f"attach takes a Lightning Trainer, and was given a {type(trainer).__name__}."
        raise ConfigError(f"{problem} {IMPORTED_FIRST}" if is_from_old_package(type(trainer)) else problem)
    checked = _checked(settings)
    if is_wrapped(trainer):
        raise ConfigError("this Trainer is attached already. Call attach once, with all its settings.")
    if vars(trainer)["fast_dev_run"] or trainer.barebones:
        return trainer
    if not isinstance(strategy := trainer.strategy, SingleDeviceStrategy):
        cannot_resume(f"its {type(strategy).__name__} is for several processes", is_asked_to=checked.resume)
    elif strategy.root_device.type not in DEVICES:
        cannot_resume(f"it runs on {strategy.root_device.type}", is_asked_to=checked.resume)
    else:
        wrap_fits(trainer, partial(_fitting, checked, Path(checked.work_dir, checked.name).absolute()))
    return trainer


def _checked(settings: Mapping[str, Any]) -> Settings:
    problems = [_unknown("", key, list(Settings.model_fields)) for key in settings if key not in Settings.model_fields]
    if isinstance(checkpoint := settings.get("checkpoint"), Mapping):
        problems += [
            _unknown("checkpoint.", x, list(_CHECKPOINT_KEYS)) for x in checkpoint if x not in _CHECKPOINT_KEYS
        ]
    if problems:
        raise ConfigError(*problems)
    script = getattr(sys.modules["__main__"], "__file__", None)
    try:
        return Settings.model_validate({"name": Path(script).stem if script else "run", **settings})
    except ValidationError as error:
        places = [(".".join(map(str, each["loc"])), each) for each in error.errors()]
        raise ConfigError(*(f"attach: {key} is {x['input']!r}. {x['msg'].rstrip('.')}." for key, x in places)) from None


def _unknown(prefix: str, key: object, choices: list[str]) -> str:
    return f"attach has no setting {prefix}{key}. {suggest(key, choices)}"


@contextmanager
def _fitting(settings: Settings, parent: Path, trainer: Trainer, module: LightningModule) -> Iterator[None]:
    place, obstacle = (parent, settings.version), why_not_followable(trainer, module)
    if obstacle is None and place in _taken:  # A resume could not tell the two apart.
        obstacle = f"it is this process's second fit called {settings.name!r} (give each its own name or version)"
    if obstacle:
        cannot_resume(obstacle, is_asked_to=settings.resume)
        yield
        return
    _taken.add(place)
    try:
        folder = RunFolder(parent, settings.version, resume=settings.resume, unsafe=settings.checkpoint.unsafe)
        with folder.held(), ScriptFit(trainer, module, folder, settings.checkpoint).running():
            yield
    except BaseException:
        _taken.remove(place)
        raise
