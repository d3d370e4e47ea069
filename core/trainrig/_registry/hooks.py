"""The hook specifications: one for each kind of component, for commands and for sections, and a run's events."""

from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

import pluggy

from trainrig._registry.component import Command, Component, Section, Storage
from trainrig._registry.contracts import RunInfo
from trainrig._registry.kinds import KINDS, Kind

API_VERSION = 1

hookspec = pluggy.HookspecMarker("trainrig")
hookimpl = pluggy.HookimplMarker("trainrig")
"""pluggy's marker for a function that implements a hook."""

COMMANDS, SECTIONS, STORAGES = "trainrig_commands", "trainrig_sections", "trainrig_storages"
RECORD_TYPES: dict[str, type] = {kind.hook: Component for kind in KINDS.values()}
RECORD_TYPES |= {COMMANDS: Command, SECTIONS: Section, STORAGES: Storage}

EVENTS = (
    "trainrig_run_started",
    "trainrig_stage_started",
    "trainrig_metrics_logged",
    "trainrig_checkpoint_saved",
    "trainrig_run_ended",
)
JOB_STATES = "trainrig_job_states"
CHECK_CONFIG, HOOKSPECS = "trainrig_check_config", "trainrig_hookspecs"
CALLED_ON_DEMAND = (*EVENTS, JOB_STATES, CHECK_CONFIG)


@hookspec
def trainrig_strategies() -> list[Component]:
    """Components whose targets return a Lightning `Strategy`."""
    return []


@hookspec
def trainrig_loggers() -> list[Component]:
    """Components whose targets return a Lightning `Logger`.

    One with `log_image(key, images, step)` gets PIL images. One with `follow_run_step(current)` gets a function that
    gives the run's step, for values on another axis.
    """
    return []


@hookspec
def trainrig_samplers() -> list[Component]:
    """Components whose targets return a torch sampler or batch sampler.

    `model` is the user's own, as it trains. In a script, a sampler that takes it is drawn whole as each epoch begins.
    """
    return []


@hookspec
def trainrig_schedulers() -> list[Component]:
    """Components whose targets return a torch `LRScheduler`.

    `total_steps` spans its `begin` and `end`. That and `steps_per_epoch` are None for data without a length.
    """
    return []


@hookspec
def trainrig_callbacks() -> list[Component]:
    """Components whose targets return a Lightning `Callback`."""
    return []


@hookspec
def trainrig_optimizers() -> list[Component]:
    """Components whose targets return a torch `Optimizer`."""
    return []


@hookspec
def trainrig_models() -> list[Component]:
    """Components whose targets return a `LightningModule` or a plain `nn.Module`."""
    return []


@hookspec
def trainrig_losses() -> list[Component]:
    """Components whose targets are, or return, a function of the output and the target."""
    return []


@hookspec
def trainrig_metrics() -> list[Component]:
    """Components whose targets return a torchmetrics `Metric`, or are a function of the output and the target."""
    return []


@hookspec
def trainrig_datasets() -> list[Component]:
    """Components whose targets return a `Dataset`, a `DataLoader` or a `LightningDataModule`."""
    return []


@hookspec
def trainrig_commands() -> list[Command]:
    """Subcommands of `engine`."""
    return []


@hookspec
def trainrig_sections() -> list[Section]:
    """Top-level keys of the config."""
    return []


@hookspec
def trainrig_storages() -> list[Storage]:
    """URL schemes that `work_dir`, `start_from` and the commands take."""
    return []


@hookspec
def trainrig_hookspecs() -> list[Any]:
    """The plugin's own hooks, as functions with no body. Other plugins implement them, and `call_hook` calls them.

    It may also return a module or class that holds them. Their names start with `trainrig_`.
    """
    return []


@hookspec
def trainrig_check_config(config: dict[str, Any]) -> str | None:
    """Before a run has a folder, with its resolved config. A text that is returned refuses the run.

    It runs without torch, also for `engine config` and with a script's settings, but not for evaluations. A resume is
    excused from a text that the run's recorded config gets too, so a new rule never strands a run.
    """


@hookspec
def trainrig_run_started(run: RunInfo) -> None:
    """Once in each process that starts or resumes the run, after its loggers are open."""


@hookspec
def trainrig_stage_started(run: RunInfo, stage: str) -> None:
    """Before a stage is built, also when it is resumed."""


@hookspec
def trainrig_metrics_logged(run: RunInfo, row: dict[str, Any]) -> str | None:
    """With each row of metrics.jsonl. A reason that is returned ends the whole run, saved and finished.

    The reason must be a text, and is recorded as `ended_by`. The last weights are not validated again.
    """


@hookspec
def trainrig_checkpoint_saved(run: RunInfo, path: Path, step: int) -> None:
    """Once a checkpoint is durable, and before the next one replaces it."""


@hookspec
def trainrig_run_ended(run: RunInfo, status: str, error: BaseException | None) -> None:
    """After run.json has the status: finished, interrupted or failed.

    A start or a resume that fails is `failed` too, though run.json stays as it was. It may be the only event. If the
    run has no folder yet, `run.version` and `run.id` are empty. A SIGKILL is told only by a launcher that outlives it.
    An `error` that holds a secret is a stand-in of the same kind, with that hidden and no causes. On a single rank, a
    listener may call `Run.open(run.folder).test()` here.
    """


@hookspec
def trainrig_job_states(folders: list[Path]) -> dict[Path, str]:
    """For `engine runs`: a few words on the job of each submitted run or sweep, among those that the plugin knows.

    A scheduler's plugin freezes the project into `job/frozen` in the run's `destination`. That reserves the version,
    for a later `train` with `version` and `resume`.
    """
    return {}


def flattened(results: Iterable[Any]) -> list[Any]:
    """A hook that lists things may return one, or any iterable of them."""
    return [record for result in results for record in (result if isinstance(result, Iterable) else [result])]


def checked_records(hook: str, records: list[Any]) -> list[Any]:
    wanted = RECORD_TYPES[hook]
    kind = next((kind for kind in KINDS.values() if kind.hook == hook), None)
    for record in records:
        if not isinstance(record, wanted):
            raise TypeError(f"{hook} must return {wanted.__name__}s, not {record!r}")
    if kind is not None:
        for component in records:
            _refuse_idle_fields(kind, component)
    return records


def checked_answer(hook: str, answer: Any) -> Any:
    """Convert a hook's answer inside the plugin's guard, so that a malformed one is reported as its failure."""
    if hook == JOB_STATES and answer is not None:
        return {folder: str(state) for folder, state in answer.items()}
    return answer


def _refuse_idle_fields(kind: Kind, component: Component) -> None:
    for field in fields(component):
        if field.name in kind.refused_fields and getattr(component, field.name) != field.default:
            raise ValueError(f"{component.name}: {field.name} has no meaning for a {kind.name}. Remove it")
    if component.callbacks and kind.name in ("strategy", "optimizer") and (component.default or component.device):
        raise ValueError(f"{component.name}: a {kind.name} that the engine may choose by itself cannot bring callbacks")
