"""Tells the plugins what happens in a run. Only rank 0 of a real run does."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainrig._hardware.world import is_in_event
from trainrig._registry.contracts import RunInfo
from trainrig._registry.manager import Manager
from trainrig._runs.record import Status
from trainrig._terminal import notice


class Events:
    def __init__(self, manager: Manager, run: RunInfo, *, is_check: bool, is_rank_zero: bool) -> None:
        self._manager, self._run, self._fires = manager, run, is_rank_zero and not is_check
        self._has_started = self._has_had_odd_answer = False
        self.may_end_run = not is_check and manager.has_listeners("trainrig_metrics_logged")
        """The same on every rank."""

    def run_started(self) -> None:
        self._has_started = True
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
        if self._has_started:
            self._has_started = False
            self._fire("trainrig_run_ended", status=status, error=error)

    def _fire(self, event: str, **arguments: Any) -> list[Any]:
        if not self._fires:
            return []
        before = is_in_event.set(True)
        try:
            return self._manager.fire(event, run=self._run, **arguments)
        finally:
            is_in_event.reset(before)
