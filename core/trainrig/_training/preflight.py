"""The second phase of checking: imports every target, and tries what can be tried before a run folder exists."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from trainrig._assembly import construct
from trainrig._assembly.assembly import Assembly, build_callbacks
from trainrig._assembly.loaders import StageData
from trainrig._assembly.monitor import never_logged, watched
from trainrig._assembly.weights import start_from_file
from trainrig._assembly.workshop import Workshop
from trainrig._data.randomness import seeded
from trainrig._errors import ConfigError, Problems
from trainrig._plan.plan import DEFAULT_EPOCHS, Plan, StagePlan
from trainrig._plan.slots import Slot
from trainrig._registry.contracts import RunInfo, StageChanges
from trainrig._terminal import notice


def check_targets(plan: Plan) -> None:
    problems = Problems()
    for slot in plan.slots():
        with problems.gathering():
            construct.check(slot)
    sections = [(Trainer, "the Trainer", stage.tree.get("trainer")) for stage in plan.stages]
    for target, label, node in (*sections, (torch.compile, "torch.compile", plan.tree.get("compile"))):
        if node:
            with problems.gathering():
                construct.check_keywords(target, label, node)
    problems.raise_any()


def preflight(shop: Workshop, stages: Sequence[StagePlan], run: RunInfo) -> None:
    """The first stage shows its remaining faults as it starts. The later ones are rehearsed on a spare model."""
    problems = Problems()
    with tempfile.TemporaryDirectory(prefix="trainrig-") as folder:
        run = replace(run, folder=Path(folder))
        for stage in stages:
            with problems.gathering():
                _check_stage(shop, stage, run)
        problems.raise_any()
        spare = shop.spare() if len(stages) > 1 else shop
        for stage in stages[1:]:
            with problems.gathering():
                _Rehearsal(spare, stage, run).rehearse()
    problems.raise_any()


def _check_stage(shop: Workshop, stage: StagePlan, run: RunInfo) -> None:
    module = shop.module(stage)
    if stage.max_epochs and not stage.keys.max_epochs:
        notice(f"Neither max_epochs nor max_steps is set, so training goes on for {DEFAULT_EPOCHS} epochs.")
    if not ("train" in stage.splits or stage.data_module or is_overridden("train_dataloader", module)):
        raise stage.error("there are no training data. Set data.train or data.module.", "data")
    if not is_overridden("training_step", module):
        raise shop.plan.error("this LightningModule has no training_step.", "model")
    if stage.validation_sets and not is_overridden("validation_step", module):
        raise stage.error("the LightningModule has no validation_step for this.", "data", stage.validation_sets[0])
    if stage.keys.accumulate > 1 and not module.automatic_optimization:
        raise stage.error("a module with manual optimization accumulates by itself. Remove this.", "accumulate")
    if not isinstance(shop.model, LightningModule):
        _check_monitors_of_plain_module(stage)
    data = StageData(stage, run, shop.plan.roots, shop.hardware, None)
    for split in ("train", *stage.validation_sets):
        if split in stage.splits:
            with shop.hardware.world.leaders_first():  # It may be downloaded.
                loader = shop.loader(stage, split, only_looking=True)
            # Drawing from a user's sampler would move it on, and the batch size may yet be changed.
            if stage.sampler and split == "train" and stage.sampler.component and not stage.prepares:
                with seeded(run.seed):
                    data.feed(loader, split, 0)


def _check_monitors_of_plain_module(stage: StagePlan) -> None:
    if not all(map(_is_core, stage.callbacks)):
        return  # Any other callback may log anything.
    sets = ["val"] if stage.data_module else stage.validation_sets
    names = ["train/loss", *(f"{each}/{name}" for each in sets for name in ("loss", *stage.metrics))]
    open_ended = (
        "time/",
        "memory/",
        *(f"{name}/" for name in names),
        *(["val_"] if stage.data_module else []),
    )
    found = [(name, origin) for name, origin in watched(stage) if name not in names and not name.startswith(open_ended)]
    if found:
        raise ConfigError(*(origin.problem(never_logged(name, names)) for name, origin in found))


def _is_core(slot: Slot) -> bool:
    return slot.component is not None and slot.component.target.startswith("trainrig.")


class _Rehearsed(BaseException):
    pass


class _Rehearsal(Assembly):
    """Sets a stage up as far as its first step."""

    def __init__(self, shop: Workshop, stage: StagePlan, run: RunInfo) -> None:
        build_callbacks(shop.plan, stage, run)  # They are built to check their arguments, and not run.
        self.checks_monitors = all(map(_is_core, stage.callbacks))  # Others may log the monitored metric.
        forced = {"num_sanity_val_steps": 0} if stage.prepares else {}  # The batch size may be too large yet.
        super().__init__(shop, stage, run, StageChanges(), forced=forced)

    def rehearse(self) -> None:
        try:
            self.fit()
        except _Rehearsed:
            return

    def load_weights(self) -> None:
        if self.stage.weights:
            start_from_file(self.stage, self.module)

    def before_training(self) -> None:
        super().before_training()
        raise _Rehearsed
