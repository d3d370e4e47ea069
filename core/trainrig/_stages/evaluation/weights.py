"""The weights that an evaluation is about, with the stage whose loss, metrics and data belong to them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule

from trainrig._base.errors import ConfigError, listed
from trainrig._base.signatures import signature
from trainrig._base.terminal import notice
from trainrig._build.base_weights import TRUE_PRECISIONS, left_out_of
from trainrig._build.loss_state import FIRST_LOSS_STATE
from trainrig._build.objects import RunObjects
from trainrig._build.precision import widen_trained_weights
from trainrig._build.store import reading_once
from trainrig._build.weights import load_checkpoint, load_left_out, restore_base, start_from_file
from trainrig._checkpoints import users_files
from trainrig._checkpoints.reading import chosen_file, read_weights, refuse_damaged
from trainrig._checkpoints.state import StageState, own_state_in, state_in, unpickled
from trainrig._checkpoints.store import LAST, CheckpointStore
from trainrig._config.plan.plan import Plan, StagePlan
from trainrig._config.runs.evaluation_plan import is_override, lost_start_files, refuse_overrides_of_other_stages
from trainrig._folder.checkpoint_choice import Choice
from trainrig._folder.record import RunRecord, read_record
from trainrig._registry.contracts import StageChanges
from trainrig._state import module_state
from trainrig._state.compiled import uncompiled_name
from trainrig._state.module_state import users_model
from trainrig._state.randomness import seed_everything
from trainrig._state.restoring import Rules, restore_outline
from trainrig._state.saving import NOTHING
from trainrig._state.stripped import restore_stripped


@dataclass(frozen=True)
class Weights:
    stage: StagePlan
    checkpoint: dict[str, Any] | None = None
    """None for the weights that the stage would start training from."""
    file: Path | None = None
    state: StageState | None = None
    lost_start: str | None = None
    """A `start_from` of the run's that is gone."""
    folder: Path | None = None
    is_own: bool = False
    """Whether the run in that folder has written the checkpoint."""

    @classmethod
    def read(cls, plan: Plan, store: CheckpointStore, folder: Path | None, choice: Choice | None) -> "Weights":
        if folder is None or choice is None:
            return cls(plan.stages[0])
        store = reading_once(store)
        file, lacks_best = chosen_file(store, choice)
        checkpoint = _read(store, file)
        if lacks_best and choice.kind == "best":
            file, checkpoint = _users_best(store, file, checkpoint, folder)
        elif lacks_best and (found := users_files.best_files(checkpoint, folder)):
            how = "--checkpoint best" if len(found) == 1 else "--checkpoint FILE"
            notice(f"These are the last weights. For your ModelCheckpoint's best, {_described(found)}, give {how}.")
        state = state_in(checkpoint, file)
        stage = plan.stages[min(state.stage, len(plan.stages) - 1)] if state else _stage_of(plan, checkpoint, file)
        refuse_overrides_of_other_stages(plan, stage)
        is_own = bool(state and state.run and read_record(folder).is_same_run(state.run))
        if is_own and state and state.script:
            checkpoint = unpickled(checkpoint)
        lost_start = next(iter(lost_start_files(plan, folder, stage)), None)
        return cls(stage, checkpoint, file, state, lost_start, folder, is_own)

    @property
    def moment(self) -> users_files.WrittenAt | None:
        if state := self.state:
            return users_files.WrittenAt(self.stage.name, state.step - state.stages[-1].steps, state.step)
        return users_files.written_at(self.checkpoint or {})

    @property
    def changes(self) -> StageChanges:
        """The batch size that was found for training holds for evaluation, unless the user has just given one."""
        if self.state is None or self._is_overridden("data", "batch_size"):
            return StageChanges()
        return StageChanges(**self.state.stages[-1].changes or {})

    def correct_record(self, record: RunRecord, folder: Path | None) -> None:
        """The seed decides how data are split, and the run's own checkpoint is surer of it than run.json."""
        if folder and self.state and self.state.run and record.is_same_run(self.state.run):
            record.correct(self.state.run, folder)

    def load_outside_trainer(self, objects: RunObjects, module: LightningModule, setup_for: str) -> None:
        """A LightningModule may build layers in hooks, which no Trainer calls here."""
        if isinstance(model := users_model(module), LightningModule):
            checkpoint = self.checkpoint or {"state_dict": {}}
            seed_everything(objects.seed)  # As in training, for layers that the checkpoint has left out.
            saved = {*map(uncompiled_name, checkpoint["state_dict"]), *left_out_of(checkpoint)}
            if saved - set(map(uncompiled_name, model.state_dict())):
                model.setup(setup_for)
            model.configure_model()
            widen_trained_weights(model, objects.plan)
        self.load(objects, module, TRUE_PRECISIONS.get(str(objects.plan.keys.precision)))

    def load(self, objects: RunObjects, module: LightningModule, dtype: torch.dtype | None = None) -> None:
        """The model gets `dtype` first, so that wider weights lose nothing."""
        if self.checkpoint is None:
            if self.stage.weights:
                start_from_file(objects, self.stage, module)
            return
        if self.folder and read_record(self.folder).of_script is not None:
            _refuse_other_arguments(users_model(module), self.checkpoint)
        strict = self.state is None or self.state.strict_loading
        if not (strict and module.strict_loading):
            load_left_out(objects, self.stage, module, self.checkpoint, self.lost_start)
        restore_base(objects, self.stage, module, self.checkpoint)
        if dtype:
            users_model(module).to(dtype)
        # Where the checkpoint says how its loss began, that decides entry by entry.
        is_same = self.state is not None and FIRST_LOSS_STATE not in self.checkpoint and not self._is_overridden("loss")
        load_checkpoint(
            objects, self.stage, module, self.checkpoint, strict=strict, loss="same" if is_same else "changed"
        )
        restore_stripped(self.checkpoint, module, prunes=False)
        if self.state:
            state = module_state.as_validated(self.state.ranks[0].module)
            module_state.restore_values(module, state, objects.initial_module_state, objects.device, with_loss=False)
            self._restore_attributes(objects, state)

    def _restore_attributes(self, objects: RunObjects, state: Mapping[str, Any]) -> None:
        """The model's. What this job's `setup` has derived stays, unless training has changed that."""
        objects.observe_model(self.stage, self.folder)
        objects.watch.look("setup", at_values=True)
        rules = Rules(has_new_settings=True, is_trusted=self.is_own or objects.store.unsafe)
        saved = state.get(module_state.OBSERVED, NOTHING)
        # The hooks that end an epoch may have come between the score and the save.
        scored = state.get(module_state.AS_SCORED) if self.file and self.file.name != LAST else None
        restore_outline(objects.watch, scored or saved, saved, rules)

    def _is_overridden(self, *path: str) -> bool:
        node = self.stage.tree.get(*path)
        return node is not None and any(is_override(each) for _, each in node.walk())


