"""One stage, put together: module, data, optimizer, schedulers and the Trainer that runs them."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.model_helpers import is_overridden

from trainrig._assembly.construct import build, check_optimizer_is_wanted
from trainrig._assembly.loaders import StageData
from trainrig._assembly.monitor import check_after_sanity
from trainrig._assembly.parameters import build_optimizer, scale_rates, training_modes
from trainrig._assembly.plain import PlainModule
from trainrig._assembly.ranks import MetricPool, metrics_in, without_wrapper
from trainrig._assembly.schedules import Length, Schedules
from trainrig._assembly.trainer import make_trainer
from trainrig._assembly.weights import users_model
from trainrig._assembly.workshop import Workshop
from trainrig._data.randomness import derive, seed_everything, undisturbed
from trainrig._errors import ConfigError
from trainrig._lightning.observer import Observer
from trainrig._lightning.trainer import keyboard_interrupt_kept
from trainrig._plan.plan import Plan, StagePlan
from trainrig._plan.slots import Slot, component_slot
from trainrig._registry.contracts import RunInfo, StageChanges
from trainrig._terminal import notice


def build_callbacks(plan: Plan, stage: StagePlan, run: RunInfo) -> list[Callback]:
    return [build(slot, plan.roots, run=lambda: run) for slot in stage.callbacks]


def optimizer_slot(plan: Plan, stage: StagePlan, module: LightningModule) -> Slot | None:
    """None where the LightningModule configures its own."""
    if stage.optimizer:
        check_optimizer_is_wanted(stage.optimizer, module)
    if stage.optimizer or is_overridden("configure_optimizers", module):
        return stage.optimizer
    defaults = [entry for entry in plan.registry.usable("optimizer") if entry.component.default]
    return component_slot(defaults[-1], stage.tree.origin.child("optimizer"))  # A plugin's wins over the core's.


def stage_length(stage: StagePlan, batches: float, accumulate: int, done: tuple[int, int, int] = (0, 0, 0)) -> Length:
    """`done` is the steps, the whole epochs and the batches of this epoch that a resumed stage has behind it."""
    steps, epochs = stage.keys.max_steps, stage.max_epochs
    if math.isinf(batches):
        return Length(steps, epochs, None)
    per_epoch = math.ceil(batches / accumulate)
    surplus = done[0] - done[1] * per_epoch - done[2] // accumulate  # Not 0 if the number of ranks has changed.
    if epochs:
        steps = min(epochs * per_epoch + surplus, steps or epochs * per_epoch + surplus)
    return Length(steps, math.ceil((steps - surplus) / per_epoch) if steps else None, per_epoch)


class Assembly(Observer):
    """Trains or evaluates a stage, and writes nothing. `StageRun` adds what a real run needs."""

    checks_monitors = True

    def __init__(
        self,
        shop: Workshop,
        stage: StagePlan,
        run: RunInfo,
        changes: StageChanges,
        *,
        callbacks: Sequence[Callback] = (),
        loggers: Sequence[Logger] = (),
        forced: dict[str, Any] | None = None,
    ) -> None:
        self.shop, self.plan, self.stage, self.run, self.changes = shop, shop.plan, stage, run, changes
        self.hardware, self.world = shop.hardware, shop.hardware.world
        self.accumulate = changes.accumulate or stage.keys.accumulate
        self.module = shop.module(stage)
        self.data_module = shop.data_module(stage)
        self.data = StageData(stage, run, self.plan.roots, self.hardware, changes.batch_size)
        self.schedules = Schedules(stage, run, self.plan.roots) if stage.schedulers else None
        self.first_epoch = 0
        self.length = Length(None, None, None)
        self.trainer = make_trainer(
            self,
            self.plan,
            stage,
            self.hardware,
            run,
            accumulate=self.accumulate,
            callbacks=[*filter(None, [self.schedules]), *callbacks],
            loggers=loggers or [DummyLogger()],
            forced=forced or {},
        )
        self._undo = ExitStack()
        self._metric_pool: MetricPool | None = None
        self._base_rates: list[float] = []

    def fit(self, checkpoint: Path | None = None) -> None:
        loaders = [self.shop.loader(self.stage, name) for name in self.stage.validation_sets]
        train = self.shop.loader(self.stage, "train") if "train" in self.stage.splits else None
        with self.running():
            if slot := optimizer_slot(self.plan, self.stage, self.module):
                self._lend_optimizer(slot)
            val = loaders[0] if len(loaders) == 1 else loaders or None
            self.trainer.fit(self.module, train, val, self.data_module, checkpoint, weights_only=True)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Whatever is done to the user's objects for this stage is undone at its end."""
        with self._undo, keyboard_interrupt_kept(), warnings.catch_warnings():
            self._undo.callback(self.data.close)
            self._undo.callback(setattr, self.module, "trainer", None)
            self._undo.enter_context(self.data.batch_size_set_on(self.data_module or self.module))
            name = "allow_zero_length_dataloader_with_multiple_devices"
            self._undo.callback(setattr, self.module, name, getattr(self.module, name))
            setattr(self.module, name, True)
            seed_everything(self.run.seed)
            try:
                yield
            except MisconfigurationException as error:
                raise ConfigError(f"stage {self.stage.name}: {error}") from error
            except ValueError as error:
                if not str(error).startswith(" `val_check_interval`"):
                    raise
                raise self.stage.error(str(error).strip(), "trainer", "val_check_interval") from error

    def load_weights(self) -> None:
        """Called once the model has all its layers."""

    def progress_so_far(self) -> tuple[int, int, int]:
        return 0, 0, 0

    def data_prepared(self) -> None:
        seed_everything(self.run.seed)  # `setup` must split the data alike on every rank, stage and resume.
        ours = (self.run.folder / "checkpoints").resolve()
        for callback in self.trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint):
                callback.dirpath = callback.dirpath or str(self.run.folder / "model_checkpoints" / self.stage.name)
                if Path(callback.dirpath).resolve() == ours:
                    raise self.stage.error("a ModelCheckpoint needs a dirpath of its own.", "callbacks")

    def model_ready(self) -> None:
        self.load_weights()
        if isinstance(self.module, PlainModule):  # Its optimizer_zero_grad is ours, and expects accumulation.
            warnings.filterwarnings("ignore", r"When using `Trainer\(accumulate_grad_batches != 1\)` and overriding")
        if self.trainer.training:
            if isinstance(self.module, PlainModule) or all(each.training for each in self.module.modules()):
                warnings.filterwarnings("ignore", r"Found \d+ module\(s\) in eval mode")  # They are our doing.
            self._undo.enter_context(training_modes(self.stage, self.module))
        model, keys = users_model(self.module), self.plan.keys
        if keys.channels_last:
            for tensor in (*model.parameters(), *model.buffers()):
                if tensor.dim() == 4:
                    tensor.data = tensor.data.to(memory_format=torch.channels_last)
        if keys.compile is not False:
            # In place, so that checkpoints keep their keys. A LightningModule's steps may never call `forward`.
            for part in model.children() if model is self.module else [model]:
                if next(part.parameters(), None) is not None:
                    self._undo.enter_context(_compiled(part, keys.compile if isinstance(keys.compile, dict) else {}))

    def optimizers_ready(self) -> None:
        vars(self.module).pop("configure_optimizers", None)
        optimizers, own_schedulers = self.trainer.optimizers, self.trainer.lr_scheduler_configs
        if (factor := self.changes.lr_scale) != 1:
            for group in (group for optimizer in optimizers for group in optimizer.param_groups):
                scale_rates(group, factor)
            for scheduler in (config.scheduler for config in own_schedulers):
                if hasattr(scheduler, "base_lrs"):
                    scheduler.base_lrs = [rate * factor for rate in scheduler.base_lrs]
        if self.schedules:
            if len(optimizers) != 1 or own_schedulers:
                found = "its own schedulers" if own_schedulers else f"{len(optimizers)} optimizers"
                raise self.stage.error(f"the LightningModule configures {found}. Schedule them there.", "schedulers")
            self._base_rates = [group["lr"] for group in optimizers[0].param_groups]

    def loaders(self, split: str, request: Callable[[], CombinedLoader], epoch: int) -> CombinedLoader:
        return self.data.feeds(split, request, epoch)

    def before_training(self) -> None:
        batches = self.trainer.num_training_batches
        if not batches or not self.data.training_feeds:
            raise self.stage.error("there are no training batches.", "data")
        self.length = stage_length(self.stage, batches, self.accumulate, self.progress_so_far())
        if self.schedules:
            self.schedules.attach(self.trainer.optimizers[0], self._base_rates, self.length)
        is_first = self.stage.index == self.world.rank == 0
        seed_everything(self.run.seed if is_first else derive(self.run.seed, self.stage.index, self.world.rank))

    def before_batches(self, position: int, cycles: bool) -> None:
        self.data.seek(self.first_epoch + self.trainer.current_epoch, position, cycles, None)

    def loss_weight(self, position: int) -> float:
        feeds = self.data.training_feeds
        return feeds[0].weight(position) if len(feeds) == 1 else 1.0

    def batch_done(self, stepped: bool, logs: bool) -> None:
        if stepped and self.schedules:
            self.schedules.step()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation leaves training's random numbers alone, so that its frequency changes no weight."""
        with undisturbed(self.hardware.device, self.hardware.index), ExitStack() as undo:
            if self.world.size > 1:
                undo.enter_context(without_wrapper(self.trainer))
                self._metric_pool = MetricPool(metrics_in([self.module, *self.trainer.callbacks]), self.world)
                undo.callback(self._metric_pool.close)
            yield
            if self.trainer.sanity_checking and self.checks_monitors:
                check_after_sanity(self.stage, self.trainer.callback_metrics)

    def evaluation_batches_done(self) -> None:
        if self._metric_pool:
            self._metric_pool.open()

    def metric_name(self, name: str, loader_index: int) -> str | None:
        if not (sets := self.stage.validation_sets) or self.trainer.testing:
            return None
        bare = name.removeprefix("val/") if name.startswith("val/") else name.removeprefix("val_")
        return name if sets[loader_index] == "val" else f"{sets[loader_index]}/{bare}"

    def _lend_optimizer(self, slot: Slot) -> None:
        if is_overridden("configure_optimizers", self.module):
            notice("The config's optimizer is used, and the LightningModule's configure_optimizers is not.")
        # Lightning's mixed precision refuses to clip the gradients of a fused optimizer.
        may_clip = self.trainer.gradient_clip_val or self.module is self.shop.model
        may_fuse = not (may_clip and "mixed" in str(self.trainer.precision))

        def configure_optimizers() -> torch.optim.Optimizer:
            return build_optimizer(slot, self.stage, self.module, self.run, self.plan.roots, may_fuse)

        vars(self.module)["configure_optimizers"] = configure_optimizers
        self._undo.callback(vars(self.module).pop, "configure_optimizers", None)


@contextmanager
def _compiled(module: torch.nn.Module, arguments: dict[str, Any]) -> Iterator[None]:
    before = dict(vars(module))
    module.compile(**arguments)
    added = [name for name, value in vars(module).items() if before.get(name) is not value and callable(value)]
    try:
        yield
    finally:
        for name in added:
            delattr(module, name)
