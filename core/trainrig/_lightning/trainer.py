"""The Trainer of a config's stage."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NoReturn

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.profilers import Profiler
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.exceptions import _TunerExitException
from torch.utils._pytree import tree_unflatten
from typing_extensions import override

from trainrig._lightning.boundaries import Loops
from trainrig._lightning.observer import GivenCheckpoint, Observer, Setup
from trainrig._lightning.patches import patched, swaps_weights


class ObservedTrainer(Trainer):
    # The Trainer's connectors set these.
    callbacks: list[Callback]
    profiler: Profiler
    log_every_n_steps: int
    reload_dataloaders_every_n_epochs: int
    _val_check_time_interval: float | None

    # `extend` gives these classes of ours.
    fit_loop: Any
    _checkpoint_connector: Any
    _logger_connector: Any

    def __init__(self, setup: Setup, stage_name: str, steps_before: int, **arguments: Any) -> None:
        self.stage_setup, self.stage_name, self.steps_before = setup, stage_name, steps_before
        self.observer = Observer()
        self.engine_checkpoints: Checkpoint | None = None
        """What `checkpoint_callback` shows where the user has no such callback."""
        self.is_in_nested_run = False
        """True while users' code runs the Trainer from within one of its hooks, as the tuners do."""
        self.is_running = False
        self.edit_users_checkpoint: Callable[[dict[str, Any]], None] = lambda checkpoint: None
        self.saving: Callable[[], AbstractContextManager[object]] = nullcontext
        self.uneven_length: Callable[[], int | None] = lambda: None
        """The stage's steps, where its earlier epochs had another length than they have now."""
        super().__init__(**arguments)
        self._loops = Loops(self)

    # What users' code sees.

    @property
    @override
    def train_dataloader(self) -> Any:
        return _shown_loaders(self.fit_loop._combined_loader)

    @property
    @override
    def val_dataloaders(self) -> Any:
        in_fit = self.fit_loop.epoch_loop.val_loop._combined_loader
        return _shown_loaders(self.validate_loop._combined_loader if in_fit is None else in_fit)

    @property
    @override
    def test_dataloaders(self) -> Any:
        return _shown_loaders(self.test_loop._combined_loader)

    @property
    @override
    def predict_dataloaders(self) -> Any:
        return _shown_loaders(self.predict_loop._combined_loader)

    @property
    @override
    def estimated_stepping_batches(self) -> int | float:
        estimate = super().estimated_stepping_batches  # It sets the data up.
        return self.uneven_length() or estimate

    @property
    @override
    def log_dir(self) -> str:
        return super().log_dir or self.default_root_dir

    @property
    @override
    def checkpoint_callbacks(self) -> list[Checkpoint]:
        return super().checkpoint_callbacks or ([self.engine_checkpoints] if self.engine_checkpoints else [])

    # Runs within a run.

    @contextmanager
    def nested_run(self) -> Iterator[None]:
        """Whatever the Trainer does meanwhile is no part of the stage: it is not counted, logged or saved."""
        before = self.observer, self.is_in_nested_run
        self.observer, self.is_in_nested_run = Observer(), True
        try:
            yield
        finally:
            self.observer, self.is_in_nested_run = before

    @override
    def _run(self, model: LightningModule, ckpt_path: Any = None, weights_only: bool | None = None) -> Any:
        if self.is_running:
            with self.nested_run():
                return super()._run(model, ckpt_path, weights_only)
        self.is_running = True
        try:
            return super()._run(model, ckpt_path, weights_only)
        finally:
            self.is_running = False

    @override
    def _run_stage(self) -> Any:
        self.fit_loop.is_awaited = self.training
        return super()._run_stage()

    def leave(self) -> NoReturn:
        """End `fit` here, with the `teardown` hooks and with no `on_exception`."""
        raise _TunerExitException

    # What the engine reads and restores.

    @property
    def epoch_loop(self) -> Any:
        return self.fit_loop.epoch_loop

    @property
    def steps(self) -> int:
        return self._loops.steps

    @property
    def position(self) -> int:
        return self._loops.position

    @property
    def is_over(self) -> bool:
        return self._loops.is_over

    @property
    def is_stopping_early(self) -> bool:
        return bool(self.fit_loop.stops_early)

    @property
    def known_directions(self) -> Mapping[str, bool | None]:
        """`higher_is_better` for each name that was logged. None unless a torchmetrics Metric has said it."""
        return self._logger_connector.directions or {}

    def stop_regardless(self, *, validates: bool) -> None:
        """Unlike `should_stop` alone, this does not wait for `min_epochs` and `min_steps`."""
        self.should_stop, self.fit_loop.min_epochs, self.epoch_loop.min_steps = True, None, None
        self.epoch_loop.validates_at_stop = validates

    def load_from(self, checkpoint: GivenCheckpoint | None) -> None:
        self._checkpoint_connector.given = checkpoint

    def count_as_after_fit(self, checkpoint: Mapping[str, Any]) -> None:
        """Give an evaluation the `current_epoch` and `global_step` of the training that wrote a checkpoint."""
        if counters := checkpoint.get("loops", {}).get("fit_loop"):
            self.fit_loop.load_state_dict(counters)

    @override
    def save_checkpoint(self, filepath: Any, weights_only: bool | None = None, storage_options: Any = None) -> None:
        """Only users' code calls this, such as a ModelCheckpoint."""
        dump = self._checkpoint_connector.dump_checkpoint

        def edited(weights_only: bool | None = None) -> dict[str, Any]:
            checkpoint: dict[str, Any] = dump(weights_only)
            # Lightning leaves the callbacks out of such a file, and with them the average that was validated.
            if weights_only and any(map(swaps_weights, self.callbacks)):
                checkpoint["state_dict"] = dump(False)["state_dict"]
            self.edit_users_checkpoint(checkpoint)
            return checkpoint

        with self.saving(), patched(self._checkpoint_connector, "dump_checkpoint", edited):
            super().save_checkpoint(filepath, weights_only, storage_options)


@contextmanager
def keyboard_interrupt_kept() -> Iterator[None]:
    """Lightning turns Ctrl-C into `sys.exit(1)`."""
    try:
        yield
    except SystemExit as error:
        if isinstance(error.__context__, KeyboardInterrupt):
            raise error.__context__ from None
        raise


def _shown_loaders(combined: CombinedLoader | None) -> Any:
    """The real loaders behind the feeds, in the structure in which the user gave them."""
    if combined is None:
        return None
    return tree_unflatten([getattr(feed, "user_loader", feed) for feed in combined.flattened], combined._spec)
