"""A sweep that is checked here, and trained by other processes."""

from collections.abc import Iterator

from trainrig import Engine
from trainrig_sweep._arguments import Source, read_arguments
from trainrig_sweep._design import Design
from trainrig_sweep._folder import SweepFolder
from trainrig_sweep._resuming import check_folder, open_folder, reopen
from trainrig_sweep._search import Search


class SweepPlan:
    """Takes what `sweep` takes, and checks the config of each point. Only `create` writes anything.

    It is for starting the workers elsewhere, and has the sweep's `folder`, `version` and number of `workers`.
    """

    def __init__(self, config: Source, *overrides: Source, resume: bool = False, retry_failed: bool = False) -> None:
        self._resume, self._retry_failed = resume or retry_failed, retry_failed
        self._design = design = Design(read_arguments([config, *overrides]))
        check_folder(design, resume=self._resume)
        self._points = Search(design).points_to_check()
        self._runs = design.checked_runs(self._points)
        existing = SweepFolder.existing(design.config) if self._resume else None
        self.folder = existing.path if existing else SweepFolder.next_path(design.config)
        self.version = self.folder.name.removeprefix(f"{design.config['name']}-")
        self.workers = design.workers

    def engines(self) -> Iterator[Engine]:
        """One for each point and each repeat. For a search, they have its listed values and the ends of its ranges."""
        return (self._design.engine.with_overrides(*overrides) for _, overrides in self._runs)

    def create(self) -> None:
        """Make the folder, for processes to join with this `version` and `resume`."""
        self._design.config["version"] = self.version
        folder = open_folder(self._design, self._points[0], resume=self._resume)
        reopen(folder, retry_failed=self._retry_failed)
