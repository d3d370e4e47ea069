"""Finds the MLflow run that stands for a trainrig run, or creates it with its experiment and database."""

import os
import re
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import LifecycleStage, Run
from mlflow.exceptions import MlflowException
from sqlalchemy import URL
from sqlalchemy.exc import SQLAlchemyError

from trainrig import ConfigError, RunInfo

ID_TAG = "trainrig.id"
_SERVERS = ("http", "https", "databricks")


def open_run(run: RunInfo, uri: str | None, experiment: str, name: str) -> tuple[MlflowClient, Run]:
    work_dir = run.folder.parents[1]
    database = work_dir / "mlflow.db"
    try:
        # Runs that start side by side would each create the tables and the experiment.
        with FileLock(work_dir / ".mlflow.lock"):
            if uri is None and not database.exists():
                _create_database(database)
            client = MlflowClient(uri or _sqlite_uri(database))
            # A server has a place for artifacts. For a database, MLflow would choose the current folder.
            is_server = uri is not None and (urlsplit(uri).scheme or uri) in _SERVERS
            artifacts = None if is_server else (work_dir / "mlartifacts").as_uri()
            experiment_id = _experiment_id(client, experiment, artifacts)
        found = client.search_runs([experiment_id], f"tags.`{ID_TAG}` = '{run.id}'", max_results=1)
        if found:
            return client, found[0]
        return client, client.create_run(experiment_id, tags={ID_TAG: run.id}, run_name=name)
    except (MlflowException, SQLAlchemyError) as error:
        message = f"mlflow cannot use {uri or database}: {error}\nCheck its tracking_uri, or MLFLOW_TRACKING_URI."
        raise ConfigError(re.sub(r"(?<=://)[^/@\s]+@", "", message)) from None  # A URI may hold a password.


def _create_database(database: Path) -> None:
    """It takes seconds, and one that a kill left half made would fail every later run in the work folder."""
    with tempfile.TemporaryDirectory(prefix=".mlflow-", dir=database.parent) as scratch:
        new = Path(scratch) / database.name
        MlflowClient(_sqlite_uri(new)).search_experiments(max_results=1)
        os.replace(new, database)


def _sqlite_uri(database: Path) -> str:
    return URL.create("sqlite", database=str(database)).render_as_string()


def _experiment_id(client: MlflowClient, name: str, artifacts: str | None) -> str:
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        return client.create_experiment(name, artifacts)
    if experiment.lifecycle_stage != LifecycleStage.ACTIVE:
        raise ConfigError(
            f"MLflow's experiment {name!r} was deleted, and keeps its name. Restore it there, or name another: "
            "{name: mlflow, args: {experiment: NAME}}."
        )
    return str(experiment.experiment_id)
