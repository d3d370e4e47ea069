"""Makes one fit of a script resumable: it decides when to save, and adds the script's own state to the checkpoint."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.fabric.loggers import Logger
from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from trainrig._base.errors import ConfigError, Interrupted, RunFailed
from trainrig._base.terminal import notice
from trainrig._checkpoints.state import own_state_in, unpickled
from trainrig._checkpoints.top_k import TopK
from trainrig._data.recorded import RecordedData, why_not_recordable
from trainrig._lightning import attached, launchers, model_checkpoints, script_loggers
from trainrig._lightning.interception import intercepted
from trainrig._lightning.tuners import already_tuned, tuned_values
from trainrig._script.ddp import Ddp
from trainrig._script.description import Description
from trainrig._script.kept_files import KeptFiles
from trainrig._script.run import ScriptRun
from trainrig._script.saver import Saver
from trainrig._script.session import Session
from trainrig._script.settings import replaces
from trainrig._script.stage import Stage, world_of
from trainrig._script.stopping import ScriptSignals, Stopped
from trainrig._script.store import with_scripts_values
from trainrig._state.layers import InitialModuleState
from trainrig._state.randomness import seeded
from trainrig._state.watch import Watch
from trainrig._trainer.control import Control, Controlled
from trainrig._trainer.fit import ResumableFit
from trainrig._trainer.parts import Client, Fit, Part
from trainrig._trainer.resume import SavedFit
from trainrig._trainer.schedules.own_schedules import OwnSchedules

if TYPE_CHECKING:
    from trainrig._script.sampler import KeptOrders
    from trainrig._script.schedulers import ScriptSchedules


@contextmanager
def as_next_stage(run: ScriptRun, trainer: Trainer, module: LightningModule) -> Iterator[None]:
    """Around a Trainer's fit. The stage begins once the ranks have found each other."""

    def begin() -> None:
        if (world := world_of(trainer)) is None:
            return
        with seeded(None):  # Plugins are imported and built now.
            run.session = session = run.session if isinstance(run.session, Session) else Session(run)
            stage = Stage(session, trainer, module, world)
            undo.enter_context(stage.running())
            if not stage.obstacle:
                undo.enter_context(ScriptFit(stage).running())

    try:
        with ExitStack() as undo:
            undo.enter_context(attached.once_connected(trainer, begin))
            yield
    except (ConfigError, RunFailed) as error:
        launchers.expect_children_to_end()
        if run.is_asked_to_resume and isinstance(error, ConfigError):
            run.refusal = error
        raise
    except Interrupted as stop:
        if isinstance(stop, Stopped):
            raise
        raise Stopped.after(stop) from None


