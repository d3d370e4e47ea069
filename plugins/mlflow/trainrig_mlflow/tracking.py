"""Finds the MLflow run that stands for a trainrig run, or creates it with its experiment."""

from mlflow import MlflowClient
from mlflow.entities import LifecycleStage, Run
from mlflow.exceptions import MlflowException
from mlflow.utils.mlflow_tags import MLFLOW_PARENT_RUN_ID

from trainrig import ConfigError, Lock, RunInfo, replacing
from trainrig_mlflow.connection import Connection

ID_TAG = "trainrig.id"


def open_run(connection: Connection, run: RunInfo, experiment: str, name: str, given_id: str | None) -> Run:
    """A given run that stands for another trainrig run already, as in a sweep, gets a child."""
    # A given run may lie in any experiment, where a resume that is not given it would not look.
    note, tags = run.folder / "mlflow" / "id", {ID_TAG: run.id}
    # Runs that start side by side would each create the tables and the experiment, or each take the given run.
    with Lock(connection.work_dir / ".mlflow.lock"):
        client = connection.client
        if given_id is None:
            noted = _active(client, note.read_text(encoding="utf-8")) if note.is_file() else None
            if noted and noted.data.tags.get(ID_TAG) == run.id:
                return noted
            return _found_or_new(client, _experiment_id(client, experiment, connection.artifacts), tags, name)
        stored = _active(client, given_id)
        if stored is None:
            raise ConfigError(f"MLflow has no run {given_id}. Check the logger's run_id, or MLFLOW_RUN_ID.")
        if stored.data.tags.get(ID_TAG, run.id) == run.id:
            client.set_tag(given_id, ID_TAG, run.id, synchronous=True)
        else:
            stored = _found_or_new(client, stored.info.experiment_id, tags | {MLFLOW_PARENT_RUN_ID: given_id}, name)
    note.parent.mkdir(exist_ok=True)
    with replacing(note) as file:
        file.write(stored.info.run_id.encode())
    return stored


def _found_or_new(client: MlflowClient, experiment_id: str, tags: dict[str, str], name: str) -> Run:
    found = client.search_runs([experiment_id], f"tags.`{ID_TAG}` = '{tags[ID_TAG]}'", max_results=1)
    return found[0] if found else client.create_run(experiment_id, tags=tags, run_name=name)


def _active(client: MlflowClient, run_id: str) -> Run | None:
    try:
        stored = client.get_run(run_id)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None
    return stored if stored.info.lifecycle_stage == LifecycleStage.ACTIVE else None


def _experiment_id(client: MlflowClient, name: str, artifacts: str | None) -> str:
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        try:
            return client.create_experiment(name, artifacts)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # A run in another work folder was faster.
                raise
            return _experiment_id(client, name, artifacts)
    if experiment.lifecycle_stage != LifecycleStage.ACTIVE:
        raise ConfigError(
            f"MLflow's experiment {name!r} was deleted, and keeps its name. Restore it there, or name another: "
            "{name: mlflow, args: {experiment: NAME}}."
        )
    return str(experiment.experiment_id)
