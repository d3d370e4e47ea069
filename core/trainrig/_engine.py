"""The way from a config to a finished run."""

import tempfile
from pathlib import Path
from typing import Any

from trainrig._config.resolve import Source, read_sources
from trainrig._errors import ConfigError
from trainrig._launch import launch
from trainrig._plan.plan import Plan
from trainrig._plan.planner import make_plan
from trainrig._run import Run
from trainrig._runs.folder import mark_failed


class Engine:
    """Resolves a config into a plan, and launches it.

    On each rank, `_training/experiment.py` then checks the targets, opens the run folder, and for each stage
    assembles a Trainer, fits, and hands the weights over to the next.
    """

    def __init__(self, plan: Plan) -> None:
        """Use `Engine.from_config`."""
        self._plan = plan

    @classmethod
    def from_config(cls, config: Source, *overrides: Source) -> "Engine":
        """Merge files, mappings and `key.path=value` overrides, and check the result. Raises `ConfigError`."""
        return cls(make_plan(read_sources([config, *overrides])))

    @property
    def config(self) -> dict[str, Any]:
        """The resolved config, without keys and tokens."""
        return self._plan.document()

    def train(self, resume: bool = False, *, profile: bool = False) -> Run:
        """Train, or with `resume` continue the newest run of this name, if there is one."""
        return Run(self._launch(resume=resume, check=False, profile=profile), self._plan.tree)

    def check(self) -> None:
        """Run a few batches of every stage, and leave nothing behind."""
        self._launch(resume=False, check=True, profile=False)

    def _launch(self, **how: bool) -> Path:
        with tempfile.TemporaryDirectory(prefix="trainrig-") as scratch:
            memo = Path(scratch) / "folder"
            try:
                folder: Path = launch(self._plan, "trainrig._training.experiment:train", memo.parent, memo=memo, **how)
            except Exception as error:
                if memo.is_file() and not isinstance(error, ConfigError):
                    mark_failed(Path(memo.read_text()), error)  # Rank 0 may have died before it could.
                raise
        return folder
