"""Carries out the requests of `engine control` at a boundary, so that the fit goes on as if there had been none."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import DataLoader, IterableDataset

from trainrig._base.terminal import notice
from trainrig._checkpoints.store import LAST, CheckpointStore
from trainrig._data.held import held_by, is_live_iterator, own_generators_among
from trainrig._folder.heartbeat import stall_timer_paused
from trainrig._folder.jobs import job_of_requeues
from trainrig._folder.record import RequestedStop, RunRecord
from trainrig._folder.requests import Inbox, Request
from trainrig._lightning.extra_validation import ExtraValidation
from trainrig._lightning.patches import patched, swaps_weights
from trainrig._lightning.speed import whole_step
from trainrig._ranks.shards import local
from trainrig._ranks.world import FailedTogether
from trainrig._state.randomness import undisturbed
from trainrig._state.rollback import rolled_back
from trainrig._state.walk import FRAMEWORKS
from trainrig._trainer.fit import callbacks_of
from trainrig._trainer.parts import RunningFit
from trainrig._trainer.reporting.loggers import Loggers
from trainrig._trainer.reporting.profile import StepProfiler

_VALIDATION_HOOKS = [f"on_validation_{x}{y}" for x in ("", "epoch_", "batch_") for y in ("start", "end")]


class Refused(Exception):
    """Why a request cannot be carried out. All ranks raise it, and training goes on."""


class ValidationData:
    """How an extra validation gets at the fit's loaders. This is the way for a loop that reads them itself."""

    def users_loaders(self, of_loop: list[Any]) -> list[Any]:
        return of_loop

    def for_loop(self, loaders: list[Any]) -> list[Any]:
        return loaders


@dataclass(frozen=True, kw_only=True)
class Controlled:
    """What the fit's client gives. All ranks call its functions."""

    inbox: Inbox
    record: RunRecord
    store: CheckpointStore
    checkpoints: Path
    loggers: Loggers
    step: Callable[[], int]
    save: Callable[[bool], None]
    """Brings last.ckpt up to date if it can, and ranks nothing. It is told whether training goes on afterwards."""
    validating: Callable[[], AbstractContextManager[ValidationData]] = lambda: nullcontext(ValidationData())


class Control:
    def __init__(self, fit: RunningFit, run: Controlled) -> None:
        self._fit, self._run, self._trainer, self._world = fit, run, fit.objects.trainer, fit.objects.world
        self._profiling = ExitStack()
        self._profiled: list[Request] = []
        self._profile_until = 0

    def attend(self, *, is_asked: bool, is_leaving: bool) -> bool:
        """At each boundary. `is_asked` is the same on all ranks. Returns whether the run must now stop."""
        if self._profiled and self._run.step() >= self._profile_until:
            self.close()
        if not is_asked or self._fit.loops.is_over:
            return False
        run, requests = self._run, self._world.broadcast(self._run.inbox.take())
        stops = [each for each in requests if each.action == "stop"]
        for request in requests:
            if request.action == "profile":
                self._profile(request)
            elif request.action == "save" or (request.action == "validate" and not is_leaving):
                run.inbox.answer(request, self._answer(self._save if request.action == "save" else self._validate))
        if stops:
            run.record.requested_stop = RequestedStop(job=job_of_requeues())
            run.save(False)
            file = f"{run.checkpoints.name}/{LAST}" if run.record.saved_step else None
            for request in stops:
                run.inbox.answer(request, {"step": run.step(), "saved_step": run.record.saved_step, "file": file})
        return bool(stops)

    def close(self) -> None:
        """However the fit ends, a profile tells of the steps that it has seen."""
        self._profiling.close()

    def _answer(self, act: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        try:
            with undisturbed(self._fit.objects.device, self._fit.objects.device_index):
                return {"step": self._run.step(), **act()}
        except Refused as reason:
            return {"error": str(reason)}

    def _save(self) -> dict[str, Any]:
        run, step = self._run, self._run.step()
        run.save(True)
        if self._world.broadcast(run.record.saved_step) != step:
            raise Refused(f"step {step} cannot be resumed from, as with NaN weights or in the last epoch of SWA.")
        file = run.checkpoints / f"requested-{step}.ckpt"  # The next save replaces last.ckpt.
        if self._world.is_rank_zero:
            file.unlink(missing_ok=True)
            getattr(run.store, "link", run.store.copy)(run.checkpoints / LAST, file)
        return {"file": f"{run.checkpoints.name}/{file.name}"}

    def _validate(self) -> dict[str, Any]:
        is_sharded = any(local(each) is not each for each in self._trainer.lightning_module.parameters())
        try:  # A sharded model that has failed may be half gathered, so the run fails with it.
            with stall_timer_paused(), nullcontext() if is_sharded else self._world.failing_together():
                metrics = self._metrics_or_refusal()
        except FailedTogether as error:
            notice(f"A requested validation has failed, and training goes on: {error}")
            raise Refused(f"{error}. Training goes on.") from error
        if isinstance(metrics, str):
            raise Refused(metrics)
        users = [x for x in callbacks_of(self._trainer) if not type(x).__module__.startswith(FRAMEWORKS)]
        left_out = [x for x in users if not swaps_weights(x) and any(is_overridden(h, x) for h in _VALIDATION_HOOKS)]
        return {"metrics": metrics, "callbacks_left_out": [type(each).__name__ for each in left_out]}

    def _metrics_or_refusal(self) -> dict[str, float] | str:
        validation, moments = ExtraValidation(self._trainer), [each.state for each in self._trainer.optimizers]
        with (
            rolled_back(validation.holders(), apart=moments),
            self._fit.loops.nested(),
            self._run.validating() as data,
            validation.unheard(),
        ):
            if not (loaders := data.users_loaders(validation.loaders())):
                return "it has no validation data."
            if self._world.all_reduce_max(any(map(_is_used_up_by_reading, loaders)))[0]:
                return "its validation stream holds an open file or iterator, which cannot be put back."
            out_of_sight = own_generators_among(held_by(type(self._trainer.lightning_module), *loaders))
            with rolled_back([*loaders, *out_of_sight]):
                copies = [copy.copy(each) if isinstance(each, DataLoader) else each for each in loaders]
                return validation.run(data.for_loop(copies))

    def _profile(self, request: Request) -> None:
        """One that comes during another shares it, and both last until the later one's end."""
        run, trainer, first = self._run, self._trainer, self._run.step()
        self._profile_until = max(self._profile_until, first + request.steps)
        self._profiled.append(request)
        if len(self._profiled) > 1:
            return
        profiler = StepProfiler(self._fit.objects.device.name != "cpu", run.loggers, vars(trainer)["profiler"])

        def answer() -> None:
            steps, requests, self._profiled = run.step() - first, self._profiled, []
            found = {"step": run.step(), "steps": steps, "seconds": profiler.seconds()}
            for each in requests:
                run.inbox.answer(each, found if steps else {"error": "it ended before another step."})

        self._profiling.callback(answer)
        self._profiling.enter_context(patched(trainer, "profiler", profiler))
        self._profiling.enter_context(whole_step(trainer))
        profiler.begin()


def _is_used_up_by_reading(loader: Any) -> bool:
    if not isinstance(loader, DataLoader):
        return any(map(is_live_iterator, held_by(loader)))
    return isinstance(loader.dataset, IterableDataset) and any(map(is_live_iterator, held_by(loader.dataset)))
