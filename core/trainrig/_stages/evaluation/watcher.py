"""What every evaluation does as its batches go by: it draws a bar, and passes images on to the loggers."""

import math
import time

from PIL import Image
from typing_extensions import override

from trainrig._build.setup import StageSetup
from trainrig._lightning.observer import Observer
from trainrig._stages.reporting.progress import Progress, is_wanted
from trainrig._trainer.reporting.loggers import Loggers
from trainrig._trainer.reporting.status_line import can_be_drawn

_SECONDS_BEFORE_BAR = 1


class Watcher(Observer):
    def __init__(self, job: str, setup: StageSetup, loggers: Loggers) -> None:
        self._job, self._setup, self._loggers = job, setup, loggers
        self._progress, self._batches = Progress(job, lambda: ""), 0
        is_shown = is_wanted(setup) and can_be_drawn()
        self._shows_at = time.monotonic() + _SECONDS_BEFORE_BAR if is_shown else math.inf

    @override
    def log_image(self, name: str, image: Image.Image) -> None:
        self._loggers.log_image(name, image)

    @override
    def batch_evaluated(self) -> None:
        self._batches += 1
        if time.monotonic() >= self._shows_at:
            self._shows_at = math.inf
            self._progress.show(self._total(), self._batches)
        self._progress.update(self._batches)

    def close(self) -> None:
        self._progress.close(self._batches)

    def _total(self) -> int | None:
        trainer = self._setup.trainer
        loop = {"validate": trainer.validate_loop, "test": trainer.test_loop, "predict": trainer.predict_loop}
        total = sum(loop[self._job].max_batches)  # type: ignore[attr-defined]
        return int(total) if math.isfinite(total) else None
