"""Gives a model the weights of a `start_from`, or of one of the run's checkpoints."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule

from trainrig._base.errors import ConfigError, listed
from trainrig._base.terminal import notice
from trainrig._build.adapter import adapter_files, load_adapter, refuse_base_weights
from trainrig._build.base_weights import differing, filled, left_out_of
from trainrig._build.loss_state import FIRST_LOSS_STATE, carried_keys
from trainrig._build.objects import RunObjects
from trainrig._build.plain import PlainModule
from trainrig._build.state_dicts import in_layout_of, load_state, under
from trainrig._build.store import build_store, reading_once
from trainrig._build.transformers_layout import transformers_models
from trainrig._checkpoints import pretrained
from trainrig._checkpoints.reading import chosen_file, read_weights, refuse_damaged
from trainrig._checkpoints.state import SECTION
from trainrig._checkpoints.store import CheckpointStore
from trainrig._config.plan.plan import StagePlan
from trainrig._config.runs.start_files import refuse_missing_starts, replaced_starts
from trainrig._folder.checkpoint_choice import choose_checkpoint
from trainrig._folder.folder import run_at
from trainrig._folder.record import StageRecord
from trainrig._folder.storage import local_path
from trainrig._state.compiled import uncompiled, uncompiled_name
from trainrig._state.module_state import users_model
from trainrig._state.stripped import STRIPPED, pruned_like


def start_from_file(objects: RunObjects, stage: StagePlan, module: LightningModule) -> None:
    weights = stage.weights
    assert weights is not None
    refuse_missing_starts([stage])
    try:
        model = users_model(module).get_submodule(weights.into)
    except AttributeError as error:
        raise stage.error(f"{error}.", "start_from", "into") from None
    try:
        store = reading_once(build_store(objects.plan, unsafe=True) if weights.unsafe else objects.store)
        for file in _files_at(local_path(weights.path), model, stage, store):
            _start_from(file, store, objects, stage, module, model)
    except ConfigError as error:
        raise stage.error(str(error), "start_from") from None


def _start_from(
    file: Path,
    store: CheckpointStore,
    objects: RunObjects,
    stage: StagePlan,
    module: LightningModule,
    model: torch.nn.Module,
) -> None:
    """`model` is the part of the module that gets the weights."""
    weights = stage.weights
    assert weights is not None
    checkpoint = read_weights(store, file)
    state = checkpoint["state_dict"]
    state.update(left_out_of(checkpoint))
    is_transformers_file = pretrained.is_transformers_file(file)
    if pretrained.is_adapter(file):
        misfit = load_adapter(model, file, state)
    else:
        # All keys of a Llama with tied weights begin with "model." too.
        if (
            isinstance(module, PlainModule)
            and not (weights.into or is_transformers_file)
            and _is_of_plain_module(state)
        ):
            _load_loss(objects, stage, module, checkpoint, is_same=False)
            state = under("model.", state)
        state = in_layout_of(model, state, is_transformers_file=is_transformers_file)
        misfit = load_state(model, state)
        refuse_base_weights(model, misfit)
    is_any_loaded = len(misfit.unexpected) + len(misfit.misshapen) < len(state)
    if not is_any_loaded or (misfit and weights.strict):
        if is_any_loaded:
            fix = "To load the rest, write start_from: {path: ..., strict: false}."
        elif part := _submodule_that_fits(users_model(module), state):
            fix = f"Its keys are those of {part}, so write start_from: {{path: ..., into: {part}}}."
        else:
            fix = "None of its weights fits."
        raise ConfigError(f"{weights.path} does not fit the model. {misfit} {fix}")
    if misfit:
        notice(f"{weights.path} is loaded in part. {misfit}")


def _submodule_that_fits(model: torch.nn.Module, state: Mapping[str, Any]) -> str | None:
    keys = set(map(uncompiled_name, under("model.", state) if _is_of_plain_module(state) else state))
    with uncompiled(model) as plain:
        same = [name for name, each in plain.named_modules() if keys and each.state_dict().keys() == keys]
        # Their files lack tied weights, and may have a head or a prefix that the part has not.
        pretrained_parts = [
            name
            for name, each in transformers_models(plain).items()
            if in_layout_of(each, state, is_transformers_file=True).keys() >= dict(each.named_parameters()).keys()
        ]
    return next(iter(same or pretrained_parts), None)


def _files_at(path: Path, model: torch.nn.Module, stage: StagePlan, store: CheckpointStore) -> list[Path]:
    if not path.is_dir():
        if path.suffix == ".ckpt" and zipfile.is_zipfile(path):  # `read_weights` checks the other kinds.
            refuse_damaged(store, path)
        return [path]
    file, adapters = pretrained.weights_in(path), adapter_files(model, path)
    if file and not pretrained.is_adapter(file):
        return [file]
    if adapters:
        return adapters
    file, _ = chosen_file(store, choose_checkpoint(run_at(path), None))
    notice(f"Stage {stage.name} starts from the weights in {file}")
    return [file]


def start_from_files(objects: RunObjects, stage: StagePlan, module: LightningModule) -> bool:
    """Those of all stages up to this one, in their order. False if there are none."""
    stages = [each for each in objects.plan.stages[: stage.index + 1] if each.weights]
    for each in stages:
        start_from_file(objects, each, module)
    return bool(stages)


def restore_base(objects: RunObjects, stage: StagePlan, module: LightningModule, checkpoint: Mapping[str, Any]) -> None:
    """Give a model what `trained_only` has left out of a stage's checkpoint. Load the checkpoint afterwards."""
    digests = left_out_of(checkpoint)
    different = differing(module, digests)
    if different and start_from_files(objects, stage, module):
        different = differing(module, digests)
    if different:
        names = [key.removeprefix("model.") for key in different] if isinstance(module, PlainModule) else different
        raise ConfigError(
            f"the checkpoint has only what was trained (checkpoint.trained_only), and the config now builds other base "
            f"weights than it was trained on: {listed(names, 3)}. Put back the files, the revision and the code that "
            "the run began with, for the model and for any start_from."
        )


