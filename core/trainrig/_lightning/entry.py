"""The ways into a script's own Trainers, loggers and tuners. Their classes are patched in place, once and for good.

Rebinding the name `Trainer` would miss LightningCLI's default, deep imports and subclasses that exist already.
"""

import copy
import csv
import signal
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Protocol

from lightning.fabric.loggers.csv_logs import _ExperimentWriter
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.exceptions import SIGTERMException, _TunerExitException

from trainrig._lightning import attached, launchers, tuners
from trainrig._lightning.interception import wrap
from trainrig._lightning.patches import patched


class Owner(Protocol):
    """The run that a Trainer or a logger belongs to."""

    def log_version(self, folder: str, free: int) -> int: ...

    def finding(self, found: dict[str, Any]) -> dict[str, Any]: ...


_settled: "weakref.WeakValueDictionary[int, object]" = weakref.WeakValueDictionary()
"""The loggers whose version their run has had its say in."""


def patch(
    owner_of: Callable[[object], Owner | None],
    fitting: Callable[[Trainer, LightningModule], AbstractContextManager[object]],
    copied: Callable[[Trainer, Trainer], None],
    keeps_rows: Callable[[str], bool],
) -> None:
    def run(stock: Any, trainer: Any, model: LightningModule, *arguments: Any, **keywords: Any) -> Any:
        if (owner := owner_of(trainer)) is None:
            return stock(trainer, model, *arguments, **keywords)
        is_stock = trainer.fast_dev_run or trainer.barebones
        with ExitStack() as around:
            if not is_stock and attached.is_ddp(trainer) and trainer.world_size > 1:
                from trainrig._lightning.padding import without_padding

                around.enter_context(launchers.meeting_afresh())
                around.enter_context(without_padding(trainer))
                around.enter_context(attached.ending_evaluation_at_sigterm(trainer))
            if not is_stock and trainer.state.fn == TrainerFn.FITTING:
                finder = tuners.finder_of_tuner(trainer)
                around.enter_context(_searching(trainer, finder, owner) if finder else fitting(trainer, model))
            with _stopped_by_lightning(trainer):
                return stock(trainer, model, *arguments, **keywords)

    def next_version(stock: Any, logger: Any) -> int:
        if (owner := owner_of(logger)) is None:
            return int(stock(logger))
        _settled[id(logger)] = logger
        return owner.log_version(logger.root_dir, stock(logger))

    def check_log_dir(stock: Any, writer: Any) -> None:
        if not keeps_rows(writer.metrics_file_path):
            stock(writer)  # It deletes metrics.csv.
        elif writer._fs.isfile(writer.metrics_file_path):
            with writer._fs.open(writer.metrics_file_path, "r", newline="") as file:
                writer.metrics_keys = next(csv.reader(file), [])

    def deep_copy(trainer: Trainer, memo: dict[int, Any]) -> Any:
        twin = vars(copy)["_reconstruct"](trainer, memo, *trainer.__reduce_ex__(4))  # As with no such method.
        copied(trainer, twin)
        return twin

    wrap(Trainer, "_run", run)
    wrap(CSVLogger, "_get_next_version", next_version)
    wrap(TensorBoardLogger, "_get_next_version", next_version)
    wrap(_ExperimentWriter, "_check_log_dir_exists", check_log_dir)
    wrap(_ExperimentWriter, "_rewrite_with_new_header", _rewrite_a_copy)
    Trainer.__deepcopy__ = deep_copy  # type: ignore[attr-defined]


def _rewrite_a_copy(stock: Any, writer: Any, columns: list[str]) -> None:
    """For a new column, CSVLogger empties its file and writes it again. A kill in between would lose the rows."""
    path = writer.metrics_file_path
    writer._fs.cp_file(path, draft := f"{path}.new")
    with patched(writer, "metrics_file_path", draft):
        stock(writer, columns)
    writer._fs.mv(draft, path)


@contextmanager
def _searching(trainer: Trainer, finder: Any, owner: Owner) -> Iterator[None]:
    """Around a Tuner's search, which is no fit of the run. On resume, what it found before wins."""
    try:
        yield
    except _TunerExitException:  # That is how a search ends.
        tuners.adopt(trainer, finder, owner.finding(tuners.findings(trainer, finder)))
        raise


@contextmanager
def _stopped_by_lightning(trainer: Trainer) -> Iterator[None]:
    """Lightning's own handlers answer a signal before training, in an evaluation, and in a fit that is not saved."""
    try:
        yield
    except SIGTERMException as stop:  # With its status 0, the run would pass for finished.
        stop.code = 128 + signal.SIGTERM
        raise
    except KeyboardInterrupt:
        attached.drop_unstarted_fetchers(trainer)
        raise


def settle_versions(trainer: Trainer, owner: Owner) -> None:
    """For loggers that have taken a version before they had a run: on resume, they go back to their earlier one."""
    for logger in trainer.loggers:
        if isinstance(logger, CSVLogger | TensorBoardLogger) and id(logger) not in _settled:
            if not isinstance(taken := logger._version, int):
                continue
            _settled[id(logger)] = logger
            if (version := owner.log_version(logger.root_dir, taken)) != taken:
                logger.finalize("success")
                logger._version, logger._experiment = version, None
