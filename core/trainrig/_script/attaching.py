"""`attach` and `enable`: which run each Trainer belongs to."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

from trainrig._base.errors import ConfigError, Interrupted
from trainrig._base.import_hooks import when_imported
from trainrig._base.terminal import notice
from trainrig._config.runs.as_trained import as_trained
from trainrig._folder.jobs import job_requeues_itself, stays_stopped
from trainrig._folder.record import read_record
from trainrig._registry.old_package import IMPORTED_FIRST, is_from_old_package
from trainrig._script import ranks
from trainrig._script.rehearsal import Rehearsal
from trainrig._script.run import ScriptRun, is_stop
from trainrig._script.settings import Settings, name_of_main

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

    from trainrig._lightning.slots import Choice

T = TypeVar("T", bound="Trainer")

_attached: dict[int, ScriptRun] = {}
"""By the id of a Trainer or of its logger, since a subclass may define equality."""
_runs: dict[tuple[Path, str | None], ScriptRun] = {}
"""By their place. A Trainer that is attached to the same place joins the run, and its fit is the next stage."""
_enabled: list[Enabled] = []
_in_fit = threading.Lock()
"""A fit that begins within another, such as a callback's probe, is part of that one and no stage."""


def attach(trainer: T, **settings: Any) -> T:
    """Make a Trainer's fits resumable, and return that same Trainer. It trains as it would otherwise, bit for bit.

    The settings are `resume`, and a config's `name`, `work_dir`, `version`, `checkpoint`, `stall_seconds`, `callbacks`,
    `loggers`, `strategy`, `sampler`, `schedulers`, `plugins` and plugins' sections. See docs/reference/scripts.md.
    """
    from lightning.pytorch import Trainer

    from trainrig._lightning.entry import settle_versions
    from trainrig._lightning.slots import replace_strategy

    if not isinstance(trainer, Trainer):
        problem = f"attach takes a Lightning Trainer, and was given a {type(trainer).__name__}."
        raise ConfigError(f"{problem} {IMPORTED_FIRST}" if is_from_old_package(type(trainer)) else problem)
    if id(trainer) in _attached:
        raise ConfigError("this Trainer is attached already. Call attach once, with all its settings.")
    _patch_lightning()
    run = _run_for(Settings.of_keywords(settings), joins=True)
    if choice := _choice_of_strategy(run):
        replace_strategy(trainer, choice)
    _attach(trainer, run)
    settle_versions(trainer, run)
    return trainer


def enable(**settings: Any) -> Enabled:
    """Attach every Trainer from now on, with the settings of `attach`. As a context manager, until the block ends."""
    if (old := sys.modules.get("pytorch_lightning")) and is_from_old_package(old.Trainer):
        raise ConfigError(f"enable cannot reach {old.Trainer}. {IMPORTED_FIRST}")
    own = Settings.of_keywords(settings)
    return Enabled(_run_for(own, joins=False), own)


class Enabled:
    """One call of `enable`. While it is in `_enabled`, every Trainer that is not attached belongs to its run."""

    def __init__(
        self, run: ScriptRun, settings: Settings, *, command_line_name: str | None = None, words: Sequence[str] = ()
    ) -> None:
        """With `command_line_name`, these are the settings of `engine run`, which win over those in the script.

        `words` start another rank of the script in the same way, if they are put after `python`.
        """
        self.run, self.settings, self.command_line_name, self.words = run, settings, command_line_name, words
        self._is_outermost = not run.is_scoped
        run.made_from = run.made_from or (settings, command_line_name or name_of_main())
        _runs[run.place] = run
        _enabled.append(self)
        for name in ("pytorch_lightning",) if "pytorch_lightning" in sys.modules else ("lightning",):
            when_imported(name, _patch_lightning)

    def __enter__(self) -> None:
        self.run.is_scoped = True

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        _enabled.remove(self)
        if self._is_outermost:
            self.run.is_scoped = False
            if _runs.get(self.run.place) is self.run:
                del _runs[self.run.place]
            self.run.close(error)


def _run_for(settings: Settings, *, joins: bool) -> ScriptRun:
    """The run that is under way at the settings' place, or a new one. `joins` is for `attach`."""
    name = name_of_main()
    if command_line := next((each for each in _enabled if each.command_line_name), None):
        name, settings = command_line.command_line_name or name, settings.under(command_line.settings)
    elif _enabled and joins:
        settings = _enabled[-1].settings.under(settings)
    plan, resume = settings.plan(name), bool(settings.resume)
    run = _runs.get((plan.work_dir / plan.keys.name, plan.keys.version))
    is_settled = run and (run.fits or not resume or run.is_asked_to_resume)  # Else it must look for one to resume.
    if run and is_settled and (run.is_scoped or (joins and run.takes_more_fits)):
        run.plan, run.made_from = as_trained(plan, run.resumed), (settings, name)
        return run
    run = ScriptRun(plan, resume=resume)
    run.made_from = settings, name
    if command_line:
        run.seeds = command_line.run.seeds
        if command_line.run.arguments:
            run.note_arguments(command_line.run.arguments)
    _runs[run.place] = run
    return run


