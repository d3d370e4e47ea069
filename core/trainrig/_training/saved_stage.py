"""A stage that can be saved at any boundary, and taken up again from there or from the stage before."""

from pathlib import Path
from typing import Any

import torch

from trainrig._assembly.assembly import Assembly
from trainrig._assembly.weights import load_own, start_from_file
from trainrig._checkpoints.reading import SECTION, read_own
from trainrig._checkpoints.snapshot import Snapshots
from trainrig._checkpoints.writer import Writer
from trainrig._config.record import recorded
from trainrig._data.randomness import rng_state, set_rng_state
from trainrig._plan.plan import StagePlan
from trainrig._registry.contracts import StageChanges
from trainrig._runs.record import FORMAT, Best
from trainrig._training.losses import Losses
from trainrig._training.ranking import Ranking
from trainrig._training.session import Session
from trainrig._training.state import (
    OwnSchedules,
    carry_optimizer_state,
    module_state,
    optimized_names,
    restore_module_state,
)


class SavedStage(Assembly):
    """docs/resume.md describes the section that this adds to Lightning's checkpoint."""

    def __init__(self, session: Session, stage: StagePlan, changes: StageChanges, last: Path | None, **parts: Any):
        """`last` is the run's newest checkpoint: one of this stage, or the final one of the stage before."""
        self.session, self.record = session, session.record.stages[stage.index]
        self._last = last
        saved = read_own(last, verify=False)[SECTION] if last else {}
        self._saved = saved if saved.get("stage") == stage.index else {}
        self._before = {} if self._saved else saved
        self.resume_from = last if self._saved else None
        if self._saved:
            parts["forced"] |= {"num_sanity_val_steps": 0}
        super().__init__(session.shop, stage, session.run, changes, **parts)

        earlier = session.record.stages[: stage.index]
        self.first_step, self.first_epoch = (
            sum(each.steps for each in earlier),
            sum(each.epochs for each in earlier),
        )
        self.step: int = saved.get("step", 0)
        """Steps completed over the whole run."""
        self.epochs_begun = self.record.epochs if self._saved else 0
        self.is_saved_as_done = False
        folder = session.run.folder / "checkpoints"
        best = saved["ranking"]["best"] if saved and (self._saved or self._scores_compare()) else None
        self.ranking = Ranking(stage, folder, Best(**best) if best else None)
        self.writer = Writer(folder, stage.keys.checkpoint.background)
        has_scaler = getattr(self.trainer.precision_plugin, "scaler", None) is not None
        self.losses = Losses(self.trainer.log_every_n_steps, self.accumulate, has_scaler)
        self._in_epoch = False
        self._epoch_rng: dict[str, Any] | None = None
        self._feed_states: list[Any] | None = None
        self._cut_short: dict[str, Any] | None = None
        self._handed_over: dict[str, Any] = {}

    def load_weights(self) -> None:
        if self._saved:
            return  # Lightning loads them. The run's own checkpoint wins over `start_from`.
        if self.stage.weights:
            start_from_file(self.stage, self.module)
        elif self._last:
            file = self._last
            if self.stage.keys.start_from == "best":
                if not (kept := self._before["ranking"]["kept"]):
                    raise self.stage.error("the stage before has no best checkpoint: its metric was NaN.", "start_from")
                file = file.with_name(kept[0][0])
            checkpoint = read_own(file, verify=file != self._last)
            before = self.plan.stages[self.stage.index - 1]
            load_own(checkpoint, self.module, with_loss=_same(before, self.stage, ("loss", "name")))
            self._handed_over = checkpoint if self.stage.keys.keep_optimizer else {}

    def optimizers_ready(self) -> None:
        if checkpoint := self._handed_over:
            carry_optimizer_state(self.trainer, checkpoint["optimizer_states"], checkpoint[SECTION]["optimized"])
        self._handed_over = {}
        super().optimizers_ready()
        self._own_schedules = OwnSchedules(self.trainer)

    def progress_so_far(self) -> tuple[int, int, int]:
        return self.trainer.steps, self.trainer.current_epoch, self._position() or 0

    def training_started(self) -> None:
        if self._saved:
            self._take_up()
        Snapshots(copies=False).take(self.trainer.checkpoint() | {"data": self._place()["rank"]["feeds"]})
        self.record.batch_size = self.data.batch_size or getattr(self.data.training_feeds[0], "batch_size", None)
        self.record.accumulate, self.record.total_steps, self.record.ended_by = (
            self.accumulate,
            self.length.steps,
            None,
        )

    def before_epoch(self) -> None:
        self._epoch_rng = rng_state(self.hardware.device, self.hardware.index)
        self.losses.recent.clear()

    def before_batches(self, position: int, cycles: bool) -> None:
        epoch, every = self.trainer.current_epoch, self.trainer.reload_dataloaders_every_n_epochs
        are_new = every and epoch % every == 0 and position == 0
        self.data.seek(self.first_epoch + epoch, position, cycles, None if are_new else self._feed_states)
        self._feed_states, self._in_epoch, self.epochs_begun = None, True, epoch + 1

    def epoch_cut_short(self) -> None:
        # Lightning now closes the epoch. A longer run would have gone on from here, so this is what is saved.
        self._cut_short = Snapshots(copies=True).take(self._place() | {"loops": self.trainer.loop_state()})

    def epoch_done(self, whole: bool) -> None:
        self._in_epoch = False

    def save(self, score: float | None, *, resumable: bool, done: bool) -> None:
        trainer, run = self.trainer, self.session.record
        self.losses.settle()
        destination = self.ranking.place(self.step, score, last=resumable)
        self.record.steps, self.record.epochs = self.step - self.first_step, self.epochs_begun
        self.record.ended_by = self._ended_by() if done else None
        run.step = run.saved_step = self.step
        run.best, self.is_saved_as_done = self.ranking.best, done

        checkpoint, place = trainer.checkpoint(), self._cut_short or self._place()
        checkpoint["loops"] = place.get("loops", checkpoint["loops"])
        checkpoint[SECTION] = {
            "format": FORMAT,
            "stage": self.stage.index,
            "step": self.step,
            "epoch": place["epoch"],
            "position": place["position"],
            "resumable": resumable,
            "should_stop": trainer.should_stop,
            "stages": [each.model_dump() for each in run.stages[: self.stage.index + 1]],
            "hardware": run.hardware,
            "ranking": self.ranking.state(),
            "schedules": self.schedules.state() if self.schedules else None,
            "optimized": optimized_names(trainer),
            "metrics": {name: float(value) for name, value in trainer.callback_metrics.items()},
            "ranks": self.world.gather(place["rank"]),
        }
        if self.world.leads:
            trained = [name for name, each in self.module.named_parameters() if each.requires_grad]
            self.writer.write(checkpoint, destination, trained, then=self.session.recorder())

    def _place(self) -> dict[str, Any]:
        """Where this rank stands. The position is None between epochs."""
        position = self.trainer.position if self._in_epoch else None
        rank = {
            "rng": rng_state(self.hardware.device, self.hardware.index),
            "epoch_rng": self._epoch_rng if self._in_epoch else None,
            "feeds": self._feed_states or [feed.state(position or 0) for feed in self.data.training_feeds],
            "module": module_state(self.module),
            "sums": self.trainer.running_sums(),
            "losses": list(self.losses.recent),
        }
        return {"epoch": self.trainer.current_epoch, "position": position, "rank": rank}

    def _position(self) -> int | None:
        """The batch to go on from. With another number of ranks, it is about as far into the samples."""
        position: int | None = self._saved.get("position")
        if position is None or len(self._saved["ranks"]) == self.world.size:
            return position
        scaled = min(position * len(self._saved["ranks"]) // self.world.size, self.trainer.num_training_batches - 1)
        return int(scaled) // self.accumulate * self.accumulate

    def _take_up(self) -> None:
        trainer, saved, device = self.trainer, self._saved, (self.hardware.device, self.hardware.index)
        is_own = len(saved["ranks"]) == self.world.size
        rank = saved["ranks"][self.world.rank if is_own else 0]
        trainer.should_stop = saved["should_stop"]
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in saved["metrics"].items()})
        self._feed_states, self._epoch_rng = rank["feeds"], rank["epoch_rng"]
        position = self._position()
        if position is not None and not trainer.is_over:
            if is_own:
                set_rng_state(rank["epoch_rng"], *device)
            trainer.reenter_epoch(position)
        elif position is not None:
            self._cut_short = {"epoch": saved["epoch"], "position": position, "rank": rank}

        trainer.restore_again()
        self._own_schedules.stretch()
        if self.schedules:
            self.schedules.restore(saved["schedules"])
        folder = self.run.folder / "checkpoints"
        self.ranking.restore(saved["ranking"], {file.name for file in folder.iterdir()})
        restore_module_state(self.module, rank["module"], own=is_own)
        self.losses.recent.extend(rank["losses"])
        if is_own:
            trainer.restore_running_sums(rank["sums"])
            set_rng_state(rank["rng"], *device)

    def _ended_by(self) -> str:
        if self.trainer.should_stop:
            return "early stop"
        return "max_steps" if self.trainer.steps == self.stage.keys.max_steps else "max_epochs"

    def _scores_compare(self) -> bool:
        """Whether this stage's monitored metric means the same as that of the stage before."""
        before = self.plan.stages[self.stage.index - 1]
        data = [("data", name) for name in {"module", *before.validation_sets, *self.stage.validation_sets}]
        meaning = ("loss",) if "loss" in (self.stage.keys.checkpoint.monitor or "") else ("metrics",)
        return _same(before, self.stage, ("checkpoint", "monitor"), ("checkpoint", "mode"), meaning, *data)


def _same(one: StagePlan, other: StagePlan, *paths: tuple[str, ...]) -> bool:
    def setting(stage: StagePlan, path: tuple[str, ...]) -> Any:
        node = stage.tree.get(*path)
        return node and recorded(node, path)

    return all(setting(one, path) == setting(other, path) for path in paths)
