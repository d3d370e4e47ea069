"""Connects a stage to the requests of `engine control`."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from typing_extensions import override

from trainrig._build.feeding import StageData
from trainrig._build.setup import StageSetup
from trainrig._lightning.patches import patched
from trainrig._stages.checkpointer import Checkpointer
from trainrig._stages.length import Counters
from trainrig._stages.session import Session
from trainrig._trainer.control import Control, Controlled, ValidationData
from trainrig._trainer.parts import RunningFit


def stage_control(
    session: Session, setup: StageSetup, fit: RunningFit, counters: Counters, checkpointer: Checkpointer
) -> Control:
    controlled = Controlled(
        inbox=session.inbox,
        record=session.record.current,
        store=setup.objects.store,
        checkpoints=session.run.folder / "checkpoints",
        loggers=session.loggers,
        step=lambda: counters.run_step,
        save=checkpointer.save_on_request,
        validating=partial(_spare_feeds, setup),
    )
    return Control(fit, controlled)


class _Feeds(ValidationData):
    def __init__(self, data: StageData) -> None:
        self._data = data

    @override
    def users_loaders(self, of_loop: list[Any]) -> list[Any]:
        return list(self._data.loaders.get("val", ()))

    @override
    def for_loop(self, loaders: list[Any]) -> list[Any]:
        return self._data.feeds("val", loaders)


@contextmanager
def _spare_feeds(setup: StageSetup) -> Iterator[ValidationData]:
    """A requested validation gets feeds of its own, so that the stage's keep their place."""
    with closing(setup.data.spare()) as data, patched(setup, "data", data), setup.trainer.nested_run():
        yield _Feeds(data)
