"""Finds how a run's model is called, by starting a step on a real batch and stopping at that call."""

from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden

from trainrig._base.errors import ConfigError
from trainrig._base.signatures import signature
from trainrig._build.hardware import one_cpu
from trainrig._build.loggers import silent_loggers
from trainrig._build.objects import RunObjects
from trainrig._build.plain import PlainModule
from trainrig._build.seq2seq import feeds_decoder, is_encoder_decoder
from trainrig._build.setup import StageSetup
from trainrig._checkpoints.file_store import FileStore
from trainrig._config.plan.plan import Plan
from trainrig._folder.record import read_record
from trainrig._folder.scratch import scratch_folder
from trainrig._lightning.observer import Observer
from trainrig._lightning.patches import patched, without_callbacks
from trainrig._registry.contracts import RunInfo, StageChanges
from trainrig._stages.evaluation.evaluate import has_data
from trainrig._stages.process_state import process_state_kept
from trainrig._state.compiled import uncompiled_name
from trainrig._state.module_state import users_model

Call = tuple[str, tuple[Any, ...], dict[str, Any]]

_STEPS = {"test": "test_step", "val": "validation_step", "train": "training_step"}
_ONE_BATCH = {f"limit_{split}_batches": 1 for split in _STEPS} | {"num_sanity_val_steps": 0, "val_check_interval": None}


class _Called(BaseException):
    """No `except Exception` in a step takes it for a failure."""


def example_call(plan: Plan, folder: Path) -> Call:
    hardware, record = one_cpu(plan), read_record(folder)
    with process_state_kept(plan, hardware), scratch_folder() as scratch:
        objects = RunObjects(plan, hardware, record.seed, FileStore(), throwaway=True)
        run = RunInfo(
            folder=scratch,
            name=record.name,
            version="",
            id=record.id,
            seed=record.seed,
            device=hardware.device,
            purpose="evaluate",
        )
        loggers = silent_loggers(plan, run)
        setup = StageSetup(objects, plan.stages[-1], run, StageChanges(), loggers=loggers, forced=_ONE_BATCH)
        module, calls = setup.module, list[Call]()
        split = next((each for each in ("test", "val") if _can_run(setup, each)), "train")
        step = getattr(module, _STEPS[split])

        def first_step(*args: Any, **kwargs: Any) -> NoReturn:
            if isinstance(module, PlainModule):
                calls.extend(_of_plain_module(module, args[0]))
            else:
                calls.extend(_first_call(module, partial(step, *args, **kwargs)))
            setup.trainer.leave()

        vars(first_step)["__wrapped__"] = step  # Lightning passes what the signature asks for.
        with patched(module, _STEPS[split], first_step), without_callbacks(module):
            _run(setup, split)
    if not calls:
        raise ConfigError(f"{_STEPS[split]} calls no module that has weights, so the model's inputs are not known.")
    part, args, kwargs = calls[0]
    is_forward_unused = part and is_overridden("forward", module) and _accepts(module, args, kwargs)
    part = "" if is_forward_unused else uncompiled_name(part)
    return part, args, _with_decoder_inputs(users_model(module).get_submodule(part), kwargs)


def _can_run(setup: StageSetup, split: str) -> bool:
    return has_data(setup, split) and is_overridden(_STEPS[split], setup.module)


def _run(setup: StageSetup, split: str) -> None:
    if split == "train":
        return setup.fit(Observer())
    loader = setup.objects.loader(setup.stage, split) if split in setup.stage.splits else None
    with setup.running(Observer()):
        if split == "test":
            setup.trainer.test(setup.module, loader, datamodule=setup.data_module, verbose=False)
            return
        if setup.data_module:  # Many make their validation set for `fit` alone.
            setup.data_module.trainer = setup.trainer
            setup.data_module.prepare_data()
            setup.data_module.setup("fit")
        setup.trainer.validate(setup.module, loader, datamodule=setup.data_module, verbose=False)


def _of_plain_module(module: PlainModule, batch: Any) -> list[Call]:
    """Without the target, if the model can do without."""
    module.predicts_test_set = True
    ((_, args, kwargs),) = calls = _first_call(module, partial(module.output_for, batch))
    has_decoder = any(map(is_encoder_decoder, module.model.modules()))
    if _accepts(module.model, args, kwargs) and (not has_decoder or "labels" in kwargs or feeds_decoder(kwargs)):
        return calls
    return _first_call(module, partial(PlainModule.training_step, module, batch))


def _with_decoder_inputs(model: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """In place of the labels, since whoever generates text with an exported graph has none."""
    shifted = getattr(model, "prepare_decoder_input_ids_from_labels", None)
    if shifted is None or kwargs.get("labels") is None or feeds_decoder(kwargs):
        return kwargs
    others = {name: value for name, value in kwargs.items() if name != "labels"}
    return others | {"decoder_input_ids": shifted(labels=kwargs["labels"])}


def _first_call(module: LightningModule, step: partial[Any]) -> list[Call]:
    calls: list[Call] = []

    def note(name: str, /, *args: Any, **kwargs: Any) -> NoReturn:
        calls.append((name, args, kwargs))
        raise _Called

    with ExitStack() as undo, suppress(_Called), torch.no_grad():
        for name, each in users_model(module).named_modules():
            if not name or next(each.parameters(), None) is not None:
                undo.enter_context(patched(each, "forward", partial(note, name)))
        step()
    return calls


def _accepts(model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        signature(model.forward).bind(*args, **kwargs)
    except TypeError:
        return False
    return True
