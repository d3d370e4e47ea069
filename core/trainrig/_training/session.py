"""One process's time with a run: from opening its folder to recording how it ended."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from trainrig._assembly.workshop import Workshop
from trainrig._registry.contracts import RunInfo
from trainrig._reporting.journal import Journal
from trainrig._runs.record import RunRecord
from trainrig._training.signals import StopSignals

_SECONDS_BETWEEN_RECORDS = 2


@dataclass
class Session:
    shop: Workshop
    run: RunInfo
    record: RunRecord
    journal: Journal
    signals: StopSignals
    on_first_step: Callable[[], None]
    """Called once all checks have passed, just before training."""
    is_check: bool
    profiles: bool
    has_trained: bool = False
    stopped_together: bool = False
    _recorded_at: float = field(default=float("-inf"), init=False)

    def recorder(self, *, force: bool = False) -> Callable[[], None]:
        """A function that writes run.json as it is now, or does nothing if that was done a moment ago."""
        self.record.metrics = dict(self.journal.latest)
        is_recent = time.monotonic() - self._recorded_at < _SECONDS_BETWEEN_RECORDS
        if not self.shop.hardware.world.leads or (is_recent and not force):
            return lambda: None
        self._recorded_at = time.monotonic()
        frozen = self.record.model_copy(deep=True)
        return lambda: frozen.write(self.run.folder)
