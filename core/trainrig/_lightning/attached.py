"""What an attached Trainer needs beyond its boundaries: a way into its fit, its loaders, and what it writes."""

import copy
import csv
import io
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial, wraps
from typing import Any, Protocol

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder, ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.loggers.csv_logs import ExperimentWriter
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from trainrig._lightning.boundaries import Loops
from trainrig._lightning.interception import intercepted

AroundFit = Callable[[Trainer, LightningModule], AbstractContextManager[object]]
State = Mapping[str, Any]

_around_fits: dict[int, AroundFit] = {}
"""By the Trainer's id, since a subclass may define equality. `intercepted` would keep the Trainer alive."""
_PROGRESS_OF_MODEL_CHECKPOINT = (
    "current_score",
    "_last_global_step_saved",
    "_last_checkpoint_saved",
    "_defer_save_until_validation",
)
_METRICS = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")


def wrap_fits(trainer: Trainer, around: AroundFit) -> None:
    """Each fit of that Trainer, and of its deep copies, runs within `around` from now on. A Tuner's does not."""
    _patch_trainers()
    _around_fits[id(trainer)] = around
    weakref.finalize(trainer, _around_fits.pop, id(trainer), None)


def is_wrapped(trainer: Trainer) -> bool:
    return id(trainer) in _around_fits


@cache
def _patch_trainers() -> None:
    stock = Trainer._run

    @wraps(stock)
    def run(self: Any, model: LightningModule, *arguments: Any, **keywords: Any) -> Any:
        around = _around_fits.get(id(self))
        if around is None or self.state.fn != TrainerFn.FITTING or any(map(_is_probe, self.callbacks)):
            return stock(self, model, *arguments, **keywords)
        with around(self, model):
            return stock(self, model, *arguments, **keywords)

    def deep_copy(self: Trainer, memo: dict[int, Any]) -> Any:
        twin = vars(copy)["_reconstruct"](self, memo, *self.__reduce_ex__(4))  # As for a class with no such method.
        if around := _around_fits.get(id(self)):
            wrap_fits(twin, around)
        return twin

    Trainer._run, Trainer.__deepcopy__ = run, deep_copy  # type: ignore[method-assign, attr-defined]


def _is_probe(callback: object) -> bool:
    return isinstance(callback, BatchSizeFinder | LearningRateFinder) and callback._early_exit


def why_not_followable(trainer: Trainer, module: LightningModule) -> str | None:
    """What keeps the fit that is starting from being entered again at a boundary."""
    if trainer.global_step:
        return "this Trainer has trained before"
    if is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
        return "its training_step takes dataloader_iter"
    return None


def finder_among_callbacks(trainer: Trainer) -> str | None:
    """Its probes change the data sets before those are observed, and would unload a resume's checkpoint."""
    finders = (each for each in vars(trainer)["callbacks"] if isinstance(each, BatchSizeFinder | LearningRateFinder))
    return next((type(each).__name__ for each in finders), None)


def is_past_averaging(trainer: Trainer) -> bool:
    """Whether SWA is in or after the epoch that it adds for BatchNorm, in which it changes more than it saves."""
    return any(isinstance(each, StochasticWeightAveraging) and each.momenta for each in vars(trainer)["callbacks"])


class Moments(Protocol):
    def loaders_requested(self, split: str, loaders: Sequence[Any]) -> None:
        """Before they are first iterated."""

    def awaits_validation_loaders(self) -> bool:
        """Whether they are needed before `on_train_start`, although Lightning would request them later."""

    def first_iterating(self) -> AbstractContextManager[object]:
        """Around the iteration that Lightning starts as soon as it has the training loaders."""

    def before_training_end(self) -> None: ...


class ScriptLoops(Loops):
    intercepted = staticmethod(intercepted)

    @property
    def epoch(self) -> int:
        return int(self._trainer.current_epoch)

    @property
    def reloads(self) -> bool:
        return bool(self._trainer.reload_dataloaders_every_n_epochs)

    def training_iterators(self) -> Sequence[object]:
        return list(self._fit_loop._combined_loader._iterator.iterators)

    @property
    def validation_reload_epoch(self) -> float:
        """Loaders that only the sanity check has asked for count as never built."""
        return self._epoch_loop.val_loop._last_val_dl_reload_epoch  # type: ignore[no-any-return]

    @validation_reload_epoch.setter
    def validation_reload_epoch(self, epoch: float) -> None:
        self._epoch_loop.val_loop._last_val_dl_reload_epoch = epoch

    def scores(self) -> dict[str, float]:
        return {name: float(value) for name, value in self._trainer._logger_connector._callback_metrics.items()}

    def metrics(self) -> dict[str, Any]:
        """Unlike the Trainer's properties, this computes none."""
        return {name: dict(getattr(self._trainer._logger_connector, name)) for name in _METRICS}

    def restore_metrics(self, metrics: State) -> None:
        for name in _METRICS:
            getattr(self._trainer._logger_connector, name).update(metrics[name])

    @contextmanager
    def also_reporting_to(self, moments: Moments, loops: Loops) -> Iterator[None]:
        """Enter it before `loops.reporting_to`, so that these moments lie within those."""
        fit, validation = self._fit_loop, self._epoch_loop.val_loop
        iterating = ExitStack()

        def set_up_training(stock: Any) -> None:
            with iterating:
                stock()

        def before_first_iteration(stock: Any) -> None:
            stock()
            moments.loaders_requested("train", fit._combined_loader.flattened)
            iterating.enter_context(moments.first_iterating())

        def set_up_validation(stock: Any) -> None:
            stock()
            if validation._combined_loader is not None:
                moments.loaders_requested("val", validation._combined_loader.flattened)

        def start_training(stock: Any) -> None:
            if moments.awaits_validation_loaders():
                self._trainer.validating = True
                validation.setup_data()
                self._trainer.training = True
            stock()

        def end_training(stock: Any) -> None:
            moments.before_training_end()
            stock()

        def unless_nested(handler: Callable[[Any], None], stock: Any) -> None:
            stock() if loops._depth else handler(stock)

        with ExitStack() as undo:
            for thing, name, handler in [
                (fit, "setup_data", set_up_training),
                (fit, "_load_combined_loader_states", before_first_iteration),
                (validation, "setup_data", set_up_validation),
                (fit, "on_run_start", start_training),
                (fit, "on_run_end", end_training),
            ]:
                undo.enter_context(intercepted(thing, name, partial(unless_nested, handler)))
            yield


