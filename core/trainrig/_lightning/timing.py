"""Tells a stopwatch what any Trainer's fit is doing."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from trainrig._base.stopwatch import Stopwatch
from trainrig._lightning.interception import Handler, intercepted
from trainrig._registry.contracts import FinishesGradients


@contextmanager
def timed(trainer: Trainer, stopwatch: Stopwatch) -> Iterator[None]:
    """Around the fit. A step's logging counts as compute, since that is where the host waits for a device."""
    epoch = trainer.fit_loop.epoch_loop

    def start_batches(stock: Callable[[Any], None], fetcher: Any) -> None:
        """The fetcher gets its hooks anew in each epoch, and goes with the fit. Intercepting them would cost more."""
        stock(fetcher)
        fetcher._start_profiler = partial(_before_fetch, fetcher._start_profiler, stopwatch)
        fetcher._stop_profiler = partial(_after_fetch, fetcher._stop_profiler, stopwatch)

    def during(cause: str, stock: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
        with stopwatch.during(cause):
            return stock(*given, **named)

    handlers: list[Handler] = [
        (epoch, "run", partial(during, "data")),  # It begins by starting the loaders.
        (epoch, "on_run_start", start_batches),
        (epoch.val_loop, "run", partial(during, "validation")),
        (trainer, "save_checkpoint", partial(during, "checkpoint")),
    ]
    if trainer.world_size > 1 and isinstance(trainer.strategy, FinishesGradients):
        handlers.append((trainer.strategy, "finish_gradients", partial(during, "waiting")))
    stopwatch.begin_setup()
    with ExitStack() as undo:
        undo.callback(stopwatch.end_setup)
        for thing, name, handler in handlers:
            undo.enter_context(intercepted(thing, name, handler))
        yield


def _before_fetch(stock: Callable[[], None], stopwatch: Stopwatch) -> None:
    stopwatch.switch("data")
    stock()


def _after_fetch(stock: Callable[[], None], stopwatch: Stopwatch) -> None:
    stock()
    stopwatch.switch("compute")
