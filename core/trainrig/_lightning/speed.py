"""What is overridden only to save time. None of it changes a result, and on an untested Lightning it is off."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.loops.loop import _Loop
from lightning.pytorch.loops.optimization.automatic import ClosureResult
from lightning.pytorch.loops.progress import _BaseProgress
from lightning.pytorch.plugins import Precision
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from typing_extensions import override

from trainrig._lightning.loops import AutomaticOptimization, EpochLoop
from trainrig._lightning.results import LoggerConnector
from trainrig._lightning.schedulers import EngineScheduler
from trainrig._lightning.shortcuts import WITHIN_STEP, keeps_stock
from trainrig._lightning.trainer import ObservedTrainer
from trainrig._lightning.version import is_tested
from trainrig._registry.contracts import FinishesGradients

_OF_MODULE = (*WITHIN_STEP, "backward", "optimizer_step", "configure_gradient_clipping", "clip_gradients")
_OF_STRATEGY = ("backward", "pre_backward", "post_backward", "optimizer_step")


def speed_up(trainer: ObservedTrainer) -> None:
    if not is_tested():
        return
    trainer.epoch_loop.__class__ = _EpochLoop
    trainer._logger_connector.__class__ = _LoggerConnector
    trainer.epoch_loop.automatic_optimization.output_result_cls = _StepResult
    for loop in (trainer.fit_loop, trainer.epoch_loop, *vars(trainer.epoch_loop).values()):
        for progress in vars(loop).values() if isinstance(loop, _Loop) else ():
            if isinstance(progress, _BaseProgress):
                vars(progress)["state_dict"] = partial(_counters, progress)
    is_plain = type(trainer.profiler) is PassThroughProfiler and type(trainer.precision_plugin) is Precision
    if is_plain and _adds_nothing_to_step(trainer.strategy):
        trainer.epoch_loop.automatic_optimization.__class__ = _AutomaticOptimization


@contextmanager
def whole_step(trainer: Any) -> Iterator[None]:
    """For a profiler that joins a running fit. The short way through a step would tell it of too few parts."""
    loop = trainer.fit_loop.epoch_loop.automatic_optimization
    is_short = type(loop) is _AutomaticOptimization
    if is_short:
        loop.__class__ = AutomaticOptimization
    try:
        yield
    finally:
        if is_short:
            loop.__class__ = _AutomaticOptimization


def _counters(progress: _BaseProgress) -> dict[str, Any]:
    """Lightning's `asdict` makes a deep copy of each number, which is an eighth of a small model's save."""
    values = ((name, getattr(progress, name)) for name in progress.__dataclass_fields__)
    return {name: _counters(each) if isinstance(each, _BaseProgress) else each for name, each in values}


def _adds_nothing_to_step(strategy: Strategy) -> bool:
    if isinstance(strategy, DDPStrategy):  # Its own hooks serve manual optimization, and post-local SGD.
        # The promise of `FinishesGradients` covers the class that defines the method, and no override in a subclass.
        base = next((kind for kind in type(strategy).__mro__ if "finish_gradients" in vars(kind)), DDPStrategy)
        return keeps_stock(strategy, base, _OF_STRATEGY) and strategy._model_averaging_period is None
    return type(strategy) is SingleDeviceStrategy


class _EpochLoop(EpochLoop):
    @override
    def update_lr_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        for config in self.trainer.strategy.lr_scheduler_configs:
            if not (isinstance(config, EngineScheduler) and config.is_intact):
                return super().update_lr_schedulers(interval, update_plateau_schedulers)


class _AutomaticOptimization(AutomaticOptimization):
    """For a strategy and a precision that add nothing to a step. If no hook does either, torch is called directly."""

    _is_unwatched = False

    @override
    def run(self, optimizer: Any, batch_idx: int, kwargs: Any) -> Any:
        module, callbacks = self.trainer.lightning_module, vars(self.trainer)["callbacks"]
        self._is_unwatched = keeps_stock(module, LightningModule, _OF_MODULE) and all(
            keeps_stock(each, Callback, WITHIN_STEP) for each in callbacks
        )
        return super().run(optimizer, batch_idx, kwargs)

    @override
    def _on_before_zero_grad(self, optimizer: Any) -> None:
        if not self._is_unwatched:
            return super()._on_before_zero_grad(optimizer)
        self.optim_progress.optimizer.zero_grad.increment_ready()
        self.optim_progress.optimizer.zero_grad.increment_started()

    @override
    def _make_backward_fn(self, optimizer: Any) -> Callable[[torch.Tensor], None] | None:
        if not self._is_unwatched or self._skip_backward:
            return super()._make_backward_fn(optimizer)
        return self._backward

    def _backward(self, loss: torch.Tensor) -> None:
        self._call_as("backward", loss.backward)
        if self._finisher is not None:
            self._finisher.finish_gradients()

    @cached_property
    def _finisher(self) -> FinishesGradients | None:
        """Checking against a protocol is too slow to do at every step."""
        return self.trainer.strategy if isinstance(self.trainer.strategy, FinishesGradients) else None

    @override
    def _optimizer_step(self, batch_idx: int, train_step_and_backward_closure: Callable[[], Any]) -> None:
        trainer, progress = self.trainer, self.optim_progress.optimizer.step
        if not self._is_unwatched or trainer.gradient_clip_val or trainer.observer.checks_gradients:
            return super()._optimizer_step(batch_idx, train_step_and_backward_closure)
        progress.increment_ready()
        optimizer = trainer.strategy._lightning_optimizers[0].optimizer
        self._call_as("optimizer_step", optimizer.step, closure=train_step_and_backward_closure)
        progress.increment_completed()

    def _call_as(self, hook: str, function: Callable[..., object], **arguments: Any) -> None:
        """A tensor's or an optimizer's own hook may call `self.log`, which goes by the name of Lightning's."""
        attributes = vars(self.trainer.lightning_module)
        before, attributes["_current_fx_name"] = attributes["_current_fx_name"], hook
        function(**arguments)
        attributes["_current_fx_name"] = before


