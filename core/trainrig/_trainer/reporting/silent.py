"""The logger of the ranks that do not write, and of checks."""

from lightning.pytorch.loggers.logger import DummyLogger
from typing_extensions import override

from trainrig._registry.contracts import RunInfo


class SilentLogger(DummyLogger):
    """Takes the place of a logger that must not write, as under Lightning's `fast_dev_run`, but has a folder."""

    def __init__(self, run: RunInfo) -> None:
        super().__init__()
        self._run = run

    @property
    @override
    def name(self) -> str:
        return self._run.name

    @property
    @override
    def version(self) -> str:
        return self._run.version

    @property
    @override
    def save_dir(self) -> str:
        return str(self._run.folder)

    @property
    @override
    def log_dir(self) -> str:
        return self.save_dir

    @property
    @override
    def root_dir(self) -> str:
        return self.save_dir