@contextmanager
def _fitting(trainer: Trainer, module: LightningModule) -> Iterator[None]:
    """Around each fit of a Trainer that has a run."""
    run = _run_of(trainer)
    assert run is not None
    if run.end_reason and not _in_fit.locked():
        notice(f"The script ends before its next fit, since a listener has ended the run: {run.end_reason}")
        sys.exit(0)
    if os.getpid() != run.pid or not _in_fit.acquire(blocking=False):
        if os.getpid() != run.pid or threading.current_thread() is not threading.main_thread():
            notice("A fit in another thread or process of the script is no part of the run, and is not saved.")
        yield
        return
    try:
        from trainrig._script.fit import as_next_stage
        from trainrig._script.stopping import Stopped

        if run.requested_stop:
            notice("The run was asked to stop, so no further fit begins.")
            raise run.requested_stop
        if run.resumed and stays_stopped(run.resumed):
            notice(f"{run.resumed} was asked to stop in this job, so it stays stopped.")
            raise Stopped(0, str(run.resumed), read_record(run.resumed).saved_step)
        cell = run.running_cell()
        if run.failure == "interrupted" and run.stopped_cell not in (None, cell) and run.is_asked_to_resume:
            notice("This is a new fit, since it is not the stopped one's cell. Only that cell, unedited, resumes it.")
        run.stopped_cell = cell
        if run.refusal:  # The script has caught it, and would train on beside a run that was not resumed.
            raise run.refusal
        run.failure, run.fits, run.has_told_failure = None, run.fits + 1, False
        with ExitStack() as ending:
            if rehearsal := Rehearsal.of_this_process():
                from trainrig._script.tracing import rehearsing

                ending.enter_context(rehearsing(trainer, rehearsal))
            if not run.is_scoped:
                ending.push(lambda kind, error, trace: run.close(error))
            with as_next_stage(run, trainer, module):
                yield
        run.stopped_cell = None
    except BaseException as error:
        run.failure = "interrupted" if is_stop(error) else "failed"
        if run.stopped_cell:
            run.stopped_cell.error_id = id(error)
        if isinstance(error, Interrupted) and not error.signum:
            run.requested_stop = type(error)(0, error.folder, error.step)  # Without the frames, which hold the model.
        raise
    finally:
        _in_fit.release()


def _attach(trainer: Trainer, run: ScriptRun) -> None:
    for each in (trainer, *trainer.loggers):
        _attached[id(each)] = run
        weakref.finalize(each, _attached.pop, id(each), None)


def _run_of(thing: object) -> ScriptRun | None:
    return _attached.get(id(thing)) or (_enabled[-1].run if _enabled else None)


def _attach_copy(original: Trainer, copy: Trainer) -> None:
    if run := _attached.get(id(original)):
        _attach(copy, run)


def _choice_of_strategy(run: ScriptRun | None) -> Choice | None:
    if run is None or run.plan.strategy is None:
        return None
    from trainrig._script.strategy import strategy_for

    return partial(strategy_for, run.plan)


def _keeps_rows(file: str) -> bool:
    return any(run.keeps_rows(file) for run in {*_attached.values(), *(each.run for each in _enabled)})


def _will_resume(trainer: Trainer) -> bool:
    return (run := _run_of(trainer)) is not None and run.is_asked_to_resume


def fits_so_far() -> int:
    return sum(run.fits for run in _runs.values())


def _starting_children() -> AbstractContextManager[None]:
    resumed = {run.key: str(run.resumed.absolute()) if run.resumed else None for run in _runs.values()}
    return ranks.telling_children(resumed)


@contextmanager
def _lending(trainer: Trainer, function: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    run = _run_of(trainer)
    if run is None or os.getpid() != run.pid or _in_fit.locked():
        yield function
        return
    from trainrig._script.spawned import lending

    with _starting_children(), lending(run, trainer, function, _attach_in_rank) as lent:
        yield lent


def _attach_in_rank(trainer: Trainer, run: ScriptRun) -> None:
    _patch_lightning()
    _attach(trainer, run)


@cache
def _patch_lightning() -> None:
    from trainrig._lightning.entry import patch
    from trainrig._lightning.launchers import patch_multiprocessing, patch_requeueing, patch_subprocesses
    from trainrig._lightning.slots import patch_strategies

    patch(_run_of, _fitting, _attach_copy, _keeps_rows)
    patch_strategies(lambda: _choice_of_strategy(_enabled[-1].run if _enabled else None))
    patch_multiprocessing(_lending)
    patch_requeueing(_will_resume, job_requeues_itself)
    patch_subprocesses(_starting_children, lambda: [word for each in _enabled for word in each.words])