class _LoggerConnector(LoggerConnector):
    @property
    @override
    def metrics(self) -> Any:
        """Lightning reads each value with `prog_bar=True` off the device at every step. We wait until it is shown."""
        results = self.trainer._results
        if self.trainer.strategy.root_device.type == "cpu" or results is None:
            return super().metrics
        shown, on_step = (
            [each for _, each in results.valid_items() if each.meta.prog_bar],
            self._first_loop_iter is not None,
        )
        for each in shown:
            each.meta.prog_bar = False
        try:
            metrics: Any = super().metrics
        finally:
            for each in shown:
                each.meta.prog_bar = True
        for each in shown:
            if isinstance(value := results._get_cache(each, on_step), torch.Tensor):
                metrics["pbar"][results._forked_name(each, on_step)[1]] = value
        return metrics

    @property
    @override
    def progress_bar_metrics(self) -> Any:
        metrics: dict[str, Any] = super().progress_bar_metrics
        metrics.update({name: value.item() for name, value in metrics.items() if isinstance(value, torch.Tensor)})
        return metrics

    @override
    def on_batch_end(self) -> None:
        if results := self.trainer._results:
            super().on_batch_end()
        elif results is not None:
            results.batch = None

    @override
    def update_train_step_metrics(self) -> None:
        if self.trainer.epoch_loop._results:
            super().update_train_step_metrics()


class _StepResult(ClosureResult):
    @classmethod
    @override
    def from_training_step_output(cls, training_step_output: Any, normalize: int = 1) -> ClosureResult:
        if normalize == 1 and type(training_step_output) is torch.Tensor:
            return cls(training_step_output)  # Dividing by 1 would add a node to the graph.
        return super().from_training_step_output(training_step_output, normalize)