# ModelCheckpoint.


def _model_checkpoints(trainer: Trainer) -> list[ModelCheckpoint]:
    return [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]


def progress_of_model_checkpoints(trainer: Trainer) -> dict[str, State]:
    """What they do not save or load themselves."""
    return {
        each.state_key: {name: getattr(each, name) for name in _PROGRESS_OF_MODEL_CHECKPOINT if hasattr(each, name)}
        for each in _model_checkpoints(trainer)
    }


def restore_model_checkpoints(trainer: Trainer, progress: Mapping[str, State]) -> None:
    for each in _model_checkpoints(trainer):
        vars(each).update(progress.get(each.state_key, {}))


def files_kept_by_model_checkpoints(trainer: Trainer) -> set[str]:
    return {
        path for x in _model_checkpoints(trainer) for path in (*x.best_k_models, x.best_model_path, x.last_model_path)
    }


@contextmanager
def noting_new_model_checkpoints(trainer: Trainer, note: Callable[[str], None]) -> Iterator[None]:
    """A ModelCheckpoint asks whether a name is taken just before it writes or links a file under that name."""

    def file_exists(stock: Any, filepath: Any, trainer: Trainer) -> Any:
        if not (exists := stock(filepath, trainer)):
            note(str(filepath))
        return exists

    with ExitStack() as undo:
        for each in _model_checkpoints(trainer):
            undo.enter_context(intercepted(each, "file_exists", file_exists))
        yield


# Loggers.


def logger_versions(trainer: Trainer) -> dict[str, int | str]:
    """Those of the loggers that take the next free version unless they are given one."""
    return {key: logger.version for key, logger in _versioned(trainer).items()}


def reopen_loggers(trainer: Trainer, versions: Mapping[str, int | str], states: Mapping[str, State], step: int) -> None:
    """They go on in their earlier folders, with the rows that they had at the checkpoint."""
    for key, logger in _versioned(trainer).items():
        if key not in versions:
            continue
        if logger._experiment is not None:  # The script has used it already.
            logger.finalize("success")
        logger._version, logger._experiment = versions[key], None
        if isinstance(logger, TensorBoardLogger):
            logger._kwargs = logger._kwargs | {"purge_step": step}
        else:
            logger._experiment = writer = ExperimentWriter.__new__(ExperimentWriter)
            with intercepted(writer, "_check_log_dir_exists", lambda stock: None):  # That deletes metrics.csv.
                ExperimentWriter.__init__(writer, logger.log_dir)
    rewind_csv_loggers(trainer, {key: states.get(key, _NO_ROWS) for key in versions})


_NO_ROWS: State = {"bytes": 0, "keys": [], "pending": []}


def csv_loggers_progress(trainer: Trainer) -> dict[str, State]:
    found: dict[str, State] = {}
    for key, logger in _versioned(trainer).items():
        if isinstance(logger, CSVLogger) and (writer := logger._experiment) is not None:
            size = writer._fs.size(writer.metrics_file_path) if writer._fs.isfile(writer.metrics_file_path) else 0
            pending = [{name: "" if x is None else str(x) for name, x in row.items()} for row in writer.metrics]
            found[key] = {"bytes": size, "keys": list(writer.metrics_keys), "pending": pending}
    return found


def rewind_csv_loggers(trainer: Trainer, states: Mapping[str, State]) -> None:
    for key, logger in _versioned(trainer).items():
        if not isinstance(logger, CSVLogger) or (state := states.get(key)) is None:
            continue
        writer = logger.experiment
        writer.metrics_keys, writer.metrics = list(state["keys"]), list(state["pending"])
        files, path = writer._fs, writer.metrics_file_path
        if not files.isfile(path):
            continue
        if not state["bytes"]:
            files.rm_file(path)
            continue
        text = io.StringIO()  # Later rows may have added columns, and without those the file begins as it did then.
        rows = csv.DictWriter(text, state["keys"], extrasaction="ignore")
        rows.writeheader()
        with files.open(path, "r", newline="") as file:
            rows.writerows(csv.DictReader(file))
        files.pipe_file(f"{path}.new", text.getvalue().encode()[: state["bytes"]])
        files.mv(f"{path}.new", path)


def _versioned(trainer: Trainer) -> dict[str, Any]:
    kinds = CSVLogger | TensorBoardLogger
    return {f"{type(each).__name__} {at}": each for at, each in enumerate(trainer.loggers) if isinstance(each, kinds)}
