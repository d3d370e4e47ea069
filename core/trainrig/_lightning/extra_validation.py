"""A validation between two steps of any Trainer's fit, of which no logger or ordinary callback hears."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities import CombinedLoader

from trainrig._lightning.interception import intercepted
from trainrig._lightning.patches import patched, swaps_weights


class ExtraValidation:
    """It runs the fit's own validation loop. The caller puts back what that changes in `holders`."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer: Any = trainer
        self._loop: Any = trainer.fit_loop.epoch_loop.val_loop

    def holders(self) -> list[object]:
        """Lightning's own objects, and through them the module, the callbacks and the data."""
        trainer, loop, progress = self._trainer, self._loop, self._loop.batch_progress
        own = [trainer, trainer.state, trainer._logger_connector, loop, progress, progress.total, progress.current]
        schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
        return [*own, trainer.lightning_module, trainer.strategy.model, *trainer.optimizers, *schedulers]

    @contextmanager
    def unheard(self) -> Iterator[None]:
        """Callbacks may write files or end the run, so only those that swap in an average of the weights are called."""
        trainer, call_callbacks = self._trainer, call._call_callback_hooks

        def call_swappers(trainer: Any, *arguments: Any, **keywords: Any) -> None:
            with patched(trainer, "callbacks", list(filter(swaps_weights, trainer.callbacks))):
                call_callbacks(trainer, *arguments, **keywords)

        with ExitStack() as undo:
            undo.enter_context(patched(call, "_call_callback_hooks", call_swappers))
            undo.enter_context(patched(trainer, "profiler", PassThroughProfiler()))
            undo.enter_context(intercepted(trainer._logger_connector, "log_metrics", _skip))
            undo.enter_context(intercepted(trainer, "save_checkpoint", _skip))
            trainer.validating = True
            yield

    def loaders(self) -> list[Any]:
        """They are requested only if the fit has not done so yet."""
        if self._loop._combined_loader is None and self._trainer.enable_validation:
            self._loop.setup_data()
        return [] if self._loop._combined_loader is None else list(self._loop._combined_loader.flattened)

    def run(self, stand_ins: Sequence[object]) -> dict[str, float]:
        loop, own = self._loop, self._loop._combined_loader
        loop._combined_loader = CombinedLoader(own.iterables, own._mode)
        loop._combined_loader.flattened = list(stand_ins)
        try:
            with intercepted(loop, "setup_data", _skip):
                return {name: float(value) for metrics in loop.run() for name, value in metrics.items()}
        finally:
            loop._combined_loader.reset()  # It ends the workers.


def _skip(*arguments: Any, **keywords: Any) -> None:
    return
