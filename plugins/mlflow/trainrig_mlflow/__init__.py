"""MLflow logging."""

import os

from pydantic import Field

from trainrig import Component, Options, hookimpl

API_VERSION = 1

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # Before anything imports MLflow.


class MLflowOptions(Options):
    tracking_uri: str | None = Field(
        None, min_length=1, description="Default: MLFLOW_TRACKING_URI, or mlflow.db in the work folder"
    )
    experiment: str | None = Field(
        None, min_length=1, max_length=500, description="Default: MLFLOW_EXPERIMENT_NAME, or the run's name"
    )
    name: str | None = Field(None, min_length=1, max_length=250, description="Default: the run's version")
    run_id: str | None = Field(None, min_length=1, description="A run to log to. Default: MLFLOW_RUN_ID")
    tags: dict[str, str] = Field({}, description="Tags")
    live: bool = Field(False, description="Send values every few seconds, and not only once a checkpoint covers them")
    upload_best: bool = Field(False, description="Upload best.ckpt as an artifact when the run finishes")


@hookimpl
def trainrig_loggers() -> list[Component]:
    summary = "One MLflow run, across stages and resumes"
    return [Component("mlflow", "trainrig_mlflow.logger:MLflowLogger", MLflowOptions, summary, requires=["mlflow"])]
