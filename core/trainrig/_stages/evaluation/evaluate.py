"""What `validate`, `test`, `predict` and `load_model` do on each rank."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelPruning
from lightning.pytorch.utilities.model_helpers import is_overridden

from trainrig._base.terminal import notice, say
from trainrig._build.hardware import Hardware, one_cpu
from trainrig._build.loggers import build_loggers, silent_loggers
from trainrig._build.objects import RunObjects
from trainrig._build.plain import PlainModule
from trainrig._build.setup import StageSetup, build_callbacks
from trainrig._build.store import build_store
from trainrig._build.targets import check_targets
from trainrig._checkpoints.top_k import TopK
from trainrig._checkpoints.view import RunCheckpoints
from trainrig._config.plan.plan import Plan, StagePlan
from trainrig._config.plan.slots import Slot
from trainrig._config.runs.evaluation_plan import evaluation_config, label_of_overrides
from trainrig._config.tree import Live
from trainrig._folder.atomic import nearest_folder
from trainrig._folder.checkpoint_choice import Choice
from trainrig._folder.folder import current_record
from trainrig._folder.history import read_history
from trainrig._folder.record import RunRecord, read_record
from trainrig._folder.scratch import scratch_folder
from trainrig._lightning import messages
from trainrig._lightning.observer import GivenCheckpoint
from trainrig._lightning.patches import swaps_weights
from trainrig._registry.contracts import RunInfo
from trainrig._stages.evaluation.collected import Batch, Batches
from trainrig._stages.evaluation.columns import Columns
from trainrig._stages.evaluation.output import whole, write_predictions
from trainrig._stages.evaluation.predictions import Predictions, per_sample_required
from trainrig._stages.evaluation.spool import Spool
from trainrig._stages.evaluation.watcher import Watcher
from trainrig._stages.evaluation.weights import Weights
from trainrig._stages.process_state import process_state_kept
from trainrig._stages.resume_point import new_record
from trainrig._state.module_state import users_model
from trainrig._trainer.reporting.loggers import Loggers


def validate(plan: Plan, hardware: Hardware, *, folder: Path | None, choice: Choice | None) -> dict[str, float]:
    """With no folder and no checkpoint, it measures the weights that the config would start training from."""
    with _evaluation(plan, hardware, folder, choice, "validate") as (setup, loggers):
        loaders = setup.validation_loaders() if setup.stage.validation_sets else _loader(setup, "val")
        with closing(Watcher("validate", setup, loggers)) as watcher, setup.running(watcher):
            setup.trainer.validate(setup.module, loaders, datamodule=setup.data_module, verbose=False)
        return {name: float(value) for name, value in setup.trainer.callback_metrics.items()}


def test(plan: Plan, hardware: Hardware, *, folder: Path, choice: Choice) -> dict[str, float]:
    with _evaluation(plan, hardware, folder, choice, "test") as (setup, loggers):
        loader = _loader(setup, "test")
        if label := label_of_overrides(setup.stage):
            loggers.set_apart(f"-{label}")
        with closing(Watcher("test", setup, loggers)) as watcher, setup.running(watcher):
            setup.trainer.test(setup.module, loader, datamodule=setup.data_module, verbose=False)
        return {name: float(value) for name, value in setup.trainer.callback_metrics.items()}


def predict(
    plan: Plan,
    hardware: Hardware,
    *,
    folder: Path,
    choice: Choice,
    output: Path | None,
    keep: Sequence[str],
    probabilities: bool | str,
) -> Any:
    suffix = output.suffix.lower() if output else ".pt"
    with (
        _evaluation(plan, hardware, folder, choice, "predict") as (setup, loggers),
        per_sample_required(),
        ExitStack() as spools,
    ):

        def new_batches() -> Batches:
            if output is None or suffix == ".pt":
                return []
            # The system's temporary folder may lie in memory. Other nodes may lack the output's.
            place = nearest_folder(output) if hardware.world.is_rank_zero else None
            return spools.enter_context(closing(Spool[Batch](place)))

        split = "predict"
        if not has_data(setup, split) and "test" in setup.stage.splits:
            notice("There is no data.predict, so the predictions are for data.test.")
            split = "test"
            if isinstance(setup.module, PlainModule):
                setup.module.predicts_test_set = True
        if keep and isinstance(setup.module, PlainModule):
            setup.module.withhold(keep)
        columns = Columns(setup.module, keep, probabilities, None if suffix in (".pt", ".npy") else suffix)
        loader, predictions = _loader(setup, split), Predictions(setup, loggers, new_batches, columns)
        with closing(predictions), setup.running(predictions):
            setup.trainer.predict(setup.module, loader, setup.data_module, return_predictions=True)
        if output is None:
            return whole(predictions.collected)
        if hardware.world.is_rank_zero:
            write_predictions(predictions.collected, output)
        return output


def load_model(plan: Plan, folder: Path, choice: Choice) -> torch.nn.Module:
    hardware, record = one_cpu(plan), read_record(folder)
    with process_state_kept(plan, hardware):
        store = build_store(plan)
        weights = Weights.read(plan, store, folder, choice)
        weights.correct_record(record, folder)
        objects = RunObjects(plan, hardware, record.seed, store, throwaway=True)
        module = objects.module(weights.stage)
        weights.load_outside_trainer(objects, module, "test")
        return users_model(module).eval()


@contextmanager
def _evaluation(
    plan: Plan, hardware: Hardware, folder: Path | None, choice: Choice | None, job: str
) -> Iterator[tuple[StageSetup, Loggers]]:
    with process_state_kept(plan, hardware), ExitStack() as held:
        warnings.filterwarnings("ignore", messages.NO_MODEL_CHECKPOINT)  # A script's. Only training needs them.
        record = hardware.world.on_rank_zero(lambda: current_record(folder) if folder else new_record(plan, ""))
        store = build_store(plan)
        weights = Weights.read(plan, store, folder, choice)
        weights.correct_record(record, folder)
        stage, file = weights.stage, weights.file
        if file and hardware.world.is_rank_zero:
            say(f"Using {file}" + (f", as of the stage {stage.name}" if len(plan.stages) > 1 else ""), stderr=True)
        check_targets(plan, (plan.model, *filter(None, [plan.strategy]), *stage.slots()))
        place = folder or held.enter_context(scratch_folder())
        run = RunInfo(
            folder=place,
            name=record.name,
            version=folder.name if folder else "",
            id=record.id,
            seed=record.seed,
            device=hardware.device,
            resumed_step=max([record.step, *(row["step"] for row in read_history(place))]),  # Nothing logged is void.
            config=evaluation_config(plan, folder),
            monitor=stage.keys.checkpoint.monitor,
            purpose="evaluate",
        )
        loggers = _loggers(plan, hardware, run, record, may_write=folder is not None)
        if moment := weights.moment:
            loggers.step, loggers.steps_before = moment.step, moment.steps_before
        objects = RunObjects(plan, hardware, record.seed, store, throwaway=True)
        if weights.state:
            objects.keep_splits(stage, weights.state.of_rank(hardware.world.rank, hardware.world.size).draws, job)
        setup = StageSetup(
            objects,
            stage,
            run,
            weights.changes,
            load_weights=lambda module: weights.load(objects, module),
            callbacks=_callbacks(plan, stage, run),
            loggers=loggers.shown,
            steps_before=loggers.steps_before,
        )
        keys = stage.keys.checkpoint
        view = RunCheckpoints(place / "checkpoints", keys.monitor, keys.mode, keys.top_k)
        setup.trainer.engine_checkpoints = view
        if file and (checkpoint := weights.checkpoint):
            view.show(TopK(stage.name, 1, stage.keys.checkpoint.monitor, record.best))
            setup.trainer.load_from(GivenCheckpoint(file, checkpoint))
            setup.trainer.count_as_after_fit(checkpoint)
        with loggers.open(hyperparameters=None):
            yield setup, loggers


def _callbacks(plan: Plan, stage: StagePlan, run: RunInfo) -> list[Callback]:
    """A live one that changes the weights still has those of its training, and the checkpoint has its effect."""
    built = zip(stage.callbacks, build_callbacks(plan, stage, run), strict=True)
    return [
        each
        for slot, each in built
        if not (_is_live(slot, each) and (swaps_weights(each) or isinstance(each, ModelPruning)))
    ]


def _is_live(slot: Slot, built: object) -> bool:
    return isinstance(slot.target, Live) and slot.target.value is built


def _loggers(plan: Plan, hardware: Hardware, run: RunInfo, record: RunRecord, *, may_write: bool) -> Loggers:
    """The run's own. An evaluation is worth having without them, so one that cannot start is only mentioned."""
    is_rank_zero, shown = hardware.world.is_rank_zero, silent_loggers(plan, run)
    if may_write and record.status == "running" and plan.loggers:
        notice("The run is training, and its loggers are its own until it ends. They do not get these results.")
    elif may_write:
        try:
            built = build_loggers(plan, run, is_rank_zero=is_rank_zero)
            for logger in built:
                getattr(logger, "experiment", None)  # Most open their files or connections here.
            shown = built
        except Exception as error:
            notice(f"The run's loggers do not get these results: {type(error).__name__}: {error}")
    return Loggers(run, shown, is_rank_zero=is_rank_zero)


def has_data(setup: StageSetup, split: str) -> bool:
    return split in setup.stage.splits or is_overridden(f"{split}_dataloader", setup.data_module or setup.module)


def _loader(setup: StageSetup, split: str) -> Any:
    """The config's loader for a split, or None if the DataModule or the LightningModule has its own."""
    if not has_data(setup, split):
        job = "validate" if split == "val" else split
        raise setup.stage.error(f"there are no data to {job}. Give data.{split}, as an override if need be.", "data")
    return setup.objects.loader(setup.stage, split) if split in setup.stage.splits else None
