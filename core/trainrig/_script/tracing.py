"""A script's fit under `engine verify`: short, traced, and with nothing written beside the user's real results."""

import pickle
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers.logger import DummyLogger

from trainrig._base.errors import ConfigError, Interrupted
from trainrig._base.exit import exit_at_once
from trainrig._base.terminal import say
from trainrig._lightning import attached
from trainrig._script.rehearsal import Rehearsal
from trainrig._script.session import stage_name
from trainrig._stages.verification.trace import STEPS_IN_EPOCH, STEPS_IN_STAGE, Trace, Tracer

_VALIDATION_BATCHES = 3


@contextmanager
def rehearsing(trainer: Trainer, rehearsal: Rehearsal) -> Iterator[None]:
    """Around the fit. The process ends with it."""
    _shorten(trainer, rehearsal)
    file = rehearsal.folder / f"rank{trainer.global_rank:05}.trace"
    trace: Trace = pickle.loads(file.read_bytes()) if file.exists() else Trace(rehearsal.stops)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # The script's own handler may upload, or requeue a job.
    tracer = Tracer(trace, 0, stage_name(0), partial(signal.raise_signal, signal.SIGTERM))
    with _ending_the_script(trainer), attached.with_callbacks(trainer, [tracer]):
        try:
            yield
        finally:
            file.write_bytes(pickle.dumps(trace))


@contextmanager
def _ending_the_script(trainer: Trainer) -> Iterator[None]:
    """What follows its fit, even in a `finally`, would put weights that have hardly trained in place of real ones."""
    status = 0
    try:
        yield
    except Interrupted as stop:
        status = 128 + stop.signum
    except ConfigError as error:
        status = 2
        say(error, stderr=True)
    except BaseException:
        status = 1
        traceback.print_exc()
    sys.stderr.flush()
    if status != 1:
        trainer.strategy.barrier()  # Once any rank exits, its launcher ends the others.
    exit_at_once(status)


def _shorten(trainer: Any, rehearsal: Rehearsal) -> None:
    attached.redirect_outputs(trainer, str(rehearsal.folder))
    trainer.loggers = [_Silent(str(rehearsal.folder)) for _ in trainer.loggers]
    for callback in trainer.callbacks:
        if isinstance(callback, Checkpoint) and hasattr(callback, "dirpath"):
            callback.dirpath = str(rehearsal.folder / "checkpoints")
    batches = STEPS_IN_EPOCH * trainer.accumulate_grad_batches * (3 if trainer.max_epochs == 1 else 1)
    trainer.limit_train_batches = _at_most(trainer.limit_train_batches, batches)
    trainer.limit_val_batches = trainer.limit_val_batches and _at_most(trainer.limit_val_batches, _VALIDATION_BATCHES)
    if not isinstance(trainer.val_check_interval, float):
        trainer.val_check_interval = 1.0
    epochs = STEPS_IN_STAGE // STEPS_IN_EPOCH
    trainer.fit_loop.max_epochs = epochs if trainer.max_epochs in (None, -1) else min(trainer.max_epochs, epochs)


def _at_most(limit: float, most: int) -> int:
    return min(limit, most) if isinstance(limit, int) else most


class _Silent(DummyLogger):
    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder = folder

    @property
    def save_dir(self) -> str:
        return self._folder

    log_dir = root_dir = save_dir
