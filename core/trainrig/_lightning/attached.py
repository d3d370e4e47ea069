"""What the fit of an attached Trainer needs beside its loops: its strategy, callbacks, metrics and signals."""

import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy, XLAStrategy
from lightning.pytorch.trainer.connectors.callback_connector import _CallbackConnector
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.exceptions import SIGTERMException

from trainrig._lightning.interception import intercepted
from trainrig._lightning.patches import patched, swaps_weights

State = Mapping[str, Any]


def is_ddp(trainer: Trainer) -> bool:
    """Whether each rank has the whole model. Two of Lightning's subclasses of DDPStrategy mean something else."""
    strategy = trainer.strategy
    return isinstance(strategy, DDPStrategy) and not isinstance(strategy, DeepSpeedStrategy | XLAStrategy)


def why_not_supported(trainer: Trainer) -> str | None:
    """What puts a fit beyond reach, whatever it trains."""
    strategy: Any = trainer.strategy
    if not (is_ddp(trainer) or isinstance(strategy, SingleDeviceStrategy)):
        return f"it trains with {type(strategy).__name__}"
    for loop, stock in ((trainer.fit_loop, _FitLoop), (trainer.fit_loop.epoch_loop, _TrainingEpochLoop)):
        if any(getattr(type(loop), name) is not getattr(stock, name) for name in ("run", "advance")):
            return f"it has a training loop of its own ({type(loop).__name__})"
    return None


@contextmanager
def once_connected(trainer: Trainer, action: Callable[[], object]) -> Iterator[None]:
    """Within a fit: the Trainer has its module and all its callbacks, and the ranks have found each other."""
    pending = [action]

    def setup_environment(stock: Any) -> None:
        stock()
        if pending:  # A hook may run an evaluation on the same Trainer.
            pending.pop()()

    with intercepted(trainer.strategy, "setup_environment", setup_environment):
        yield


@contextmanager
def with_callbacks(trainer: Any, callbacks: Sequence[Callback]) -> Iterator[None]:
    """For one fit. Those that save checkpoints stay last."""
    if callbacks:
        trainer.callbacks = _CallbackConnector._reorder_callbacks([*trainer.callbacks, *callbacks])
        if trainer.lightning_module is not None:
            trainer._callback_connector._attach_model_logging_functions()
    try:
        yield
    finally:
        if callbacks:
            trainer.callbacks = [each for each in trainer.callbacks if all(each is not added for added in callbacks)]


@contextmanager
def keeping_validated_weights(trainer: Any, callbacks: Sequence[Callback]) -> Iterator[None]:
    """If one of these validates other weights, those go into weights-only files, and into the model after the fit."""
    swappers, connector = list(filter(swaps_weights, callbacks)), trainer._checkpoint_connector

    def validated(checkpoint: dict[str, Any]) -> Any:
        for each in swappers:
            each.on_save_checkpoint(trainer, trainer.lightning_module, checkpoint)
        return checkpoint["state_dict"]

    def dump(stock: Any, weights_only: bool | None = None) -> Any:
        checkpoint = stock(weights_only)
        return checkpoint | {"state_dict": validated(dict(checkpoint))} if weights_only else checkpoint

    def end_training(stock: Any) -> None:
        stock()
        module = trainer.lightning_module
        module.load_state_dict(validated({"state_dict": module.state_dict()}))

    with ExitStack() as undo:
        if swappers:
            undo.enter_context(intercepted(connector, "dump_checkpoint", dump))
            undo.enter_context(intercepted(trainer.fit_loop, "on_run_end", end_training))
        yield


@contextmanager
def hearing_metrics(trainer: Any, hear: Callable[[State], None], starting: Callable[[], object]) -> Iterator[None]:
    """Those of the fit itself, whether or not it has loggers. `starting` comes once the counters have been loaded."""

    def log_metrics(stock: Any, metrics: State, *arguments: Any, **keywords: Any) -> None:
        stock(metrics, *arguments, **keywords)
        if metrics and trainer.state.fn == TrainerFn.FITTING:
            hear(metrics)

    with (
        intercepted(trainer._logger_connector, "log_metrics", log_metrics),
        intercepted(trainer._checkpoint_connector, "resume_end", lambda stock: (stock(), starting())),
    ):
        yield


def redirect_outputs(trainer: Any, folder: str) -> None:
    trainer._default_root_dir = folder


def taking_signals(trainer: Any, around: Callable[[Callable[[], None]], None]) -> AbstractContextManager[None]:
    """`around` gets the function by which Lightning installs its own handlers."""
    return intercepted(trainer._signal_connector, "register_signal_handlers", around)


def ending_evaluation_at_sigterm(trainer: Any) -> AbstractContextManager[None]:
    """At once, as nothing is unsaved. Lightning's handler waits in a broadcast that the other ranks never join."""

    def install(lightnings: Callable[[], None]) -> None:
        own = signal.getsignal(signal.SIGTERM)
        lightnings()

        def end(number: int, frame: Any) -> None:
            if callable(own):
                own(number, frame)
            raise SIGTERMException

        if trainer.state.fn != TrainerFn.FITTING and signal.getsignal(signal.SIGTERM) is not own:
            signal.signal(signal.SIGTERM, end)

    return taking_signals(trainer, install)


def drop_unstarted_fetchers(trainer: Any) -> None:
    """After a Ctrl-C while a loader was starting, Lightning's teardown would fail on them."""
    fit = trainer.fit_loop
    for loop in (fit, fit.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        if (loader := getattr(loop._data_fetcher, "_combined_loader", None)) is not None and loader._iterator is None:
            loop._data_fetcher = None


def without_sigterm_broadcast(trainer: Any) -> AbstractContextManager[None]:
    """Lightning asks the first rank before every batch whether its handler has had a SIGTERM."""
    return intercepted(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda stock: None)


def unprofiled(trainer: Trainer) -> AbstractContextManager[None]:
    """The script's profiler reports on the script's own calls."""
    return patched(trainer, "profiler", PassThroughProfiler())


def note_sigterm(trainer: Any) -> None:
    trainer._signal_connector.received_sigterm = True


def validation_interval(trainer: Any) -> object:
    """A Trainer that validates by the clock has no `val_check_interval`."""
    seconds = getattr(trainer, "_val_check_time_interval", None)
    return trainer.val_check_interval if seconds is None else f"{seconds} s"


def is_past_averaging(trainer: Trainer) -> bool:
    """Whether SWA is in or after the epoch that it adds for BatchNorm, in which it changes more than it saves."""
    return any(isinstance(each, StochasticWeightAveraging) and each.momenta for each in vars(trainer)["callbacks"])
