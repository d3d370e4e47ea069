"""The loop under a strategy that `TakesTurns`: every rank goes through all batches, and computes only its own."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, cast

from lightning.pytorch.utilities.model_helpers import is_overridden

from trainrig._lightning.fillers import emptied, metrics_kept, sums_kept
from trainrig._lightning.patches import patched
from trainrig._lightning.trainer import ObservedTrainer
from trainrig._registry.contracts import TakesTurns

_HOOKS = ("on_train_batch_start", "on_train_batch_end")


class Turns:
    def __init__(self, trainer: ObservedTrainer) -> None:
        self._trainer, self.strategy = trainer, cast(TakesTurns, trainer.strategy)
        self.is_own = True
        """Whether this rank computes the batch in progress."""
        self._blank: Any = None
        """A batch with no samples, which hooks see in place of another rank's."""
        self._hooks: list[tuple[Any, str]] = []

    def loads(self, position: int, first: int) -> bool:
        """Whether the feed must load a batch. The first one that it gives shows what a batch looks like."""
        place, size = self._place(position)
        return place in self.strategy.own_batches(size) or position == first

    def _place(self, position: int) -> tuple[int, int]:
        """A batch's place in its step, and the number of batches in that step."""
        trainer = self._trainer
        place = position % trainer.accumulate_grad_batches
        end = min(trainer.num_training_batches, trainer.fit_loop._data_fetcher.length)
        return place, int(min(trainer.accumulate_grad_batches, end - position + place))

    @contextmanager
    def batch(self, position: int) -> Iterator[None]:
        """Around a whole batch, with its hooks."""
        trainer, (place, size) = self._trainer, self._place(position)
        self.is_own = place in self.strategy.own_batches(size)
        if place == 0:
            holders = (trainer.lightning_module, *trainer.callbacks)
            self._hooks = [(each, hook) for each in holders for hook in _HOOKS if is_overridden(hook, each)]
        with self.strategy.in_batch(place, size), ExitStack() as undo:
            if self._blank is None:
                noting = partial(self._note_blank, trainer.strategy.batch_to_device)
                undo.enter_context(patched(trainer.strategy, "batch_to_device", noting))
            elif not self.is_own:
                undo.enter_context(
                    patched(trainer.lightning_module, "_on_before_batch_transfer", lambda *_, **__: None)
                )
                undo.enter_context(patched(trainer.strategy, "batch_to_device", lambda *_, **__: emptied(self._blank)))
            if self._hooks and not self.is_own:
                self._run_hooks_without_samples(undo)
            yield

    def _note_blank(self, to_device: Callable[..., Any], *given: Any, **named: Any) -> Any:
        self._blank = emptied(batch := to_device(*given, **named))
        return batch if self.is_own else emptied(batch)

    def _run_hooks_without_samples(self, undo: ExitStack) -> None:
        """Those that count batches or average the weights then do the same on every rank."""
        trainer = self._trainer
        undo.enter_context(metrics_kept([trainer.lightning_module, *trainer.callbacks]))
        undo.enter_context(sums_kept(trainer.epoch_loop._results))
        for holder, hook in self._hooks:
            undo.enter_context(patched(holder, hook, partial(_unless_it_needs_samples, getattr(holder, hook))))


def _unless_it_needs_samples(hook: Callable[..., Any], *arguments: Any) -> Any:
    """The rank that has the batch runs the hook too, and raises an error of any other cause."""
    with suppress(RuntimeError, LookupError, ValueError, ZeroDivisionError):
        return hook(*arguments)
    return None
