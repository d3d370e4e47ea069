"""The data of a requested validation in a config's stage: feeds of its own, so that the stage's keep their place."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from typing_extensions import override

from trainrig._build.feeding import StageData
from trainrig._build.setup import StageSetup
from trainrig._lightning.patches import patched
from trainrig._trainer.control import ValidationData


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
def spare_feeds(setup: StageSetup) -> Iterator[ValidationData]:
    with closing(setup.data.spare()) as data, patched(setup, "data", data), setup.trainer.nested_run():
        yield _Feeds(data)
