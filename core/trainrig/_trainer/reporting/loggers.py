"""The run's loggers: held open across its stages, and never the cause of its failure."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger, MLFlowLogger
from PIL import Image

from trainrig._base.secrets import hide_secrets
from trainrig._base.terminal import notice
from trainrig._checkpoints.hyperparameters import without_secrets
from trainrig._folder import history
from trainrig._lightning.patches import held_open
from trainrig._registry.contracts import RunInfo
from trainrig._registry.isolation import state_kept
from trainrig._trainer.reporting import stock_mlflow
from trainrig._trainer.reporting.services import ServiceLogger, Services, is_scalar
from trainrig._trainer.reporting.silent import SilentLogger


class Loggers:
    def __init__(self, run: RunInfo, shown: Sequence[Logger], *, is_rank_zero: bool) -> None:
        self.shown = list(shown)
        """What the Trainer gets. The engine itself calls them on rank 0 only."""
        self.spare = SilentLogger(run)
        """For a callback that needs a logger where there is none. What it logs reaches metrics.jsonl."""
        self.steps_before = 0
        """Those of earlier stages, which the Trainer's own counters leave out."""
        self.step = run.resumed_step
        """The step that is being logged."""
        self.seconds: dict[str, float] = {}
        """The time spent in each logger."""
        self.logged_directly: dict[str, Any] = {}
        """What users' code has given to `logger.log_metrics` itself, and metrics.jsonl has yet to get."""
        self._run, self._is_rank_zero = run, is_rank_zero
        self._real = [each for each in shown if is_rank_zero and not isinstance(each, SilentLogger)]
        self.services = Services(run, self._real)
        self._log_metrics = {id(each): each.log_metrics for each in self._real}
        self._suffixes: dict[int, str] = {}
        self._failed: set[int] = set()
        self._is_sending_image = False

    @contextmanager
    def open(self, hyperparameters: Mapping[str, Any] | None) -> Iterator[None]:
        """A failure here is fatal, and a later one is not. An evaluation has no hyperparameters to give."""
        opened, status = [], "failed"
        try:
            with ExitStack() as patches:
                with state_kept():
                    for logger in self._real:
                        if follow_run_step := getattr(logger, "follow_run_step", None):
                            follow_run_step(lambda: self.step)
                        if hyperparameters is not None and isinstance(logger, MLFlowLogger):
                            stock_mlflow.log_hyperparameters(logger, hyperparameters)
                        elif hyperparameters is not None:
                            logger.log_hyperparams(dict(hyperparameters))
                        opened.append(logger)
                    if hyperparameters is not None:
                        self.services.start()
                if self._is_rank_zero:
                    for logger in (*self.shown, self.spare):
                        patches.enter_context(self._routed(logger))
                yield
                status = "success"
        finally:
            for logger in opened:
                if isinstance(logger, MLFlowLogger):
                    self._guarded(logger, stock_mlflow.finalize, logger, status)
                else:
                    self._guarded(logger, logger.finalize, status)

    def set_apart(self, suffix: str) -> None:
        """A service shows one value for each name, so results that are not the run's own get other names there."""
        self._suffixes = {id(each): suffix for each in self._real if isinstance(each, ServiceLogger)}
        for service in (each.service for each in self._real if isinstance(each, ServiceLogger)):
            notice(f"The overrides change what is measured, so in {service} the names of these results end in {suffix}")

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        for logger in self._real:
            self._guarded(logger, self._log_metrics[id(logger)], self._named(logger, metrics), step)

    def log_graph(self, module: Any) -> None:
        for logger in self._real:
            with state_kept():
                logger.log_graph(module)

    def save(self) -> None:
        for logger in self._real:
            logger.save()

    def after_save_checkpoint(self, checkpoints: ModelCheckpoint) -> None:
        for logger in self._real:
            self._guarded(logger, logger.after_save_checkpoint, checkpoints)

    def log_image(self, name: str, image: Image.Image) -> None:
        """To each logger that takes images, or else into the run folder."""
        takers = [each for each in self._real if hasattr(each, "log_image") or _has_writer(each)]
        for logger in takers:
            self._guarded(logger, self._send_image, logger, name, image)
        if self._is_rank_zero and not takers:
            folder = self._run.folder / "images"
            folder.mkdir(exist_ok=True)
            safe = "".join(char if char.isalnum() or char in "-_" else "_" for char in name)
            image.save(folder / f"{safe}-step{self.step}.png")

    def _named(self, logger: Logger, metrics: Mapping[str, Any]) -> dict[str, Any]:
        if suffix := self._suffixes.get(id(logger)):
            return {name if name in history.OWN_KEYS else name + suffix: value for name, value in metrics.items()}
        return dict(metrics)

    def _routed(self, logger: Logger) -> Any:
        log_metrics, log_hyperparams, save = logger.log_metrics, logger.log_hyperparams, logger.save

        def log_in_run_steps(metrics: Any, step: int | None = None) -> None:
            if self._is_sending_image:  # Lightning's WandbLogger comes through here, with the run's step already.
                return log_metrics(metrics, step)
            self.logged_directly.update({name: value for name, value in metrics.items() if is_scalar(value)})
            metrics = {name: hide_secrets(each) if isinstance(each, str) else each for name, each in metrics.items()}
            step = self.step if step is None else step + self.steps_before
            self._guarded(logger, log_metrics, self._named(logger, metrics), step)

        def log_without_secrets(params: Any, *args: Any, **kwargs: Any) -> None:
            log_hyperparams(without_secrets(params), *args, **kwargs)

        return held_open(logger, log_in_run_steps, log_without_secrets, save=lambda: self._guarded(logger, save))

    def _send_image(self, logger: Any, name: str, image: Image.Image) -> None:
        if not hasattr(logger, "log_image"):
            logger.experiment.add_image(name, np.asarray(image), self.step, dataformats="HWC")
            return
        self._is_sending_image = True
        try:
            logger.log_image(name, [image], self.step)
        finally:
            self._is_sending_image = False

    def _guarded(self, logger: Logger, method: Callable[..., Any], *arguments: Any) -> None:
        label, start = type(logger).__name__, time.perf_counter()
        try:
            with state_kept():
                method(*arguments)
        except Exception as error:
            if id(logger) not in self._failed:
                self._failed.add(id(logger))
                notice(
                    f"{label} failed at step {self.step}: {type(error).__name__}: {error}. The run goes on, and "
                    f"{history.FILE} has every value of training. Its later failures are not reported."
                )
        self.seconds[label] = self.seconds.get(label, 0.0) + time.perf_counter() - start


def _has_writer(logger: Any) -> bool:
    """Lightning's own TensorBoardLogger has no `log_image`."""
    return hasattr(type(getattr(logger, "experiment", None)), "add_image")
