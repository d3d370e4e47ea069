"""Gathers what is logged during a step into one row, for metrics.jsonl and for every logger."""

import numbers
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch.loggers import Logger

from trainrig._config.record import flattened
from trainrig._errors import RunFailed
from trainrig._registry.contracts import RunInfo
from trainrig._runs import history
from trainrig._terminal import notice

_SAVE_EVERY_SECONDS = 5


class Journal(Logger):
    """It is a logger itself, so that callbacks which need one work with the core alone."""

    def __init__(self, run: RunInfo, loggers: Sequence[Logger], writes: bool) -> None:
        super().__init__()
        self.run, self.loggers, self._writes = run, list(loggers), writes
        self.latest: dict[str, float] = {}
        self.stage_start = 0
        self.step = run.resumed_step
        """The step that is being logged."""
        self.seconds: dict[str, float] = {}
        """The time spent in each logger."""
        self._pending: dict[str, Any] = {}
        self._direct: dict[str, Any] = {}
        self._written = run.resumed_step
        self._saved_at = time.monotonic()
        self._failed: set[int] = set()
        self._originals: list[tuple[Logger, Callable[..., Any]]] = []

    @property
    def name(self) -> str:
        return self.run.name

    @property
    def version(self) -> str:
        return self.run.version

    @property
    def save_dir(self) -> str:
        return str(self.run.folder)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """config.yaml has them."""

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Whoever calls the loggers directly has reached the others already."""
        self._direct.update({name: value for name, value in metrics.items() if _is_scalar(value)})

    def note(self, metrics: Mapping[str, Any]) -> None:
        self._pending.update(metrics)

    def end_step(self, stage: str, epoch: int, step: int) -> None:
        if not (self._pending or self._direct) or step <= self._written:
            return
        metrics = {name: float(value) for name, value in self._pending.items()}
        row = {name: float(value) for name, value in self._direct.items()} | metrics
        self._pending, self._direct, self._written = {}, {}, step
        self.latest.update(row)
        if not self._writes:
            return
        try:
            self._file.write(history.as_line(stage, epoch, step, row).encode())
        except OSError as error:
            raise RunFailed(f"cannot write {self._file.name}: {error.strerror}. Mend that, then resume.") from error
        for logger, log_metrics in self._originals if metrics else ():
            self._guarded(logger, log_metrics, metrics | {"epoch": epoch}, step)
        if time.monotonic() - self._saved_at > _SAVE_EVERY_SECONDS:
            self.save_loggers()

    def save_loggers(self) -> None:
        """Done before each checkpoint, so that no logger has a gap after a kill."""
        self._saved_at = time.monotonic()
        for logger in self.loggers:
            logger.save()

    @contextmanager
    def open(self) -> Iterator[None]:
        """Hold the loggers open across the stages. A failure here is fatal, and a later one is not."""
        if not self._writes:
            yield
            return
        hyperparameters = flattened({k: v for k, v in self.run.config.items() if k not in _NOT_HYPERPARAMETERS})
        status = "failed"
        with (Path(self.run.folder) / history.FILE).open("ab", buffering=0) as self._file:
            try:
                for logger in self.loggers:
                    logger.log_hyperparams(dict(hyperparameters))
                    self._take_over(logger)
                yield
                status = "success"
            finally:
                for logger, _ in self._originals:
                    for method in ("log_metrics", "save", "finalize"):
                        vars(logger).pop(method)
                    self._guarded(logger, logger.finalize, status)

    def _take_over(self, logger: Logger) -> None:
        log_metrics, save = logger.log_metrics, logger.save
        self._originals.append((logger, log_metrics))

        def log_in_run_steps(metrics: Any, step: int | None = None) -> None:
            self._guarded(logger, log_metrics, metrics, self.step if step is None else step + self.stage_start)

        vars(logger).update(
            log_metrics=log_in_run_steps,
            save=lambda: self._guarded(logger, save),
            finalize=lambda status: None,  # Lightning would end the logger with each stage.
        )

    def log_image(self, name: str, image: Any) -> None:
        """To each logger that takes images, or else into the run folder."""
        takers = [each for each in self.loggers if hasattr(each, "log_image") or _has_writer(each)]
        for logger in takers:
            self._guarded(logger, _send_image, logger, name, image, self.step)
        if self._writes and not takers:
            folder = self.run.folder / "images"
            folder.mkdir(exist_ok=True)
            safe = "".join(char if char.isalnum() or char in "-_" else "_" for char in name)
            image.save(folder / f"{safe}-step{self.step}.png")

    def _guarded(self, logger: Logger, method: Callable[..., Any], *arguments: Any) -> None:
        label, start = type(logger).__name__, time.perf_counter()
        try:
            method(*arguments)
        except Exception as error:
            if id(logger) not in self._failed:
                self._failed.add(id(logger))
                notice(
                    f"{label} failed at step {self.step}: {type(error).__name__}: {error}. Training goes on, and "
                    f"{history.FILE} has every value. Its later failures are not reported."
                )
        self.seconds[label] = self.seconds.get(label, 0.0) + time.perf_counter() - start


_NOT_HYPERPARAMETERS = ("work_dir", "version", "python_path", "plugins", "loggers")


def _is_scalar(value: object) -> bool:
    return isinstance(value, numbers.Real) or (isinstance(value, torch.Tensor) and value.numel() == 1)


def _has_writer(logger: Any) -> bool:
    """Lightning's own TensorBoardLogger has no `log_image`."""
    return hasattr(type(getattr(logger, "experiment", None)), "add_image")


def _send_image(logger: Any, name: str, image: Any, step: int) -> None:
    if not hasattr(logger, "log_image"):
        logger.experiment.add_image(name, np.asarray(image), step, dataformats="HWC")
        return
    # Lightning's WandbLogger goes through its own log_metrics, which must not offset this step again.
    taken_over = vars(logger).pop("log_metrics")
    try:
        logger.log_image(name, [image], step)
    finally:
        vars(logger)["log_metrics"] = taken_over
