"""The fit of an attached Trainer: when it is saved, and what it saves besides the parts that every fit has."""

import math
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from trainrig._base.errors import ConfigError, Interrupted, RunFailed, listed
from trainrig._base.terminal import notice, notices_once
from trainrig._checkpoints.hyperparameters import loggable
from trainrig._checkpoints.store import Destination
from trainrig._checkpoints.top_k import TopK
from trainrig._checkpoints.writer import SaveRequest, Writer, refuse_nan
from trainrig._config.schema import CheckpointKeys
from trainrig._data.recorded import RecordedData, why_not_recordable
from trainrig._folder.folder import check_is_own
from trainrig._lightning import attached
from trainrig._lightning.interception import intercepted
from trainrig._processes.signals import StopSignals
from trainrig._ranks.devices import Cpu, Cuda, Mps
from trainrig._ranks.world import World
from trainrig._registry.contracts import Device
from trainrig._script.folder import STAGE, RunFolder, Unpicklable
from trainrig._state.layers import InitialModuleState
from trainrig._state.randomness import undisturbed
from trainrig._state.watch import Watch
from trainrig._trainer.fit import ResumableFit
from trainrig._trainer.parts import Client, Fit, Part
from trainrig._trainer.save import unkept_state

DEVICES: Mapping[str, Callable[[], Device]] = {each.name: each for each in (Cpu, Cuda, Mps)}
_SECONDS_BETWEEN_RECORDS = 2


def cannot_resume(reason: str, *, is_asked_to: bool) -> None:
    if is_asked_to:
        raise ConfigError(f"this fit cannot be resumed, because {reason}. To train it anyway, leave resume=True out.")
    notice(f"This fit cannot be resumed, because {reason}. It trains as under the stock Trainer, and is not saved.")


