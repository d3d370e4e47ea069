"""What a stage starts from: its own checkpoint, the stage before it, a file, or the model as it was built."""

import copy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer

from trainrig._build.base_weights import Digest, differing, digests_of, filled, left_out_of
from trainrig._build.model import frozen
from trainrig._build.objects import RunObjects
from trainrig._build.parameters import is_covered, named_parameters
from trainrig._build.state_dicts import load_state
from trainrig._build.weights import (
    load_checkpoint,
    load_left_out,
    restore_base,
    start_from_file,
    start_from_files,
)
from trainrig._checkpoints.reading import intact_copy
from trainrig._checkpoints.state import StageState, own_state_in
from trainrig._checkpoints.top_k import best_in, kept_in
from trainrig._checkpoints.users_files import follow_move
from trainrig._config.plan.plan import StagePlan
from trainrig._config.record import recorded
from trainrig._folder.record import Best
from trainrig._stages.optimizer_state import load_by_name, optimized_names
from trainrig._state import module_state
from trainrig._state.module_state import users_model
from trainrig._state.optimizers import OptimizerAttributes, first_compound
from trainrig._state.saving import NOTHING, Saved
from trainrig._state.stripped import restore_stripped
from trainrig._trainer.resume import SavedFit


class StageStart:
    def __init__(self, objects: RunObjects, stage: StagePlan, last: Path | None, *, is_model_new: bool) -> None:
        """`last` is the run's newest checkpoint: one of this stage, or the final one of the stage before."""
        self._objects, self._stage, self._last, self._is_model_new = objects, stage, last, is_model_new
        self._checkpoint: dict[str, Any] = objects.store.read(last) if last else {}
        """Its tensors stay on disk until they are used."""
        self._state = own_state_in(self._checkpoint, last) if last else None
        self.resumed = self._state if self._state and self._state.stage == stage.index else None
        """The state to go on from, if the stage has begun before."""
        self._kept_optimizers: StageState | None = None

    def keep_splits(self) -> None:
        """A branch that begins its epoch again has no feeds to take the split from."""
        world = self._objects.hardware.world
        own = self._state.of_rank(world.rank, world.size) if self._state else None
        is_resumed = bool(self.resumed and own and own.feeds)
        self._objects.keep_splits(self._stage, own.draws if own else {}, "fit", is_resumed=is_resumed)

    def saved_fit(self, module: LightningModule, fitted: Callable[[dict[str, Any]], dict[str, Any]]) -> SavedFit | None:
        if self.resumed is None or (last := self._last) is None:
            return None

        def read() -> dict[str, Any]:
            checkpoint = follow_move(self._objects.store.read(last, lazily=False), last.parents[1])
            return filled(fitted(checkpoint), module)

        return SavedFit(last, self.resumed, read)

    def inherited(self) -> Saved | None:
        """The observed state that the stage before has left, for objects that this process has built anew."""
        if self.resumed or self._state is None or not self._is_model_new or not self._stage.index:
            return None
        state = module_state.latest(self._own())
        saved, hidden = state.get(module_state.OBSERVED, NOTHING), state.get(module_state.HIDDEN, {})
        kept = [x for x in saved["entries"] if self._objects.outlives(self._before, self._stage, x["place"][0])]
        observed = {**saved, "entries": kept} if kept else NOTHING
        return {**observed, module_state.HIDDEN: hidden} if kept or hidden else None

    @property
    def best(self) -> Best | None:
        """The best so far, if this stage's scores are to be compared with it."""
        if self._state and (self.resumed or self._scores_compare()):
            return best_in(self._state.ranking)
        return None

    def take_over(self, module: LightningModule, trainer: Trainer) -> None:
        """Before any hook, a new model gets what the stage before left on its own."""
        if self._state is None or self._last is None or not self._is_model_new or not self._stage.index:
            return
        trainer.precision_plugin.convert_module(users_model(module))
        state, modules = module_state.as_validated(self._own()), module_state.modules_of(module, with_loss=False)
        if self.resumed:
            if (names := self._own().get(module_state.FROZEN_AT_START)) is not None:
                module_state.restore_frozen(modules, names)
            return
        # For `setup` hooks that copy them. Layers that those hooks make get theirs in `load_weights`.
        load_state(users_model(module), self._checkpoint["state_dict"])
        module_state.restore_values(
            module, state, self._objects.initial_module_state, self._objects.device, with_loss=False
        )
        module_state.restore_metrics(modules, state)
        with frozen(module, _frozen_by(self._before, module)):
            module_state.restore_modes(modules, state)  # On leaving, the part that the config froze is thawed.
            trained = (name for name, each in module.named_parameters() if each.requires_grad)
            self._objects.initial_module_state.trained.update(trained)

    def load_weights(self, module: LightningModule) -> None:
        objects, stage = self._objects, self._stage
        if self.resumed and self._last:  # Lightning loads them. The run's own checkpoint wins over `start_from`.
            checkpoint = self._checkpoint
            if not self.resumed.strict_loading:
                load_left_out(objects, stage, module, checkpoint)
            if objects.plan.saves_trained_only and not left_out_of(checkpoint):  # `trained_only` has been set since.
                start_from_files(objects, stage, module)
                objects.base = self._digests(module)
            self._restore_base(stage, module, checkpoint)
        elif self._state is None:
            start_from_files(objects, stage, module)
            objects.base = self._digests(module)
        elif stage.weights:
            self._start_later_stage_from_file(module)
        else:
            file = self._handed_over()
            checkpoint = self._checkpoint if file == self._last else objects.store.read(file)
            if self._is_model_new and not self._state.strict_loading:
                load_left_out(objects, self._before, module, checkpoint)
            is_best = stage.keys.start_from == "best"
            if is_best and not self._is_model_new and differing(module, left_out_of(checkpoint)):
                load_state(users_model(module), objects.spare().model.state_dict())  # They were thawed after the best.
            self._restore_base(self._before, module, checkpoint)
            load_checkpoint(objects, stage, module, checkpoint, strict=self._state.strict_loading, loss=self._loss())
            objects.initial_module_state.trained.update(restore_stripped(checkpoint, module, prunes=True))

    def _start_later_stage_from_file(self, module: LightningModule) -> None:
        """What the file does not have stays as the stage before left it."""
        assert self._last is not None
        objects = self._objects
        if self._is_model_new and left_out_of(checkpoint := self._checkpoint):
            self._restore_base(self._before, module, checkpoint)
            load_state(module, checkpoint["state_dict"])
        before = self._digests(module)
        start_from_file(objects, self._stage, module)
        objects.base |= {key: each for key, each in self._digests(module).items() if each != before.get(key)}

    def _restore_base(self, stage: StagePlan, module: LightningModule, checkpoint: Mapping[str, Any]) -> None:
        restore_base(self._objects, stage, module, checkpoint)
        self._objects.base |= left_out_of(checkpoint)

    def _digests(self, module: LightningModule) -> dict[str, Digest]:
        plan = self._objects.plan
        return digests_of(module, plan, _frozen_by(self._stage, module)) if plan.saves_trained_only else {}

    def release(self) -> None:
        """Once training has started, so that the file can be replaced."""
        self._checkpoint = {}

    def carry_optimizer_state(self, trainer: Trainer) -> None:
        if self._stage.keys.keep_optimizer and not self.resumed:
            checkpoint = self._objects.store.read(file := self._handed_over())
            self._kept_optimizers = own_state_in(checkpoint, file)
            load_by_name(trainer, checkpoint["optimizer_states"], self._kept_optimizers.optimized)

    def carry_optimizer_attributes(self, trainer: Trainer, attributes: OptimizerAttributes) -> None:
        """A count fits any parameters. Lists, tensors and inner optimizers may go by the places of the parameters."""
        world, before, self._kept_optimizers = self._objects.hardware.world, self._kept_optimizers, None
        if before is None or not (saved := before.of_rank(world.rank, world.size).optimizers).get("entries"):
            return
        if before.optimized != optimized_names(trainer) and (label := first_compound(saved)):
            message = f"this stage trains other parameters, and {label} is not kept by parameter name. "
            raise self._stage.error(message + "Remove keep_optimizer here, and go on with --resume.", "keep_optimizer")
        attributes.load_state_dict(copy.deepcopy(saved))

    def _own(self) -> Mapping[str, Any]:
        assert self._state is not None
        world = self._objects.hardware.world
        return self._state.of_rank(world.rank, world.size).module

    @property
    def _before(self) -> StagePlan:
        return self._objects.plan.stages[self._stage.index - 1]

    def _handed_over(self) -> Path:
        assert self._state is not None and self._last is not None
        if self._stage.keys.start_from != "best":
            return self._last
        if not (kept := kept_in(self._state.ranking)):
            raise self._stage.error("the stage before has no best checkpoint: its metric was NaN.", "start_from")
        file = self._last.with_name(kept[0].file)
        if sound := intact_copy(self._objects.store, file, file.name):
            return sound
        message = (
            f"the best checkpoint of the stage before, {file}, is damaged or missing. Restore it, or set last here."
        )
        raise self._stage.error(message, "start_from")

    def _loss(self) -> Literal["same", "changed", "another"]:
        if self._is_as_before(("loss",)):
            return "same"
        return "changed" if self._is_as_before(("loss", "name")) else "another"

    def _scores_compare(self) -> bool:
        """Whether this stage's monitored metric means the same as that of the stage before."""
        stage = self._stage
        keys = {"module", "collate", "target_key", "input_keys", *self._before.validation_sets, *stage.validation_sets}
        data = [("trainer", "limit_val_batches"), *(("data", key) for key in keys)]
        is_loss = (stage.keys.checkpoint.monitor or "").partition("/")[2] in ("loss", "perplexity")
        computed_by = [("loss",), ("weight_by",)] if is_loss else [("metrics",)]
        return self._is_as_before(("checkpoint", "monitor"), ("checkpoint", "mode"), *computed_by, *data)

    def _is_as_before(self, *paths: tuple[str, ...]) -> bool:
        def setting(stage: StagePlan, path: tuple[str, ...]) -> Any:
            node = stage.tree.get(*path)
            return node and recorded(node, path)

        return all(setting(self._before, path) == setting(self._stage, path) for path in paths)


def _frozen_by(stage: StagePlan, module: LightningModule) -> set[torch.nn.Parameter]:
    parameters = named_parameters(module, every_name=True).items()
    return {each for name, each in parameters if any(is_covered(name, pattern) for pattern in stage.keys.freeze)}
