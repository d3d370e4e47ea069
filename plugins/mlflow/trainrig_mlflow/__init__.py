"""MLflow logging. A logger hears neither why a run ended nor when a checkpoint is durable, so the events tell it."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakSet

from pydantic import Field

from trainrig import Component, Options, RunInfo, hookimpl

if TYPE_CHECKING:
    from trainrig_mlflow.logger import MLflowLogger

API_VERSION = 1

built: WeakSet[MLflowLogger] = WeakSet()
"""Each logger adds itself. For a run without one, the listeners do nothing, and MLflow is never imported."""
_training: dict[Path, list[MLflowLogger]] = {}


class MLflowOptions(Options):
    tracking_uri: str | None = Field(
        None, min_length=1, description="Default: MLFLOW_TRACKING_URI, or mlflow.db in the work folder"
    )
    experiment: str | None = Field(
        None, min_length=1, max_length=500, description="Default: MLFLOW_EXPERIMENT_NAME, or the run's name"
    )
    name: str | None = Field(None, min_length=1, max_length=250, description="Default: the run's version")
    tags: dict[str, str] = Field({}, description="Tags")
    live: bool = Field(False, description="Send values every few seconds, and not only once a checkpoint covers them")
    upload_best: bool = Field(False, description="Upload best.ckpt as an artifact when the run finishes")


@hookimpl
def trainrig_loggers() -> list[Component]:
    summary = "One MLflow run, across stages and resumes"
    return [Component("mlflow", "trainrig_mlflow.logger:MLflowLogger", MLflowOptions, summary, requires=["mlflow"])]


@hookimpl
def trainrig_run_started(run: RunInfo) -> None:
    _training[run.folder] = [logger for logger in built if logger.run is run]
    for logger in _training[run.folder]:
        logger.run_started()


@hookimpl
def trainrig_checkpoint_saved(run: RunInfo, path: Path, step: int) -> None:
    if path.name == "last.ckpt":  # A run does not resume from the others.
        for logger in _training[run.folder]:
            logger.send_history(up_to=step)


@hookimpl
def trainrig_run_ended(run: RunInfo, status: str, error: BaseException | None) -> None:
    for logger in _training.pop(run.folder):
        logger.run_ended(status, error)
