"""The way from a config to a finished run."""

from pathlib import Path
from typing import Any

from trainrig._config.resolve import Source, read_sources
from trainrig._errors import ConfigError, NotExact
from trainrig._launch import launch
from trainrig._plan.plan import Plan
from trainrig._plan.planner import make_plan
from trainrig._run import Run
from trainrig._runs.defaults import with_defaults_of
from trainrig._runs.request import RunRequest, request_run


class Engine:
    """Resolves a config into a plan, and launches it.

    `_training/run.py` shows what each rank then does.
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
        """Train, or with `resume` continue the newest run of this name, if there is one.

        Where `trainer.max_time` ends it with work left, the run's status is `interrupted`.
        """
        return Run(self._launch(request_run(self._plan, resume=resume, profiles=profile)), self._plan.tree)

    def check(self) -> None:
        """Run a few batches of every stage, and leave nothing behind."""
        self._launch(request_run(self._plan, is_check=True))

    def verify(self) -> None:
        """Train a few steps unbroken and interrupted, and compare. Raises `RunFailed` with what differs and the fix."""
        if problem := launch(self._plan, "trainrig._verification.verify:verify"):
            raise NotExact(problem)

    def validate(self) -> dict[str, float]:
        """The validation metrics of the weights that training would start from. Nothing is written."""
        metrics: dict[str, float] = launch(
            self._plan, "trainrig._evaluation.evaluate:validate", folder=None, choice=None
        )
        return metrics

    def _launch(self, request: RunRequest) -> Path:
        plan = with_defaults_of(request.resumed, self._plan)
        try:
            folder: Path = launch(plan, "trainrig._training.run:train", request=request)
        except Exception as error:
            if not isinstance(error, ConfigError):
                request.mark_failed(error)  # Rank 0 may have died before it could.
            raise
        return folder
