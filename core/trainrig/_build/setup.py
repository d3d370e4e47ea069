"""One stage, put together: module, data, optimizer and the Trainer that runs them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    BatchSizeFinder,
    DeviceStatsMonitor,
    LearningRateMonitor,
    ModelCheckpoint,
)
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.nn.parallel import DistributedDataParallel

from trainrig._base.errors import ConfigError
from trainrig._base.terminal import notice
from trainrig._build.base_weights import TRUE_PRECISIONS
from trainrig._build.construct import build
from trainrig._build.counting import masked
from trainrig._build.feeding import StageData
from trainrig._build.model import prepared_model
from trainrig._build.modes import (
    TRAINING_WEIGHTS,
    LayerModes,
    optimizers_in_eval_mode,
    switchable,
)
from trainrig._build.objects import RunObjects
from trainrig._build.optimizer import build_optimizer, optimizer_slot
from trainrig._build.plain import PlainModule
from trainrig._build.rates import scale_rates, scale_scheduler
from trainrig._build.trainer import make_trainer
from trainrig._build.weighting import StepWeights
from trainrig._checkpoints import users_files
from trainrig._config.plan.plan import Plan, StagePlan
from trainrig._config.plan.slots import Slot
from trainrig._data.global_batch import GlobalBatch
from trainrig._folder.heartbeat import stall_timer_paused
from trainrig._lightning import messages, patches
from trainrig._lightning.batch_counts import BatchCounts
from trainrig._lightning.interception import intercepted
from trainrig._lightning.observer import Observer
from trainrig._lightning.step import Step
from trainrig._lightning.trainer import keyboard_interrupt_kept
from trainrig._lightning.turns import Turns
from trainrig._ranks.metrics import MetricPool, metrics_in
from trainrig._ranks.wrappers import sync_buffers, without_wrapper
from trainrig._registry.contracts import FinishesEvaluation, RunInfo, StageChanges
from trainrig._state.compiled import wrappers_off
from trainrig._state.randomness import derive, seed_everything, undisturbed
from trainrig._state.stripped import apply_masks
from trainrig._trainer.reporting.silent import SilentLogger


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
        first_processes: int | None = None,
        first_size: int | None = None,
        is_divided: bool = False,
    ) -> None:
        """`forced` has Trainer arguments that win over the config's. `steps_before` are those of earlier stages."""
        self.objects, self.stage, self.run, self.hardware = objects, stage, run, objects.hardware
        self.world, self.epochs_before = objects.hardware.world, epochs_before
        self.module, self.callbacks = objects.module(stage), callbacks
        self.data_module = objects.data_module(stage)
        plan = objects.plan
        self.data = StageData(
            stage,
            run,
            plan.roots,
            self.hardware,
            objects.model,
            changes.batch_size,
            objects.first_states,
            objects.kept_splits,
        )
        self.data.epochs_before, self.sharers = epochs_before, self.hardware.sharers
        self.global_batch = GlobalBatch(
            asked=stage.keys.global_batch_size,
            accumulate=changes.accumulate or stage.keys.accumulate,
            first_processes=first_processes or self.sharers.size,
            processes=self.sharers.size,
            can_accumulate=self.module.automatic_optimization,
            first_size=None if changes.batch_size or stage.keys.data.batch_size else first_size,
            is_known_divided=is_divided,
            weighs_batches_alike=not isinstance(self.module, PlainModule),
        )
        self.accumulate = self.global_batch.guess(changes.batch_size or stage.keys.data.batch_size)
        self.turns: Turns | None = None
        self.trainer = make_trainer(
            self,
            plan,
            stage,
            self.hardware,
            run,
            accumulate=self.global_batch.accumulate,
            steps_before=steps_before,
            callbacks=callbacks,
            loggers=loggers,
            forced=forced or {},
        )
        self.trainer.saving = self.saving
        self._batch_counts = BatchCounts(self.trainer)
        self.global_batch = self.data.global_batch = replace(self.global_batch, limit=self._batch_counts.limit)
        self.step_weights = StepWeights(self.trainer, self.world) if isinstance(self.module, PlainModule) else None
        self.changes, self._load_weights = changes, load_weights
        self._spare_logger = spare_logger or SilentLogger(run)
        self._undo, self._lent_optimizer = ExitStack(), ExitStack()
        self._compiled_before = ExitStack()
        self._metric_pool: MetricPool | None = None
        self._wrapper: DistributedDataParallel | None = None
        self._modes = LayerModes(self.module, ())
        self._built_groups: list[list[dict[str, Any]]] = []

    @property
    def batch_size(self) -> int | None:
        return self.data.batch_size or getattr(self.data.feeds_of("train")[0], "batch_size", None)

    def fit(self, observer: Observer) -> None:
        train = self.objects.loader(self.stage, "train") if "train" in self.stage.splits else None
        val, self.data.given_loader = self.validation_loaders(), train
        noting_groups = intercepted(self.trainer.strategy, "setup_optimizers", self._set_optimizers_up)
        with self.running(observer), self._lent_optimizer, noting_groups:
            self._undo.enter_context(self._batch_counts)
            if self.global_batch.asked or self.global_batch.is_resized:
                self._batch_counts.accumulate(self.accumulate)
            if self.hardware.takes_turns:
                self._take_turns()
            if slot := optimizer_slot(self.objects.plan, self.stage, self.module):
                self._lend_optimizer(slot)
            self.trainer.fit(self.module, train, val, self.data_module)

    def _take_turns(self) -> None:
        self.turns = Turns(self.trainer)
        self.data.loads = self.turns.loads
        if isinstance(self.module, PlainModule):
            self._undo.enter_context(patches.patched(self.module, "_world", self.sharers))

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
            if isinstance(self.module, PlainModule):
                self._prepare_plain(self.module)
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
        self._undo.enter_context(self._compiled_before)
        self._compiled_before.enter_context(wrappers_off(self.module, stays=self.objects.initial_module_state.has))
        ours = (self.run.folder / "checkpoints").resolve()
        for index, callback in enumerate(self.trainer.callbacks):
            is_after_average = any(map(patches.swaps_weights, self.trainer.callbacks[:index]))
            if is_after_average and patches.saves_pruned_weights(callback) and self.trainer.state.fn == "fit":
                message = "ModelPruning would save other weights than the average that is validated."
                raise self.stage.error(f"{message} Give it make_pruning_permanent: false.", "callbacks")
            if isinstance(callback, ModelCheckpoint):
                callback.dirpath = callback.dirpath or str(self.run.folder / users_files.FOLDER / self.stage.name)
                if Path(callback.dirpath).resolve() == ours:
                    raise self.stage.error("a ModelCheckpoint needs a dirpath of its own.", "callbacks")
            if isinstance(callback, LearningRateMonitor | DeviceStatsMonitor) and not self.trainer.loggers:
                self.trainer.loggers = [self._spare_logger]
            if isinstance(callback, BatchSizeFinder) and (self.changes.batch_size or self.stage.keys.data.batch_size):
                raise self.stage.error("the BatchSizeFinder sets the batch size. Remove one.", "data", "batch_size")

    def model_ready(self) -> None:
        self._compiled_before.close()
        if (splits := self.objects.kept_splits) and self.trainer.reload_dataloaders_every_n_epochs:
            splits.resume(self.data_module or self.module)
        load_weights, training = partial(self._load_weights, self.module), self.trainer.training
        prepared = prepared_model(self.module, self.objects.plan, self.stage, load_weights, training=training)
        self._modes = LayerModes(self.module, self._undo.enter_context(prepared))

    def optimizers_ready(self) -> None:
        self._lent_optimizer.close()
        # On resume, BaseFinetuning has put saved groups in their place, which would hide a branch's new settings.
        is_regrouped = self.run.resumed_step and any(isinstance(x, BaseFinetuning) for x in self.trainer.callbacks)
        for groups, built in zip(self._parameter_groups(), self._built_groups if is_regrouped else (), strict=False):
            for each, first in zip(groups, built, strict=False):
                each.update({key: value for key, value in first.items() if key not in ("params", "param_names")})
        if (factor := self.changes.lr_scale) == 1:
            return
        for optimizer in self.trainer.optimizers:
            for group in optimizer.param_groups:
                scale_rates(group, factor)
        for config in self.trainer.lr_scheduler_configs:
            scale_scheduler(config.scheduler, factor)

    def requesting_loaders(self, epoch: int) -> AbstractContextManager[None]:
        return self.data.requesting_loaders(epoch)

    def feeds(self, split: str, loaders: Sequence[Any]) -> list[Any]:
        feeds = self.data.feeds(split, loaders)
        if split == "train" and (cut := self.data.cut) and cut.span:
            self.accumulate = cut.accumulate
            self._batch_counts.accumulate(cut.accumulate)
            length = feeds[0].stated_length if len(feeds) == 1 else None
            self._batch_counts.scale_limits(cut.pace, length, is_limited=cut.limit is not None)
        return feeds

    def before_training(self) -> None:
        if not self.trainer.num_training_batches or not self.data.feeds_of("train"):
            raise self.stage.error("there are no training batches.", "data")
        is_first = self.stage.index == self.sharers.rank == 0
        seed_everything(self.run.seed if is_first else derive(self.run.seed, self.stage.index, self.sharers.rank))

    def begin_epoch(self) -> None:
        epoch, every = self.trainer.current_epoch, self.trainer.reload_dataloaders_every_n_epochs
        self.data.begin_epoch(self.epochs_before + epoch, are_reloaded=bool(every) and epoch % every == 0)

    def seek(self, position: int, cycles: bool) -> None:
        whole, is_held = self.global_batch, self.data.cut and self.data.cut.span
        if is_held and self._batch_counts.is_overruled(self.accumulate, may_grow=not whole.asked):
            fix = "Remove one of the two" if whole.asked else f"Resume on {whole.first_processes} process(es)"
            message = f"a hook sets accumulate_grad_batches, so the global batch cannot be held. {fix}."
            raise self.stage.error(message, "global_batch_size")
        for optimizer in switchable(self.trainer.optimizers):
            optimizer.train()
        self.data.seek(self.epochs_before + self.trainer.current_epoch, position, cycles)
        if isinstance(self.module, PlainModule):
            self.module.skips_count = not self.turns and self._are_shares_known(self.module)

    def _are_shares_known(self, module: PlainModule) -> bool:
        """Otherwise the ranks add up their counts, which takes a collective in each step."""
        if self.world.size == 1:
            return module.weight_by in (None, "samples")
        feed, *others = self.data.feeds_of("train")
        may_edit = self.data_module or any(
            is_overridden("on_train_batch_start", each) for each in self.trainer.callbacks
        )
        return not others and feed.knows_weights and module.counter.is_by_samples(() if may_edit else feed.tensors)

    def weighted(self, loss: torch.Tensor, batch: Any) -> torch.Tensor:
        feeds, weights, trainer = self.data.feeds_of("train"), self.step_weights, self.trainer
        position, window = trainer.epoch_loop.batch_idx, trainer.accumulate_grad_batches
        if weights and self.turns:
            count = counts.pop() if (counts := cast(PlainModule, self.module).counts) else 0
            return weights.in_turn(loss, count, self.batch_size or 1, self.turns.strategy)
        if (scale := self.data.scale(position, is_needed=not weights)) != 1:
            loss = loss * scale
        shares = [feed.weight(position) for feed in feeds] if self.data.has_uneven_steps else [1.0]
        if weights and (counts := cast(PlainModule, self.module).counts):
            count, opens, closes = counts.pop(), position % window == 0, Step(trainer).is_closing
            if count is None:
                return weights.summed(loss if all(shares) else masked(loss, 0), window, opens=opens, closes=closes)
            return weights.weighted(loss, count if all(shares) else count * 0, window, opens=opens, closes=closes)
        if not all(shares):
            loss = masked(loss, 0)
        elif len(shares) == 1 and shares[0] != 1:
            loss = loss * shares[0]
        return weights.alone(loss) if weights else loss

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation leaves training's random numbers alone, so that its frequency changes no weight."""
        with undisturbed(self.hardware.device, self.hardware.index), ExitStack() as undo:
            if self.world.size > 1 or self.turns:
                self._wrapper = undo.enter_context(without_wrapper(self.trainer))
                metrics = metrics_in([self.module, *self.trainer.callbacks])
                self._metric_pool = MetricPool(metrics, self.sharers if self.turns else self.world)
                undo.callback(self._metric_pool.close)
            if self.trainer.state.fn == "fit":
                undo.enter_context(self._validating_in_fit())
            yield

    @contextmanager
    def _validating_in_fit(self) -> Iterator[None]:
        optimizers = switchable(self.trainer.optimizers)
        for optimizer in optimizers:
            optimizer.eval()
        is_users = is_overridden("on_validation_model_train", self.module)
        swappers = list(filter(patches.swaps_weights, self.trainer.callbacks))
        with nullcontext() if is_users else self._modes.validating(swappers):
            yield
        for optimizer in optimizers:
            optimizer.train()

    @contextmanager
    def saving(self) -> Iterator[dict[str, Any]]:
        """Gives the model the weights that a checkpoint is to have, and yields the entries to add to that."""
        optimizers = optimizers_in_eval_mode(self.trainer.optimizers, self.module)
        with stall_timer_paused(), self._modes.in_train_mode(), optimizers as weights:
            yield {TRAINING_WEIGHTS: weights} if weights else {}

    def before_evaluation_batches(self) -> None:
        """The start hooks may have swapped in an average of the model, with buffers that each rank has made itself."""
        self._modes.note_eval_mode()
        if self._wrapper and self.trainer.state.fn == "fit":
            sync_buffers(self._wrapper)
            apply_masks(self.module)  # A rank may get no batch.

    def evaluation_batches_done(self) -> None:
        if self.hardware.shards and isinstance(self.trainer.strategy, FinishesEvaluation):
            self.trainer.strategy.on_evaluation_batches_end()
        if self._metric_pool:
            self._metric_pool.open()

    def metric_name(self, name: str, loader_index: int) -> str | None:
        if not (sets := self.stage.validation_sets) or self.trainer.testing:
            return None
        bare = name.removeprefix("val/") if name.startswith("val/") else name.removeprefix("val_")
        return name if sets[loader_index] == "val" else f"{sets[loader_index]}/{bare}"

    def _prepare_plain(self, module: PlainModule) -> None:
        if (dtype := TRUE_PRECISIONS.get(self.trainer.precision)) in (torch.float16, torch.bfloat16):
            self._undo.enter_context(patches.patched(module, "half_dtype", dtype))
            self._undo.enter_context(
                patches.patched(self.trainer.precision_plugin, "convert_input", module.with_half_inputs)
            )

    def _set_optimizers_up(self, stock: Callable[[Any], None], trainer: Any) -> None:
        stock(trainer)
        self._built_groups = self._parameter_groups()

    def _parameter_groups(self) -> list[list[dict[str, Any]]]:
        return [list(each.param_groups) for each in self.trainer.optimizers]

    def _lend_optimizer(self, slot: Slot) -> None:
        if is_overridden("configure_optimizers", self.module):
            notice("The config's optimizer is used, and the LightningModule's configure_optimizers is not.")
        # Lightning's mixed precision refuses to clip the gradients of a fused optimizer, and does not unscale them.
        may_clip = self.trainer.gradient_clip_val or self.module is self.objects.model
        may_fuse = not (may_clip and "mixed" in str(self.trainer.precision)) and self.trainer.scaler is None

        def configure_optimizers() -> torch.optim.Optimizer:
            roots = self.objects.plan.roots
            return build_optimizer(slot, self.stage, self.trainer, self.run, roots, may_fuse)

        self._lent_optimizer.enter_context(patches.with_optimizer(self.module, configure_optimizers))
