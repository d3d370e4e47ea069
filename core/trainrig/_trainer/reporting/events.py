"""Tells the plugins what happens in a run. Only rank 0 does, and not in a check."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from trainrig._base.errors import without_secrets
from trainrig._base.terminal import notice
from trainrig._folder.record import Status
from trainrig._ranks.world import is_in_event
from trainrig._registry.contracts import RunInfo
from trainrig._registry.isolation import training_on
from trainrig._registry.manager import Manager
from trainrig._trainer.reporting.services import Services


class Events:
    def __init__(self, manager: Manager, run: RunInfo, *, device_index: int, is_rank_zero: bool) -> None:
        self._manager, self._run, self._device_index = manager, run, device_index
        is_heard = run.purpose in ("train", "verify")
        self._is_rank_zero, self._fires = is_rank_zero, is_rank_zero and is_heard
        self._has_started = self._has_had_odd_answer = False
        self._training = ExitStack()
        self.has_told_end = False
        self.may_end_run = is_heard and manager.has_listeners("trainrig_metrics_logged")
        """The same on every rank."""

    def run_started(self) -> None:
        self._has_started = True
        self._training.enter_context(training_on(self._run.device, self._device_index))
        for plugin in self._manager.plugins if self._is_rank_zero else ():
            if plugin.status in ("broken", "incompatible"):
                notice(f"The plugin {plugin.name} hears nothing of this run, as it is {plugin.status}: {plugin.detail}")
        self._fire("trainrig_run_started")

    def stage_started(self, stage: str) -> None:
        self._fire("trainrig_stage_started", stage=stage)

    def metrics_logged(self, row: Mapping[str, Any]) -> str | None:
        """A listener's reason to end the run."""
        answers = self._fire("trainrig_metrics_logged", row=dict(row))
        odd = [each for each in answers if not isinstance(each, str) and each is not False]
        if odd and not self._has_had_odd_answer:
            self._has_had_odd_answer = True
            notice(
                f"A plugin's trainrig_metrics_logged returned a {type(odd[0]).__name__}, which has no effect. To end "
                "the run, return the reason as text. Otherwise return None."
            )
        return next((each for each in answers if isinstance(each, str) and each), None)

    def checkpoint_saved(self, path: Path, step: int) -> None:
        self._fire("trainrig_checkpoint_saved", path=path, step=step)

    def run_ended(self, status: Status, error: BaseException | None) -> None:
        """`status` is that of run.json, which a resume that fails before it trains leaves as it was."""
        error = error if error is None else without_secrets(error)
        try:
            if self._has_started:
                self._has_started, self.has_told_end = False, True
                if self._run.purpose == "train":  # It can change no result, and verify's many ends are no news.
                    self._fire("trainrig_run_ended", status="failed" if error else status, error=error)
        finally:
            self._training.close()
            if self._fires:
                Services.end(self._run, status, error)

    def _fire(self, event: str, **arguments: Any) -> list[Any]:
        if not self._fires:
            return []
        before = is_in_event.set(True)
        try:
            return self._manager.fire(event, run=self._run, **arguments)
        finally:
            is_in_event.reset(before)
