"""Reports the boundaries of any Trainer's fit, and can enter that fit in the middle of an epoch.

A boundary has no gradients pending and no hook half done: it follows a step and its validation, or an epoch.
Checkpoints lie on those, so Lightning's own logic for restarts, which skips hooks and scheduler steps, stays off.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

from lightning.pytorch import Trainer
from lightning.pytorch.loops import fit_loop
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.states import RunningStage

from trainrig._lightning.interception import Handler, intercepted
from trainrig._lightning.patches import patched
from trainrig._lightning.sums import restore_results, saved_results


class Moments(Protocol):
    """Those of one fit, in their order. A tuner's probes, and whatever else hooks run on the Trainer, are not told."""

    @property
    def is_resumed(self) -> bool: ...

    def had_validation_loaders_first(self) -> bool:
        """On resume: whether the validation loaders in use were requested before the training loaders."""

    def before_setup(self) -> None:
        """The Trainer has its module and all its callbacks."""

    def before_optimizers(self) -> None:
        """The model has all its layers, and is not yet on its device."""

    def after_optimizers(self) -> None:
        """After `on_fit_start`."""

    def requesting_loaders(self, split: str) -> AbstractContextManager[object]: ...

    def after_start_hooks(self) -> None:
        """After `on_train_start`."""

    def starting_epoch(self) -> AbstractContextManager[object]:
        """Around `on_train_epoch_start`."""

    def starting_batches(self) -> AbstractContextManager[object]:
        """Around the start of the loaders' iteration."""

    def step_done(self) -> None: ...

    def epoch_done(self) -> None: ...

    def training_done(self) -> None:
        """After `on_train_end`."""