def load_checkpoint(
    objects: RunObjects,
    stage: StagePlan,
    module: LightningModule,
    checkpoint: dict[str, Any],
    *,
    strict: bool,
    loss: Literal["same", "changed", "another"],
) -> None:
    """Load the weights of one of this run's checkpoints. `loss` compares the stage's with the one that was saved."""
    checkpoint = filled(checkpoint, module)
    try:
        module.on_load_checkpoint(checkpoint)
    except KeyError as error:
        if checkpoint.keys() != {"state_dict"}:
            raise
        raise ConfigError(
            f"the file has only weights, and the model's on_load_checkpoint needs {error} too. Use a .ckpt file, or "
            "have the hook do without that key."
        ) from error
    state = checkpoint["state_dict"]
    if isinstance(module, PlainModule) and _is_of_plain_module(state):
        if loss != "another":
            _load_loss(objects, stage, module, checkpoint, is_same=loss == "same")
        state = under("model.", state)
    misfit = load_state(users_model(module), state)
    if misfit.misshapen or (misfit and strict and module.strict_loading):
        raise ConfigError(f"the checkpoint does not fit the model. {misfit}")


def load_left_out(
    objects: RunObjects,
    stage: StagePlan,
    module: LightningModule,
    checkpoint: Mapping[str, Any],
    lost_start: str | None = None,
) -> None:
    """A hook has left weights out of a checkpoint. Give a new model those that the run started from."""
    saved = {*pruned_like(module, checkpoint["state_dict"]), *checkpoint.get(STRIPPED, {}), *left_out_of(checkpoint)}
    saved = set(map(uncompiled_name, saved))
    left_out = [key for key in module.state_dict() if uncompiled_name(key) not in saved]
    if not left_out:
        return
    if lost_start:  # The constructor's weights would take their place, and the run never used those.
        raise ConfigError(
            f"the checkpoint leaves out {listed(left_out, 3)}, and {lost_start}, which the run started from, is gone. "
            "Put it back, or add start_from=PATH with its new place."
        )
    begun = [StageRecord(**each) for each in checkpoint.get(SECTION, {}).get("stages", [])]
    if replaced := replaced_starts(objects.plan, begun[: stage.index + 1]):
        raise ConfigError(
            f"the checkpoint leaves out {listed(left_out, 3)}, and {replaced[0]} has other weights than the run "
            "started from. Put those back, or add start_from=PATH with their new place."
        )
    source = "start_from" if start_from_files(objects, stage, module) else "the model's constructor"
    is_sure = not stage.index or STRIPPED in checkpoint
    caveat = "" if is_sure else " If trainrig 0.2 trained them in an earlier stage, that is lost."
    notice(f"The checkpoint leaves out {listed(left_out, 3)}, so those come from {source}.{caveat}")


def _is_of_plain_module(state: Mapping[str, Any]) -> bool:
    return all(str(key).startswith(("model.", "loss.")) for key in state)


def _load_loss(
    objects: RunObjects, stage: StagePlan, module: PlainModule, checkpoint: Mapping[str, Any], *, is_same: bool
) -> None:
    saved, loss = under("loss.", checkpoint["state_dict"]), module.loss
    if not saved or not isinstance(loss, torch.nn.Module):
        return
    if is_same:
        misfit = load_state(loss, saved)
    else:
        first = checkpoint.get(FIRST_LOSS_STATE)
        keys = carried_keys(loss, module.first_loss_state, first, lambda: objects.redrawn_loss(stage))
        misfit = load_state(loss, loss.state_dict() | {key: value for key, value in saved.items() if key in keys})
    if misfit:
        notice(f"Part of the loss starts afresh, because its saved state does not fit. {misfit}")