class ScriptFit(Client):
    def __init__(self, stage: Stage) -> None:
        self._stage, self._session, self._run, self._trainer = stage, stage.session, stage.run, stage.trainer
        self._loops, self._world, self._keys = stage.loops, stage.world, stage.run.plan.keys.checkpoint
        session, trainer, world, supervision = stage.session, stage.trainer, stage.world, stage.supervision
        self._files, self._schedules = KeptFiles(session, stage.index, trainer), OwnSchedules(trainer)
        self._signals = ScriptSignals(supervision.signals, supervision.abort.place, world)
        self._description = Description(session, trainer)
        file = world.on_rank_zero(partial(session.checkpoint_of, stage.index))
        saved = self._read(file) if file else None
        self._saved = saved.state if saved else None
        self._before: Mapping[str, Any] = (self._saved and self._saved.script) or {}
        """What `_state_dict` gave when the checkpoint was saved. Empty unless this is a resume."""
        if self._saved:
            world.on_rank_zero(self._refuse_changes)
            self._before = {**self._before, **self._saved.ranks[world.rank].script}
        self._ddp, self._with_wrapper = Ddp(trainer, world, self._before.get("ddp")), ExitStack()
        watch = Watch(root_device := trainer.strategy.root_device)
        watch.patterns = self._keys.attributes
        self._data = RecordedData(self._loops, watch, self._saved.ranks[world.rank].feeds if self._saved else ())
        objects = Fit(
            trainer=trainer,
            data=self._data,
            world=world,
            device=stage.device,
            device_index=root_device.index or 0,
            allows_objects=self._keys.unsafe,
            is_first=True,
            initial_module_state=InitialModuleState(stage.module),
            watch=watch,
            stopwatch=session.attempt.stopwatch,
            loggers=[each for each in trainer.loggers if isinstance(each, Logger)],
            saves_only_to_resume=True,
        )
        self._fit = ResumableFit(objects, self, saved)
        self._saver = Saver(stage, self._fit, self._ddp, self._files)
        controlled = Controlled(
            inbox=stage.inbox,
            record=session.record,
            store=session.store,
            checkpoints=session.checkpoints,
            loggers=session.loggers,
            step=lambda: stage.step,
            save=self._save_on_request,
        )
        self._control = Control(self._fit, controlled)
        self._given_schedules: ScriptSchedules | None = None
        self._orders: KeptOrders | None = None
        self._until_training, self._while_training = ExitStack(), ExitStack()
        self._has_obstacle = self._is_saving = False

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around the Trainer's fit."""
        self._stage.follow(self._fit.loops)
        if self._saved and not self._stage.is_replayed:
            script_loggers.purge_tensorboard(self._trainer, self._before["steps"])
        with ExitStack() as undo:
            undo.callback(self._fit.objects.watch.forget_all_but, ())  # It would keep the loaders' workers.
            undo.callback(self._data.close)
            self._fill_slots(undo)
            undo.enter_context(self._loops.also_reporting_to(self, self._fit.loops))
            undo.enter_context(intercepted(self._trainer.strategy, "setup", self._set_up_strategy))
            undo.enter_context(self._signals.taken_from(self._trainer))
            undo.enter_context(self._fit.running())
            undo.enter_context(self._with_wrapper)
            undo.enter_context(self._until_training)
            undo.enter_context(self._while_training)
            yield

    # Before training.

    def _fill_slots(self, undo: ExitStack) -> None:
        """Few scripts have these settings, and their modules take a while to import."""
        if replaces(self._run.plan, "sampler"):
            from trainrig._script.sampler import KeptOrders, replacing_samplers

            self._orders = KeptOrders(self._before.get("orders"), undo)
            undo.enter_context(replacing_samplers(self._stage, self._orders))
        if replaces(self._run.plan, "schedulers"):
            from trainrig._script.schedulers import ScriptSchedules

            self._given_schedules = ScriptSchedules(self._stage, self._before.get("schedules"))
            undo.enter_context(self._given_schedules.running(self._fit.loops))

    def _read(self, file: Path) -> SavedFit:
        checkpoints = [self._session.store.read(file, lazily=False)]
        state = own_state_in(checkpoints[0], file)
        if not state.run or not self._session.record.is_same_run(state.run) or state.stage != self._stage.index:
            raise ConfigError(f"{file} was written by another run or fit than its name says. Move it away.")
        state = own_state_in(with_scripts_values(checkpoints[0], lambda value, key: unpickled(value)), file)

        def read() -> dict[str, Any]:
            checkpoint: dict[str, Any] = unpickled(checkpoints.pop())
            checkpoint.get("callbacks", {}).update(self._before.get("callbacks", {}))
            self._files.follow_moves(checkpoint, self._before["model_checkpoints"])
            return checkpoint

        return SavedFit(file, state, read)

    def _set_up_strategy(self, stock: Callable[..., None], trainer: Trainer) -> None:
        if self._fit.loops.is_nested:
            return stock(trainer)
        self._data.note_splits_of(trainer.lightning_module, vars(trainer).get("datamodule"))
        with self._ddp.wrapping(self._with_wrapper):
            stock(trainer)
        if obstacle := self._ddp.obstacle():
            self._give_up(obstacle)
        self._description.add_optimizers()
        if self._saved:
            self._world.on_rank_zero(self._refuse_changes)
            self._until_training.enter_context(already_tuned(trainer, self._saved.tuned or {}))
        if self.changed_lengths():
            self._schedules.note_fresh()

    def _refuse_changes(self) -> None:
        self._description.refuse_changes(self._before, self._stage.name, is_replayed=self._stage.is_replayed)

    @override
    def changed_lengths(self) -> Sequence[tuple[int, int]]:
        return [(old, new) for old, new in self._description.changed_limits(self._before) if old and new]

    def _give_up(self, obstacle: str) -> None:
        """From here on the fit trains as under the stock Trainer. If a resume was asked for, this raises."""
        self._stage.cannot_resume(obstacle)
        self._has_obstacle, self._is_saving = True, False
        self._while_training.close()
        self._signals.give_back()

    # The loaders.

    def loaders_requested(self, split: str, loaders: Sequence[Any]) -> None:
        if self._has_obstacle:
            return
        if reason := next(filter(None, map(why_not_recordable, loaders)), None):
            self._give_up(f"its {split} loader {reason}")
        else:
            self._data.record(split, loaders)

    def awaits_validation_loaders(self) -> bool:
        return self._data.awaits("val")

    def first_iterating(self) -> AbstractContextManager[object]:
        return self._data.handing_over()

    # The boundaries.

    @override
    def training_started(self) -> None:
        self._data.training_started()
        stage, is_over = self._stage, self._loops.is_over
        self._until_training.close()
        if self._given_schedules:
            self._given_schedules.training_started()
        self._files.revive()
        if stage.is_replayed:
            if not is_over:  # It trains again what came after its last checkpoint, such as SWA's epoch for BatchNorm.
                self._files.remove_those_of_lost_steps(self._before.get("new_files", 0), with_later_fits=False)
                self._while_training.enter_context(self._files.watching())
            return
        self._mention_other_hardware()
        if self._saved:
            self._session.metrics_log.forget_pending()
        self._files.remove_those_of_lost_steps(self._before.get("new_files", 0), with_later_fits=not is_over)
        if not is_over:
            own = {each["file"] for each in stage.notes.csv_at_start.values()}
            for later in self._run.notes.fits[stage.index + 1 :]:  # They begin again, in a shared file further down.
                later.csv_at_start = {key: each for key, each in later.csv_at_start.items() if each["file"] not in own}
                later.has_ended = False
            stage.record.ended_by, stage.notes.has_ended = None, False
        stage.begin_training()
        self._while_training.enter_context(self._files.watching())
        self._while_training.callback(self._saver.wait)  # Also after a failure: that is the best to resume from.
        self._while_training.callback(self._control.close)
        self._is_saving = not self._has_obstacle
        self._saver.is_saved = self._saved is not None and not self._description.changed_limits(self._before)
        self._saver.restart_clock()
        self._signals.signals.defer()

    def _mention_other_hardware(self) -> None:
        before, now = self._saved.hardware if self._saved else {}, self._stage.hardware()
        if changed := [f"{key} was {x}, and is {now[key]}" for key, x in before.items() if now.get(key, x) != x]:
            notice(f"This resume is not bit-exact: {'; '.join(changed)}.")

    @override
    def step_done(self) -> None:
        self._stage.write_row(self._trainer.current_epoch)
        self._pass_boundary(is_due=False)

    @override
    def epoch_done(self) -> None:
        epochs, every = self._trainer.current_epoch, self._keys.every_epochs
        self._stage.write_row(epochs - 1)
        self._pass_boundary(is_due=every > 0 and epochs % every == 0)

    def before_training_end(self) -> None:
        """The last checkpoint is from before `on_train_end`. A resume runs that again, or trains on if it is longer."""
        if self._is_saving:
            signum, *_ = self._agree()
            if not self._saver.is_saved:
                self._save()
            self._saver.wait()
            self._stage.note_end()
            if signum:
                self._signals.answer(signum)
        self._signals.signals.act_at_once()

    @override
    def training_done(self) -> None:
        self._while_training.close()
        if not self._stage.is_replayed:
            self._stage.notes.kept_files = sorted(self._files.kept())
        if self._is_saving and (signum := self._world.all_reduce_max(self._signals.signals.received)[0]):
            self._signals.answer(signum)  # It has come during the last save, or during `on_train_end`.
        self._signals.give_back()

    def _agree(self) -> tuple[int, bool, bool]:
        """Over all ranks: the signal that has come, whether a clock asks for a save, and whether requests wait."""
        own = self._signals.signals.received, time.monotonic() >= self._saver.due_at, self._stage.end_reason is not None
        signum, is_overdue, is_ended, is_asked = self._world.all_reduce_max(*own, bool(self._stage.inbox.waiting))
        if is_ended:
            self._trainer.should_stop = True
        return signum, bool(is_overdue), bool(is_asked)

    def _pass_boundary(self, *, is_due: bool) -> None:
        if not self._is_saving:
            return
        self._saver.is_saved, every = False, self._keys.every_steps
        signum, is_overdue, has_requests = self._agree()
        is_asked_for = bool(signum) or (every > 0 and self._loops.steps % every == 0)
        if is_due or is_asked_for or is_overdue:
            self._save(may_hold=not is_asked_for)
        if self._is_saving and self._control.attend(is_asked=has_requests, is_leaving=bool(signum)):
            self._signals.stop(0)
        if signum:
            self._saver.wait()
            self._signals.answer(signum)
        self._saver.poll()

    def _save_on_request(self, goes_on: bool) -> None:
        if not self._saver.is_saved:
            self._save(may_refuse=goes_on)
        self._saver.wait()
        self._session.write()

    def _save(self, *, may_hold: bool = False, may_refuse: bool = False) -> None:
        if obstacle := self._saver.save(may_hold=may_hold, may_refuse=may_refuse):
            self._give_up(obstacle)

    # What a checkpoint keeps.

    @override
    def parts(self) -> list[Part]:
        stage, record = self._stage, self._session.record
        return [
            Part("stage", lambda: stage.index),
            Part("step", lambda: stage.step),
            Part("stages", lambda: record.stages[: stage.index + 1]),
            Part("hardware", lambda: record.hardware),
            Part("run", record.identity),
            Part("history", self._session.metrics_log.state_dict),
            Part("ranking", TopK(stage.name, 1, None, None).state_dict),
            Part("schedules", lambda: None),
            Part("optimized", list),
            Part("tuned", lambda: tuned_values(self._trainer)),
            Part("script", self._state_dict, lambda _: self._load_state_dict(self._before)),
            Part("script", self._state_of_rank, is_per_rank=True),
        ]

    def _state_dict(self) -> dict[str, Any]:
        return {
            "settings": self._description.settings,
            "lengths": self._description.limits,
            "steps": self._loops.steps,
            "metrics": self._loops.metrics(),
            "validation_reload_epoch": self._loops.validation_reload_epoch,
            "csv": script_loggers.csv_progress(self._trainer, self._run.paths),
            "model_checkpoints": model_checkpoints.progress(self._trainer),
            "end_reason": self._stage.end_reason,
            "new_files": self._files.count,
            "ddp": self._ddp.state_dict(),
            "schedules": self._given_schedules and self._given_schedules.state_dict(),
            "orders": self._orders and self._orders.state_dict(),
        }

    def _state_of_rank(self) -> dict[str, Any]:
        """The entries of `_state_dict` in which a rank differs from the first, and those that only it needs."""
        if self._world.is_rank_zero:
            return {}
        return {
            "metrics": self._loops.metrics(),
            "model_checkpoints": model_checkpoints.progress(self._trainer),
            "orders": self._orders and self._orders.state_dict(),
            "buffers": self._ddp.own_buffers(is_over=self._loops.is_over),
            "callbacks": self._ddp.scores_of_callbacks(),
        }

    def _load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loops.restore_metrics(state["metrics"])
        self._stage.end_reason = state["end_reason"]
        self._loops.validation_reload_epoch = state["validation_reload_epoch"]
        model_checkpoints.restore_progress(self._trainer, state["model_checkpoints"])
        self._schedules.stretch()
        if self._given_schedules:
            self._given_schedules.restore()
        self._ddp.restore(state.get("buffers", {}))
        # Where a later fit has been saved with the same file, the rows after this one's are not lost.
        later = self._run.notes.fits[self._stage.index + 1 : self._session.saved_stage + 1]
        shared = {each["file"] for fit in later for each in fit.csv_at_start.values()}
        own = {key: each for key, each in state["csv"].items() if each["file"] not in shared}
        script_loggers.rewind_csv(self._trainer, own, self._run.paths)