def _refuse_other_arguments(model: torch.nn.Module, checkpoint: Mapping[str, Any]) -> None:
    """A script has built its model itself, and one with other arguments may take the same weights."""
    trained, own = checkpoint.get(LightningModule.CHECKPOINT_HYPER_PARAMS_KEY, {}), getattr(model, "hparams", {})
    names = [name for name in signature(type(model)).parameters if name in trained and name in own]
    if differing := [x for x in names if isinstance(trained[x], int | float | str) and trained[x] != own[x]]:
        settings = " ".join(f"model.args.{name}={trained[name]}" for name in differing)
        raise ConfigError(f"model: the script has trained it with other arguments. Add: {settings}")


def _read(store: CheckpointStore, file: Path) -> dict[str, Any]:
    try:
        return read_weights(store, file)
    except ConfigError:
        checkpoint = users_files.read_for_evaluation(file)  # The config has built the model.
        if checkpoint is None:
            raise
        return checkpoint


def _users_best(
    store: CheckpointStore, last_file: Path, last: dict[str, Any], folder: Path
) -> tuple[Path, dict[str, Any]]:
    found = users_files.best_files(last, folder)
    if len(found) > 1:
        raise ConfigError(f"several ModelCheckpoints have a best file: {_described(found)}. Give one as --checkpoint.")
    if not found:
        files = sorted((folder / users_files.FOLDER).rglob("*.ckpt"))
        others = f", or a file of your ModelCheckpoint's: {listed(files)}" if files else ""
        raise ConfigError(f"{folder} has no best checkpoint: that needs checkpoint.monitor. Use last{others}.")
    ((file, best),) = found.items()
    file = users_files.file_or_spare(file, own_state_in(last, last_file).stages[-1].name, last_file.parent)
    if not file.is_file():
        raise ConfigError(f"your ModelCheckpoint's best file, {file}, is gone. Give its new path as --checkpoint.")
    if file.suffix == ".ckpt":
        refuse_damaged(store, file)
    checkpoint, record = _read(store, file), read_record(folder)
    moment, writer = users_files.written_at(checkpoint), users_files.writer_of(checkpoint)
    if state := state_in(checkpoint, file):
        writer = state.run["id"] if state.run else None
    is_inherited = record.parent and moment and moment.step <= record.parent.step
    is_foreign = writer not in (None, *record.ids) and not is_inherited
    # A run that is training, or was killed, may have found a better score since its last checkpoint.
    is_newer = record.status != "finished" and moment and moment.step > own_state_in(last, last_file).step
    if is_foreign or (best.is_contradicted_by(checkpoint) and not is_newer):
        raise ConfigError(
            f"your ModelCheckpoint's best file, {file}, has been overwritten by another run or step. Restore it, or "
            "give a file as --checkpoint. Runs that share a dirpath need different file names."
        )
    return file, checkpoint


def _described(best_files: dict[Path, users_files.BestFile]) -> str:
    return listed(f"{file} (by {best.monitor})" for file, best in best_files.items())


def _stage_of(plan: Plan, checkpoint: dict[str, Any], file: Path) -> StagePlan:
    """For a file that the engine did not write. One that has no mark may still lie in its stage's folder."""
    mark = users_files.written_at(checkpoint)
    names = [mark.stage] if mark else [each.name for each in file.parents if each.parent.name == users_files.FOLDER]
    for stage in plan.stages:
        if stage.name in names:
            return stage
    last = plan.stages[-1]
    if len(plan.stages) > 1:
        notice(f"{file} does not say which stage of this run wrote it, so it gets the loss and data of {last.name}.")
    return last
