"""One stage, put together: module, data, optimizer and the Trainer that runs them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import BatchSizeFinder, DeviceStatsMonitor, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.nn.parallel import DistributedDataParallel

from trainrig._build.base_weights import filled
from trainrig._build.construct import build
from trainrig._build.feeding import StageData
from trainrig._build.loggers import SilentLogger
from trainrig._build.misfit import misfit_explained
from trainrig._build.model import prepared_model
from trainrig._build.objects import RunObjects
from trainrig._build.optimizer import build_optimizer, optimizer_slot, scale_rates
from trainrig._build.parameters import Patterns, named_parameters
from trainrig._build.plain import PlainModule
from trainrig._build.stripped import pruned_like, restore_stripped
from trainrig._build.trainer import make_trainer
from trainrig._build.weighting import StepWeights
from trainrig._checkpoints import users_files
from trainrig._data.randomness import derive, seed_everything, undisturbed
from trainrig._distributed.metrics import MetricPool, metrics_in
from trainrig._distributed.ranks import sync_buffers, without_wrapper
from trainrig._errors import ConfigError, listed
from trainrig._lightning import messages, patches
from trainrig._lightning.observer import Observer
from trainrig._lightning.step import Step
from trainrig._lightning.trainer import keyboard_interrupt_kept
from trainrig._plan.plan import Plan, StagePlan
from trainrig._plan.slots import Slot
from trainrig._registry.contracts import RunInfo, StageChanges
from trainrig._terminal import notice


def build_callbacks(plan: Plan, stage: StagePlan, run: RunInfo) -> list[Callback]:
    return [build(slot, plan.roots, run=lambda: run) for slot in stage.callbacks]


class StageSetup:
    """Answers the Trainer's calls for a stage's objects, and writes nothing. An `Observer` does the rest."""

    def __init__(
        self,
        objects: RunObjects,
        stage: StagePlan,
        run: RunInfo,
        changes: StageChanges,
        *,
        load_weights: Callable[[LightningModule], None] = lambda module: None,
        callbacks: Sequence[Callback] = (),
        loggers: Sequence[Logger] = (),
        spare_logger: Logger | None = None,
        forced: dict[str, Any] | None = None,
        steps_before: int = 0,
        epochs_before: int = 0,
    ) -> None:
        """`forced` has Trainer arguments that win over the config's. `steps_before` are those of earlier stages."""
        self.objects, self.stage, self.run, self.hardware = objects, stage, run, objects.hardware
        self.world, self.epochs_before = objects.hardware.world, epochs_before
        self.accumulate = changes.accumulate or stage.keys.accumulate
        self.module, self.callbacks = objects.module(stage), callbacks
        self.data_module = objects.data_module(stage)
        plan = objects.plan
        self.data = StageData(stage, run, plan.roots, self.hardware, changes.batch_size, objects.first_states)
        self.trainer = make_trainer(
            self,
            plan,
            stage,
            self.hardware,
            run,
            accumulate=self.accumulate,
            steps_before=steps_before,
            callbacks=callbacks,
            loggers=loggers,
            forced=forced or {},
        )
        self.step_weights = StepWeights(self.trainer, self.world) if isinstance(self.module, PlainModule) else None
        self._changes, self._load_weights = changes, load_weights
        self._spare_logger = spare_logger or SilentLogger(run)
        self._undo, self._lent_optimizer = ExitStack(), ExitStack()
        self._metric_pool: MetricPool | None = None
        self._wrapper: DistributedDataParallel | None = None
        self._unsynced: dict[str, torch.nn.Parameter] = {}
        """Those that were frozen when the strategy wrapped the model."""

    @property
    def batch_size(self) -> int | None:
        return self.data.batch_size or getattr(self.data.feeds_of("train")[0], "batch_size", None)

    def fit(self, observer: Observer) -> None:
        train = self.objects.loader(self.stage, "train") if "train" in self.stage.splits else None
        val = self.validation_loaders()
        with self.running(observer), self._lent_optimizer:
            if slot := optimizer_slot(self.objects.plan, self.stage, self.module):
                self._lend_optimizer(slot)
            self.trainer.fit(self.module, train, val, self.data_module)

    def validation_loaders(self) -> Any:
        """Those of the config's `data` section, as the Trainer takes them."""
        loaders = [self.objects.loader(self.stage, name) for name in self.stage.validation_sets]
        return loaders[0] if len(loaders) == 1 else loaders or None

    @contextmanager
    def running(self, observer: Observer) -> Iterator[None]:
        """Whatever is done to the user's objects for this stage is undone at its end."""
        self.trainer.observer = observer
        with self._undo, keyboard_interrupt_kept():
            self._undo.callback(self.data.close)
            self._undo.callback(setattr, self.module, "trainer", None)
            self._undo.enter_context(self.data.batch_size_set_on(self.data_module or self.module))
            self._undo.enter_context(patches.with_empty_shares(self.module))
            seed_everything(self.run.seed)
            try:
                yield
            except MisconfigurationException as error:
                raise ConfigError(f"stage {self.stage.name}: {error}") from error
            except ValueError as error:
                if not messages.is_about_val_check_interval(error):
                    raise
                raise self.stage.error(str(error).strip(), "trainer", "val_check_interval") from error

    # The Trainer's calls, in their order.

    def data_prepared(self) -> None:
        seed_everything(self.run.seed)  # `setup` must split the data alike on every rank, stage and resume.
        ours = (self.run.folder / "checkpoints").resolve()
        for callback in self.trainer.callbacks:
            if isinstance(callback, ModelCheckpoint):
                callback.dirpath = callback.dirpath or str(self.run.folder / users_files.FOLDER / self.stage.name)
                if Path(callback.dirpath).resolve() == ours:
                    raise self.stage.error("a ModelCheckpoint needs a dirpath of its own.", "callbacks")
            if isinstance(callback, LearningRateMonitor | DeviceStatsMonitor) and not self.trainer.loggers:
                self.trainer.loggers = [self._spare_logger]
            if isinstance(callback, BatchSizeFinder) and (self._changes.batch_size or self.stage.keys.data.batch_size):
                raise self.stage.error("the BatchSizeFinder sets the batch size. Remove one.", "data", "batch_size")

    def model_ready(self) -> None:
        patterns = self._patterns if self.trainer.training else None
        load_weights = partial(self._load_weights, self.module)
        self._undo.enter_context(prepared_model(self.module, self.objects.plan, self.stage, load_weights, patterns))

    @contextmanager
    def restoring_weights(self, checkpoint: dict[str, Any], *, is_final: bool) -> Iterator[None]:
        checkpoint["state_dict"] = pruned_like(self.module, filled(checkpoint, self.module)["state_dict"])
        with misfit_explained(self.module, checkpoint["state_dict"]):
            yield
        restore_stripped(checkpoint, self.module, prunes=is_final)  # `configure_optimizers` expects whole layers.
        if self.hardware.device.name == "cpu" and any(map(patches.draws_lottery_ticket, self.trainer.callbacks)):
            notice(
                "This resume may not be bit-exact: ModelPruning does not save its lottery ticket. If you need none, "
                "give it use_lottery_ticket_hypothesis: false."
            )

    def optimizers_ready(self) -> None:
        self._lent_optimizer.close()
        if self.world.size > 1 and not self.hardware.shards:
            self._unsynced = {
                name: each for name, each in named_parameters(self.module).items() if not each.requires_grad
            }
        if (factor := self._changes.lr_scale) == 1:
            return
        for optimizer in self.trainer.optimizers:
            for group in optimizer.param_groups:
                scale_rates(group, factor)
        for config in self.trainer.lr_scheduler_configs:
            if hasattr(config.scheduler, "base_lrs"):
                config.scheduler.base_lrs = [rate * factor for rate in config.scheduler.base_lrs]

    def requesting_loaders(self, epoch: int) -> AbstractContextManager[None]:
        return self.data.requesting_loaders(epoch)

    def feeds(self, split: str, loaders: Sequence[Any]) -> list[Any]:
        return self.data.feeds(split, loaders)

    def before_training(self) -> None:
        if not self.trainer.num_training_batches or not self.data.feeds_of("train"):
            raise self.stage.error("there are no training batches.", "data")
        is_first = self.stage.index == self.world.rank == 0
        seed_everything(self.run.seed if is_first else derive(self.run.seed, self.stage.index, self.world.rank))

    def begin_epoch(self, *, is_resumed_within: bool) -> None:
        epoch, every = self.trainer.current_epoch, self.trainer.reload_dataloaders_every_n_epochs
        are_reloaded = bool(every) and epoch % every == 0 and not is_resumed_within
        self.data.begin_epoch(self.epochs_before + epoch, are_reloaded=are_reloaded)

    def seek(self, position: int, cycles: bool) -> None:
        if thawed := [name for name, each in self._unsynced.items() if each.requires_grad]:
            notice(
                f"{listed(thawed, 3)} were thawed after DDP had wrapped the model, so each rank trains a copy of its "
                "own, as under the stock Trainer, and a resume is not exact. Thaw between stages, with freeze."
            )
        self.data.seek(self.epochs_before + self.trainer.current_epoch, position, cycles)

    def weighted(self, loss: torch.Tensor, batch: Any) -> torch.Tensor:
        feeds, weights, trainer = self.data.feeds_of("train"), self.step_weights, self.trainer
        position, window = trainer.epoch_loop.batch_idx, trainer.accumulate_grad_batches
        is_known = self.world.size == 1 or (len(feeds) == 1 and feeds[0].knows_weights)
        if weights and not (window == 1 and is_known and self.stage.weight_by in (None, "samples")):
            count = cast(PlainModule, self.module).count(batch)
            return weights.weighted(loss, count, window, opens=position % window == 0, closes=Step(trainer).is_closing)
        if len(feeds) == 1 and (weight := feeds[0].weight(position)) != 1:
            loss = loss * weight
        return weights.alone(loss) if weights else loss

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation leaves training's random numbers alone, so that its frequency changes no weight."""
        with undisturbed(self.hardware.device, self.hardware.index), ExitStack() as undo:
            if self.world.size > 1:
                self._wrapper = undo.enter_context(without_wrapper(self.trainer))
                self._metric_pool = MetricPool(metrics_in([self.module, *self.trainer.callbacks]), self.world)
                undo.callback(self._metric_pool.close)
            yield

    def before_evaluation_batches(self) -> None:
        """The start hooks may have swapped in an average of the model, with buffers that each rank has made itself."""
        if self._wrapper and self.trainer.state.fn == "fit":
            sync_buffers(self._wrapper)

    def evaluation_batches_done(self) -> None:
        if self.hardware.shards and (finish := getattr(self.trainer.strategy, "on_evaluation_batches_end", None)):
            finish()
        if self._metric_pool:
            self._metric_pool.open()

    def metric_name(self, name: str, loader_index: int) -> str | None:
        if not (sets := self.stage.validation_sets) or self.trainer.testing:
            return None
        bare = name.removeprefix("val/") if name.startswith("val/") else name.removeprefix("val_")
        return name if sets[loader_index] == "val" else f"{sets[loader_index]}/{bare}"

    def _patterns(self) -> Patterns:
        return Patterns(self.stage, self.module)

    def _lend_optimizer(self, slot: Slot) -> None:
        if is_overridden("configure_optimizers", self.module):
            notice("The config's optimizer is used, and the LightningModule's configure_optimizers is not.")
        # Lightning's mixed precision refuses to clip the gradients of a fused optimizer, and does not unscale them.
        may_clip = self.trainer.gradient_clip_val or self.module is self.objects.model
        may_fuse = not (may_clip and "mixed" in str(self.trainer.precision)) and self.trainer.scaler is None

        def configure_optimizers() -> torch.optim.Optimizer:
            roots = self.objects.plan.roots
            return build_optimizer(slot, self.stage, self.trainer, self._patterns(), self.run, roots, may_fuse)

        self._lent_optimizer.enter_context(patches.with_optimizer(self.module, configure_optimizers))
