"""Tries what can be tried before a run folder exists."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from typing_extensions import override

from trainrig._base.errors import ConfigError, Problems, never_logged
from trainrig._base.terminal import notice
from trainrig._build.counting import counts_tokens
from trainrig._build.feeding import StageData
from trainrig._build.loggers import silent_loggers
from trainrig._build.monitors import check_after_sanity, watched, without_mode
from trainrig._build.objects import RunObjects
from trainrig._build.setup import StageSetup, build_callbacks
from trainrig._build.weights import start_from_file
from trainrig._config.plan.plan import DEFAULT_EPOCHS, StagePlan
from trainrig._config.plan.slots import Slot
from trainrig._folder.scratch import scratch_folder
from trainrig._lightning.observer import Observer
from trainrig._lightning.tuners import already_tuned
from trainrig._registry.contracts import RunInfo, StageChanges, stand_in
from trainrig._stages.first_builds import FirstBuilds, own_numbers
from trainrig._stages.length import stage_length
from trainrig._stages.monitor import require_direction
from trainrig._stages.schedules import Schedules
from trainrig._stages.trial import preparing_slots
from trainrig._state.randomness import seeded


def preflight(objects: RunObjects, stages: Sequence[StagePlan], run: RunInfo, first: FirstBuilds) -> None:
    """The first stage shows its remaining faults as it starts. The later ones are rehearsed on a spare model."""
    problems = Problems()
    with scratch_folder() as folder:
        run = replace(stand_in(run, "check"), folder=folder)
        for stage in stages:
            with problems.gathering():
                _check_stage(objects, stage, run)
        problems.raise_any()
        spare = None
        for stage in stages if first.needs_rehearsal(stages[0]) else stages[1:]:
            if spare is None:
                spare = objects.spare()
            elif objects.hardware.shards:
                spare.renew_model()
            with problems.gathering():
                _rehearse(spare, stage, run, first)
    problems.raise_any()


def _check_stage(objects: RunObjects, stage: StagePlan, run: RunInfo) -> None:
    module = objects.module(stage)
    if stage.max_epochs and not stage.keys.max_epochs:
        notice(f"Neither max_epochs nor max_steps is set, so training goes on for {DEFAULT_EPOCHS} epochs.")
    if not ("train" in stage.splits or stage.data_module or is_overridden("train_dataloader", module)):
        raise stage.error("there are no training data. Set data.train or data.module.", "data")
    if not is_overridden("training_step", module):
        raise objects.plan.error("this LightningModule has no training_step.", "model")
    if stage.validation_sets and not is_overridden("validation_step", module):
        raise stage.error("the LightningModule has no validation_step for this.", "data", stage.validation_sets[0])
    if stage.keys.accumulate > 1 and not module.automatic_optimization:
        raise stage.error("a module with manual optimization accumulates by itself. Remove this.", "accumulate")
    if stage.keys.on_nan == "skip" and not module.automatic_optimization:
        raise stage.error("a module with manual optimization takes its steps itself. Use stop or ignore.", "on_nan")
    if not isinstance(objects.model, LightningModule):
        _check_monitors_of_plain_module(stage)
    data = StageData(stage, run, objects.plan.roots, objects.hardware, objects.model, None)
    for split in ("train", *stage.validation_sets):
        if split in stage.splits:
            with objects.hardware.world.local_rank_zero_first():  # It may be downloaded.
                loader = objects.loader(stage, split, only_looking=True)
            # Drawing from a user's sampler would move it on, and the batch size may yet be changed.
            if stage.sampler and split == "train" and stage.sampler.component and not preparing_slots(objects, stage):
                with seeded(run.seed):
                    data.feed(loader, split, 0)


def _check_monitors_of_plain_module(stage: StagePlan) -> None:
    if not all(map(_is_core, stage.callbacks)):
        return  # Any other callback may log anything.
    sets = ["val"] if stage.data_module else stage.validation_sets
    own = ["loss", "perplexity"] if counts_tokens(stage.weight_by) else ["loss"]
    names = [*(f"train/{name}" for name in own), *(f"{each}/{x}" for each in sets for x in (*own, *stage.metrics))]
    open_ended = (
        "time/",
        "memory/",
        "train/skipped_steps",
        *(f"{name}/" for name in names),
        *(["val_"] if stage.data_module else []),
    )
    found = [(name, origin) for name, origin in watched(stage) if name not in names and not name.startswith(open_ended)]
    if found:
        raise ConfigError(*(origin.problem(never_logged(name, names)) for name, origin in found))


def _is_core(slot: Slot) -> bool:
    return slot.component is not None and slot.component.target.startswith("trainrig.")


def _rehearse(objects: RunObjects, stage: StagePlan, run: RunInfo, first: FirstBuilds) -> None:
    def load_weights(module: LightningModule) -> None:
        if stage.weights:
            start_from_file(objects, stage, module)

    build_callbacks(objects.plan, stage, run)  # They are built to check their arguments, and not run.
    forced: dict[str, object] = {"profiler": None}
    if will_be_prepared := bool(preparing_slots(objects, stage)):  # The batch size may be too large yet.
        forced["num_sanity_val_steps"] = 0
    loggers = silent_loggers(objects.plan, run)
    setup = StageSetup(
        objects,
        stage,
        run,
        StageChanges(),
        load_weights=load_weights,
        loggers=loggers,
        forced=forced,
        first_processes=None if will_be_prepared else first.processes,
        first_size=first.batch_size(stage, None),
    )
    setup.fit(rehearsal := _Rehearsal(setup))
    if not will_be_prepared:
        first.note(setup, rehearsal.numbers, is_rehearsal=True)


class _Rehearsal(Observer):
    """Takes a stage as far as its first step, with the schedules as its only participant."""

    def __init__(self, setup: StageSetup) -> None:
        self._setup, self._schedules = setup, Schedules(setup.trainer, setup.stage, setup.run, setup.objects.plan.roots)
        self._tuners_off = ExitStack()
        self.numbers: dict[str, float] = {}

    @override
    def model_ready(self) -> None:
        self._tuners_off.enter_context(already_tuned(self._setup.trainer, {}))

    @override
    def optimizers_ready(self) -> None:
        self._tuners_off.close()
        self.numbers = own_numbers(self._setup)
        self._schedules.note_base_rates(None)

    @override
    @contextmanager
    def validating(self) -> Iterator[None]:
        yield
        if all(map(_is_core, self._setup.stage.callbacks)):  # Others may log the monitored metric.
            check_after_sanity(self._setup.stage, self._setup.trainer.callback_metrics)

    @override
    def before_training(self) -> None:
        setup = self._setup
        self._schedules.attach(stage_length(setup))
        if not setup.run.resumed_step:  # A run that has begun may have a mode on record, in its own folder.
            for name, origin in without_mode(setup.stage):
                require_direction(setup.trainer, name, origin.place)
        setup.trainer.leave()