class ScriptFit(Client):
    _path: Path
    _writer: Writer
    _accumulate: int
    """As the Trainer was built. A callback may change it later."""

    def __init__(self, trainer: Trainer, module: LightningModule, folder: RunFolder, keys: CheckpointKeys) -> None:
        self._trainer, self._module, self._folder, self._keys = trainer, module, folder, keys
        self._loops, self._signals = attached.ScriptLoops(trainer), StopSignals(alone=True)
        self._saved = folder.saved.state if folder.saved else None
        device = trainer.strategy.root_device
        watch = Watch(device)
        watch.patterns = keys.attributes
        self._data = RecordedData(self._loops, watch, self._saved.ranks[0].feeds if self._saved else ())
        objects = Fit(
            trainer=trainer,
            data=self._data,
            world=World(),
            device=DEVICES[device.type](),
            device_index=device.index or 0,
            allows_objects=keys.unsafe,
            is_first=True,
            initial_module_state=InitialModuleState(module),
            watch=watch,
        )
        self._fit = ResumableFit(objects, self, folder.saved)
        self._while_training = ExitStack()
        self._has_obstacle = self._is_saving = self._is_saved = False
        self._save_by, self._recorded_at = math.inf, -math.inf

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around the Trainer's fit."""
        if self._folder.path:
            script, saved = self._folder.record.of_script or {}, self._saved
            rows = saved.script["csv"] if saved and saved.script else {}
            attached.reopen_loggers(self._trainer, script["loggers"], rows, saved.step if saved else 0)
        with ExitStack() as undo:
            undo.enter_context(notices_once())
            undo.callback(self._data.close)
            undo.enter_context(self._loops.also_reporting_to(self, self._fit.loops))
            undo.enter_context(intercepted(self._trainer.strategy, "setup", self._set_up_strategy))
            undo.enter_context(self._fit.running())
            undo.enter_context(self._while_training)
            yield

    def _set_up_strategy(self, stock: Callable[..., None], trainer: Trainer) -> None:
        """The Trainer has all its callbacks, and has yet to build the optimizers."""
        if self._saved:
            self._refuse_changes(self._saved.stages[0].accumulate, self._saved.script or {})
        if finder := attached.finder_among_callbacks(trainer):
            self._give_up(f"it has a {finder} among its callbacks (use a Tuner before the fit)")
        self._accumulate = trainer.accumulate_grad_batches
        stock(trainer)

    def _refuse_changes(self, accumulate: int, script: Mapping[str, Any]) -> None:
        if accumulate != self._trainer.accumulate_grad_batches:
            raise ConfigError(
                f"the run was saved with accumulate_grad_batches={accumulate}, and now has "
                f"{self._trainer.accumulate_grad_batches}. Put that back, or start a new run, without resume=True."
            )
        before, now = script["hyperparameters"], self._hyperparameters()
        if changed := [f"{key} was {x}, and is {now[key]}" for key, x in before.items() if now.get(key, x) != x]:
            notice(f"Hyperparameters have changed, so this resume may not be exact: {listed(changed)}.")

    def _hyperparameters(self) -> dict[str, str]:
        return {key: repr(value) for key, value in loggable(self._module).items()}

    def _give_up(self, obstacle: str) -> None:
        cannot_resume(obstacle, is_asked_to=self._folder.is_asked_to_resume)
        self._has_obstacle, self._is_saving = True, False
        self._while_training.close()
        self._folder.note_obstacle(obstacle)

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
        if self._has_obstacle:
            return
        trainer, folder, keys = self._trainer, self._folder, self._keys
        hardware = {"accelerator": self._fit.objects.device.name, "processes": 1, "torch": str(torch.__version__)}
        hardware |= {"threads": torch.get_num_threads()} if hardware["accelerator"] == "cpu" else {}
        before = self._saved.hardware if self._saved else {}
        if changed := [
            f"{key} was {x}, and is {hardware[key]}" for key, x in before.items() if hardware.get(key, x) != x
        ]:
            notice(f"This resume is not bit-exact: {'; '.join(changed)}.")
        self._path = folder.begin({"loggers": attached.logger_versions(trainer)}, hardware)
        self._remove_files_of_lost_steps()
        self._writer = Writer(folder.store, self._path / "checkpoints", keys.background, is_short_of_memory=False)
        self._is_saving, self._is_saved = True, self._saved is not None
        self._restart_clock()
        self._signals.defer()
        # Lightning has installed its own handler by now, and that would end the fit before the boundary.
        self._while_training.enter_context(self._signals.installed(stop_now=lambda number: None))
        self._while_training.enter_context(attached.noting_new_model_checkpoints(trainer, self._note_new_file))
        self._while_training.callback(self._writer.wait)  # Also after a failure: it is the best to resume from.
        self._while_training.callback(self._note_progress)

    @override
    def step_done(self) -> None:
        self._pass_boundary(is_due=False)

    @override
    def epoch_done(self) -> None:
        every = self._keys.every_epochs
        self._pass_boundary(is_due=every > 0 and self._trainer.current_epoch % every == 0)

    def before_training_end(self) -> None:
        """The last checkpoint is from before `on_train_end`. A resume runs that again, or trains on if it is longer."""
        if self._is_saving and not self._is_saved:
            self._save(is_last=True)
        self._while_training.close()
        self._stop_if_signalled()

    def _pass_boundary(self, *, is_due: bool) -> None:
        if not self._is_saving:
            return
        self._is_saved, every = False, self._keys.every_steps
        is_asked_for = bool(self._signals.received) or (every > 0 and self._loops.steps % every == 0)
        if is_due or is_asked_for or time.monotonic() >= self._save_by:
            self._save(may_wait=not is_asked_for)
            self._stop_if_signalled()
        self._writer.raise_failure()
        self._writer.release_if_rested()

    def _stop_if_signalled(self) -> None:
        if self._signals.received:
            self._writer.wait()
            raise _Stopped(self._signals.received, str(self._path), self._folder.record.saved_step)

    # Saving and resuming.

    @override
    def parts(self) -> list[Part]:
        folder = self._folder
        return [
            Part("stage", lambda: 0),
            Part("step", lambda: self._loops.steps),
            Part("stages", lambda: folder.record.stages),
            Part("hardware", lambda: folder.record.hardware),
            Part("run", lambda: folder.record.identity()),
            Part("ranking", TopK(STAGE, 1, None, None).state_dict),
            Part("schedules", lambda: None),
            Part("optimized", list),
            Part("script", self._state_dict, self._load_state_dict),
        ]

    def _state_dict(self) -> dict[str, Any]:
        return {
            "hyperparameters": self._hyperparameters(),
            "metrics": self._loops.metrics(),
            "validation_reload_epoch": self._loops.validation_reload_epoch,
            "csv": attached.csv_loggers_progress(self._trainer),
            "model_checkpoints": attached.progress_of_model_checkpoints(self._trainer),
            "new_files": len(self._folder.new_files),
        }

    def _load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loops.restore_metrics(state["metrics"])
        self._loops.validation_reload_epoch = state["validation_reload_epoch"]
        attached.rewind_csv_loggers(self._trainer, state["csv"])  # The start hooks may have logged again.
        attached.restore_model_checkpoints(self._trainer, state["model_checkpoints"])

    def _note_new_file(self, path: str) -> None:
        self._folder.note_new_files([*self._folder.new_files, path])

    def _remove_files_of_lost_steps(self) -> None:
        """A ModelCheckpoint would otherwise find its names taken, and add -v1 to them."""
        files, count = (
            self._folder.new_files,
            self._saved.script["new_files"] if self._saved and self._saved.script else 0,
        )
        for path in set(files[count:]) - attached.files_kept_by_model_checkpoints(self._trainer):
            self._trainer.strategy.remove_checkpoint(path)
        if files[count:]:
            self._folder.note_new_files(files[:count])

    def _save(self, *, may_wait: bool = False, is_last: bool = False) -> None:
        """With `may_wait`, a later checkpoint may take its place before it is written, if epochs are very short."""
        if attached.is_past_averaging(self._trainer):
            return
        objects, step = self._fit.objects, self._loops.steps
        self._note_progress()
        with undisturbed(objects.device, objects.device_index):  # The user's `on_save_checkpoint` may draw.
            checkpoint = self._fit.save.lightnings_checkpoint()
        if not self._are_weights_finite(checkpoint["state_dict"]):
            return
        with undisturbed(objects.device, objects.device_index):
            state = self._fit.save.complete(checkpoint, lambda own: [own])
            request = SaveRequest(
                Destination(step=step, last=True), lambda weights: None, partial(self._begin_write, step)
            )
            try:
                self._writer.write(checkpoint, request, may_hold=may_wait)
            except Unpicklable as error:
                return self._give_up(str(error))
        self._is_saved = True
        self._restart_clock()
        if not is_last and (unkept := unkept_state(state)):
            self._writer.wait()
            if self._folder.is_asked_to_resume:
                raise unkept
            self._give_up(str(unkept).partition(". ")[0])

    def _are_weights_finite(self, weights: dict[str, Any]) -> bool:
        trained = [name for name, each in self._module.named_parameters() if each.requires_grad]
        try:
            refuse_nan(weights, trained, self._loops.steps, "")
        except RunFailed:
            notice("The weights are NaN. Training goes on as under the stock Trainer, and they replace no checkpoint.")
            self._restart_clock()
            return False
        return True

    def _note_progress(self) -> None:
        record, trainer = self._folder.record, self._trainer
        stage = record.stages[0]
        record.step = stage.steps = self._loops.steps
        stage.optimizer_steps, stage.accumulate = trainer.global_step, self._accumulate
        stage.epochs = trainer.current_epoch + self._fit.is_in_epoch
        record.metrics = self._loops.scores()

    def _begin_write(self, step: int) -> Callable[[], None]:
        """What it returns runs on the writer's thread. Until the file is on disk, run.json must not promise it."""
        record, frozen = self._folder.record, None
        check_is_own(self._path, record)
        if time.monotonic() - self._recorded_at >= _SECONDS_BETWEEN_RECORDS:
            frozen, self._recorded_at = record.model_copy(update={"saved_step": step}, deep=True), time.monotonic()

        def note_saved() -> None:
            record.saved_step = step
            if frozen:
                frozen.write(self._path)

        return note_saved

    def _restart_clock(self) -> None:
        self._save_by = time.monotonic() + (self._keys.every_seconds or math.inf)


class _Stopped(Interrupted):
    def __str__(self) -> str:
        return (
            f"Stopped by {signal.Signals(self.signum).name}. Step {self.step} is saved in {self.folder}: to continue, "
            "run the script again with resume=True."
        )