class Loops:
    """A Trainer's training loops."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer: Any = trainer
        self._fit_loop: Any = trainer.fit_loop
        self._epoch_loop: Any = trainer.fit_loop.epoch_loop
        self._depth = 0
        self._is_awaited = False
        self._entry: int | None = None

    @property
    def steps(self) -> int:
        """Accumulation windows completed, however many optimizers stepped in each."""
        return int(self._epoch_loop._batches_that_stepped)

    @property
    def position(self) -> int:
        """Batches of this epoch that have been trained on."""
        fetcher = self._fit_loop._data_fetcher
        return int(fetcher.fetched - len(getattr(fetcher, "batches", ())))

    @property
    def is_nested(self) -> bool:
        """Whether a tuner's probe is running, or something else that a hook has started on the Trainer."""
        return self._depth > 0

    @property
    def is_over(self) -> bool:
        with patched(fit_loop, "rank_zero_info", lambda message: None):  # It would say why, each time that it is asked.
            return bool(self._fit_loop.done)

    def counters(self) -> dict[str, Any]:
        return dict(self._trainer._checkpoint_connector._get_loops_state_dict())

    def running_sums(self) -> dict[str, Any]:
        """What `self.log` has gathered so far in this epoch."""
        return saved_results(self._epoch_loop._results)

    def restore_running_sums(self, sums: Mapping[str, Any]) -> None:
        restore_results(self._epoch_loop._results, sums, self._trainer)

    def reenter_epoch(self, position: int) -> None:
        """Resume an epoch at a batch. Its start hooks run again, for whatever they set that is not saved."""
        call._call_callback_hooks(self._trainer, "on_train_epoch_start")
        call._call_lightning_module_hook(self._trainer, "on_train_epoch_start")
        self._entry = position
        self._trainer._logger_connector._first_loop_iter = False  # Otherwise the next `self.log` clears the sums.

    @contextmanager
    def in_epoch(self, epoch: int) -> Iterator[None]:
        """The loaders that a resume builds stand for those of an earlier epoch, and may depend on `current_epoch`."""
        progress = self._fit_loop.epoch_progress.current
        before = progress.processed, progress.completed
        progress.processed = progress.completed = epoch
        try:
            yield
        finally:
            progress.processed, progress.completed = before

    def set_reload_epoch(self, split: str, epoch: int) -> None:
        """The one in which the loaders in use count as built."""
        if split == "train":
            self._fit_loop._last_train_dl_reload_epoch = epoch
        else:
            self._epoch_loop.val_loop._last_val_dl_reload_epoch = epoch

    @contextmanager
    def reporting_to(self, moments: Moments) -> Iterator[None]:
        """Around `trainer.fit`, or its `_run`."""
        trainer, fit, epoch = self._trainer, self._fit_loop, self._epoch_loop
        connector = trainer._checkpoint_connector
        handlers: list[Handler] = [
            (trainer._data_connector, "prepare_data", self._prepare_data),
            (connector, "_restore_modules_and_callbacks", self._restore_modules_and_callbacks),
            (connector, "restore_training_state", self._restore_training_state),
            (trainer, "_run_sanity_check", self._run_sanity_check),
            (fit, "skip", lambda moments, stock: not moments.is_resumed and stock()),  # `on_train_end` may be left.
            (fit, "setup_data", self._setup_training_data),
            (epoch.val_loop, "setup_data", self._setup_validation_data),
            (fit, "on_run_start", lambda moments, stock: (stock(), moments.after_start_hooks())),
            (fit, "on_advance_start", self._start_epoch),
            (epoch, "reset", self._reset_epoch),
            (epoch, "on_run_start", self._start_batches),
            (epoch, "on_advance_end", self._end_batch),
            (fit, "on_advance_end", lambda moments, stock: (stock(), moments.epoch_done())),
            (fit, "on_run_end", lambda moments, stock: (stock(), moments.training_done())),
        ]
        with ExitStack() as undo:
            undo.enter_context(self.intercepting((x, name, partial(handler, moments)) for x, name, handler in handlers))
            undo.enter_context(intercepted(fit, "run", self._run_fit_loop))
            undo.enter_context(intercepted(connector, "restore", self._nested))
            undo.enter_context(intercepted(trainer, "_run_stage", self._run_stage))
            for name in ("_validate_impl", "_test_impl", "_predict_impl"):
                undo.enter_context(intercepted(trainer, name, self._nested))
            yield

    @contextmanager
    def intercepting(self, handlers: Iterable[Handler]) -> Iterator[None]:
        """In the fit itself. A run that is nested in it gets the stock methods."""
        with ExitStack() as undo:
            for thing, name, handler in handlers:
                undo.enter_context(intercepted(thing, name, partial(self._unless_nested, handler)))
            yield

    def _unless_nested(self, handler: Callable[..., Any], stock: Any, *given: Any, **named: Any) -> Any:
        return stock(*given, **named) if self._depth else handler(stock, *given, **named)

    @contextmanager
    def nested(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def _nested(self, stock: Any, *given: Any, **named: Any) -> Any:
        with self.nested():
            return stock(*given, **named)

    def _run_stage(self, stock: Any) -> Any:
        self._is_awaited = not self._depth
        return stock()

    def _run_fit_loop(self, stock: Any) -> None:
        """Any run of it but the one that the Trainer itself starts is a tuner's probe."""
        is_awaited, self._is_awaited = self._is_awaited, False
        stock() if is_awaited else self._nested(stock)

    def _prepare_data(self, moments: Moments, stock: Any) -> None:
        stock()
        moments.before_setup()

    def _restore_modules_and_callbacks(self, moments: Moments, stock: Any, path: Any = None, *more: Any) -> None:
        stock(None if moments.is_resumed else path, *more)
        moments.before_optimizers()

    def _restore_training_state(self, moments: Moments, stock: Any) -> None:
        stock()
        if moments.is_resumed:  # The fit loop's own setter would turn `restarting` on again, given `max_steps`.
            epoch = self._epoch_loop
            for loop in (
                self._fit_loop,
                epoch,
                epoch.val_loop,
                epoch.automatic_optimization,
                epoch.manual_optimization,
            ):
                loop.on_iteration_done()
        moments.after_optimizers()

    def _run_sanity_check(self, moments: Moments, stock: Any) -> None:
        """A resume skips the check, but may still request its loaders here, before the training loaders."""
        if not moments.is_resumed:
            stock()
        elif self._trainer.num_sanity_val_steps and moments.had_validation_loaders_first():
            with patched(self._trainer.state, "stage", RunningStage.VALIDATING):
                self._epoch_loop.val_loop.setup_data()

    def _setup_training_data(self, moments: Moments, stock: Any) -> None:
        if self._fit_loop._combined_loader is None or self._fit_loop._should_reload_train_dl:
            with moments.requesting_loaders("train"):
                stock()

    def _setup_validation_data(self, moments: Moments, stock: Any) -> None:
        loop = self._epoch_loop.val_loop
        if loop._combined_loader is None or loop._should_reload_val_dl:
            with moments.requesting_loaders("val"):
                stock()

    def _start_epoch(self, moments: Moments, stock: Any) -> None:
        if self._entry is None:
            self._fit_loop.setup_data()
            with moments.starting_epoch():
                stock()

    def _reset_epoch(self, moments: Moments, stock: Any) -> None:
        position, self._entry = self._entry, None
        if position is None:
            return stock()  # type: ignore[no-any-return]
        progress = self._epoch_loop.batch_progress.current
        progress.ready = progress.started = progress.processed = progress.completed = position

    def _start_batches(self, moments: Moments, stock: Any, fetcher: Any) -> None:
        with moments.starting_batches():
            stock(fetcher)

    def _end_batch(self, moments: Moments, stock: Any, fetcher: Any) -> None:
        steps = self._epoch_loop._batches_that_stepped
        stock(fetcher)
        if self._epoch_loop._batches_that_stepped > steps and not self._epoch_loop.done:
            moments.step_done()
