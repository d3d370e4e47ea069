"""Where a script's Trainer takes another strategy, other samplers and other schedulers than its own."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from lightning.pytorch.trainer.states import RunningStage

from trainrig._lightning.boundaries import Loops
from trainrig._lightning.interception import Handler, intercepted, wrap
from trainrig._lightning.schedulers import only_lightnings_schedulers

Choice = Callable[[torch.device, int], Strategy | None]
"""It gets this rank's device and the number of processes. None leaves a Trainer its own strategy."""


def patch_strategies(choice: Callable[[], Choice | None]) -> None:
    """For every Trainer that is built from now on."""

    def connect(stock: Any, connector: Any, *given: Any, **named: Any) -> None:
        stock(connector, *given, **named)
        if choose := choice():
            _connect(connector, choose)

    wrap(_AcceleratorConnector, "__init__", connect)


def replace_strategy(trainer: Any, choose: Choice) -> None:
    _connect(trainer._accelerator_connector, choose)


def _connect(connector: Any, choose: Choice) -> None:
    if strategy := choose(connector.strategy.root_device, connector.strategy.world_size):
        connector._strategy_flag = connector.strategy = strategy
        connector.precision_plugin = connector._check_and_init_precision()
        connector._lazy_init_strategy()


def shards_loaders(trainer: Any) -> bool:
    return bool(trainer._accelerator_connector.use_distributed_sampler)


def preparing_training_loaders(trainer: Any, prepare: Callable[[Any], object]) -> AbstractContextManager[None]:
    """`prepare` gets each of them, in place of the step in which Lightning shards it."""

    def prepared(stock: Any, loader: object, shuffle: bool, mode: RunningStage) -> object:
        return prepare(loader) if mode == RunningStage.TRAINING else stock(loader, shuffle, mode)

    return intercepted(trainer._data_connector, "_prepare_dataloader", prepared)


class Scheduling(Protocol):
    def optimizers_ready(self) -> None:
        """After `on_fit_start`, and before any saved state is loaded into them."""

    def before_training(self) -> None:
        """The training loaders have been requested, and `on_train_start` is next."""

    def step_done(self) -> None:
        """When Lightning steps its own schedulers."""

    def validation_done(self) -> None: ...

    def epoch_done(self) -> None: ...


@contextmanager
def scheduling(trainer: Any, moments: Scheduling, loops: Loops) -> Iterator[None]:
    """Enter it before `loops.reporting_to`, so that a checkpoint comes after these moments."""
    fit, connector = trainer.fit_loop, trainer._checkpoint_connector

    def before(first: Callable[[], None], second: Callable[[], None]) -> None:
        first()
        second()

    def step(stock: Any, interval: str, update_plateau_schedulers: bool) -> None:
        stock(interval, update_plateau_schedulers)
        if interval == "step" and not update_plateau_schedulers:
            moments.step_done()

    def validate(stock: Any) -> Any:
        results = stock()
        if not trainer.sanity_checking:
            moments.validation_done()
        return results

    def hiding_ours(stock: Any, *given: Any, **named: Any) -> None:
        with only_lightnings_schedulers(trainer):
            stock(*given, **named)

    handlers: list[Handler] = [
        (connector, "restore_training_state", partial(before, moments.optimizers_ready)),
        (fit, "on_run_start", partial(before, moments.before_training)),
        (fit.epoch_loop, "_update_learning_rates", step),
        (fit.epoch_loop.val_loop, "run", validate),
        (fit, "on_advance_end", lambda stock: before(stock, moments.epoch_done)),
    ]
    with (
        intercepted(connector, "restore_lr_schedulers", hiding_ours),
        intercepted(fit.epoch_loop, "_update_learning_rates", hiding_ours),
        loops.intercepting(handlers),
    ):
        yield
