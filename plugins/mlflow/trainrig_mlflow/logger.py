"""Keeps an MLflow run equal to a run's metrics.jsonl. A value is sent only past the end of its curve there."""

import math
import os
import time
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import mlflow
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag

from trainrig import ConfigError, Run, RunInfo, ServiceLogger, ServiceRow, mirror_of, notice, replacing
from trainrig_mlflow.connection import Connection, limited
from trainrig_mlflow.names import as_key, as_text, flattened
from trainrig_mlflow.tracking import ID_TAG, open_run

_STATUSES = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
_ERROR_TAG = "trainrig.error"
_SECONDS_FOR_REQUEST = 10
_BYTES_OF_LARGE_FILE = 2**18


class MLflowLogger(ServiceLogger):
    service = "MLflow"

    def __init__(
        self,
        run: RunInfo,
        tracking_uri: str | None,
        experiment: str | None,
        name: str | None,
        tags: Mapping[str, str],
        live: bool,
        upload_best: bool,
        run_id: str | None = None,
    ) -> None:
        super().__init__(run, live=live)
        if upload_best and not run.monitor:
            raise ConfigError("upload_best needs a best checkpoint. Set checkpoint.monitor.")
        self._tags, self._upload_best, self._run_name, self._is_live = tags, upload_best, name, live
        tracking_uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        if not tracking_uri and mirror_of(run.folder):
            raise ConfigError("MLflow's own database cannot be kept in a bucket. Give the tracking_uri of a server.")
        self._connection = Connection(tracking_uri, run.folder.parent.parent)
        self._experiment_name = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or run.name
        self._given_id = run_id or os.environ.get("MLFLOW_RUN_ID") or None
        self._stored: mlflow.entities.Run | None = None
        self._ends: dict[str, int] = {}
        """The last step of each curve."""
        self._tasks: deque[Callable[[], None]] = deque()
        """What is to be sent beside the rows."""
        self._failed_tasks: list[Callable[[], None]] = []
        self._images = run.folder / "mlflow" / "images"
        """They wait here, so that a later process can send them."""
        self._tasks.extend(partial(self._upload_image, each) for each in sorted(self._images.rglob("*.png")))

    @property
    def name(self) -> str:
        return self.run.name

    @property
    def version(self) -> str:
        return self.run.version

    @property
    def save_dir(self) -> str:
        return str(self.run.folder)

    @property
    def experiment(self) -> MlflowClient:
        """As in Lightning's MLFlowLogger, the client."""
        self.start()
        return self._connection.client

    @property
    def run_id(self) -> str | None:
        """None until MLflow has been reached."""
        self.start()
        return self._id if self._stored else None

    @property
    def experiment_id(self) -> str | None:
        self.start()
        return self._stored.info.experiment_id if self._stored else None

    def log_hyperparams(self, params: dict[str, Any] | Namespace, *args: Any, **kwargs: Any) -> None:
        texts = {as_key(name): as_text(value) for name, value in flattened(params).items()}
        self._tasks.append(partial(self._send_parameters, texts))
        self.send_soon()

    def log_image(self, key: str, images: list[Any], step: int | None = None) -> None:
        """Under a name with the step in it, so that a step which is repeated replaces its image."""
        for index, image in enumerate(images):
            suffix = f"-{index}" if len(images) > 1 else ""
            file = self._images / as_key(key) / f"step{step or 0:06}{suffix}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            picture: Any = image if isinstance(image, mlflow.Image) else mlflow.Image(image)
            with replacing(file) as stream:
                picture.to_pil().save(stream, "PNG")
            self._tasks.append(partial(self._upload_image, file))
        self.send_soon()

    # The rest runs on the sending thread.

    def check(self) -> None:
        with self._connection.refusals_explained(), limited(self.seconds_to_answer):
            self._connection.check(self._experiment_name)

    def connect(self) -> None:
        with self._connection.refusals_explained(), limited(_SECONDS_FOR_REQUEST):
            if self._stored is None:
                with self.taking_long():
                    self._stored = self._open()
            stored = self._client.get_run(self._id)
            self._ends = {key: each.step for key, each in _latest(stored).items()}
            if self.is_training:
                self._client.update_run(self._id, status="RUNNING", name=self._run_name)
                tags = {**self._tags, "trainrig.folder": str(self.run.folder)}
                self._log(tags=[RunTag(as_key(key), as_text(value)) for key, value in tags.items()])
                if _ERROR_TAG in stored.data.tags:
                    self._client.delete_tag(self._id, _ERROR_TAG)
                self._tasks.append(partial(self._upload, self.run.folder / "config.yaml"))

    def send(self, rows: list[ServiceRow]) -> None:
        metrics = []
        for row in rows:
            for name, value in row.values.items():
                if row.step > self._ends.get(key := as_key(name), -1):
                    self._ends[key] = row.step
                    metrics.append(Metric(key, value, int(row.time * 1000), row.step))
        with limited(_SECONDS_FOR_REQUEST):
            self._log(metrics=metrics)
            while self._tasks:
                try:
                    self._tasks[0]()
                except Exception:
                    # If MLflow answers, the trouble is this task's own, such as a closed artifact store. It must
                    # not hold up the rows, so `close` tries it again and reports it.
                    self.check()
                    self._failed_tasks.append(self._tasks[0])
                self._tasks.popleft()

    def close(self, status: str, error: BaseException | None) -> None:
        with limited(_SECONDS_FOR_REQUEST):
            stored = self._client.get_run(self._id)
            if status == "finished" or not self.is_training:
                self._send_what_has_no_curve(stored)
            if self.is_training and status == "failed":
                first_line = str(error).strip().partition("\n")[0]
                self._client.set_tag(self._id, _ERROR_TAG, as_text(f"{type(error).__name__}: {first_line}"))
            try:
                if self.is_training:
                    self._upload(self.run.folder / "config.yaml")  # A resume may have rewritten it.
                    for name, file in self.best_files().items() if status == "finished" and self._upload_best else ():
                        self._upload(file, Path("checkpoints", name).parent.as_posix())
                for task in self._failed_tasks:
                    task()
            finally:
                if self.is_training or stored.info.status == "RUNNING":  # It is new, or its process was killed.
                    self._connection.end_run(self._id, _STATUSES.get(status, "FAILED"))

    @property
    def _client(self) -> MlflowClient:
        return self._connection.client

    @property
    def _id(self) -> str:
        assert self._stored is not None
        return str(self._stored.info.run_id)

    def _open(self) -> mlflow.entities.Run:
        name = self._run_name or self.run.version
        find = partial(open_run, self._connection, self.run, self._experiment_name, name, self._given_id)
        stored = find()
        if not (self.is_training and self._has_other_history(stored)):
            return stored
        if stored.info.status == "RUNNING" and stored.info.run_id != self._given_id:
            self._client.update_run(stored.info.run_id, status="KILLED")
        self._client.set_tag(stored.info.run_id, ID_TAG, f"{self.run.id}-discarded", synchronous=True)
        notice(
            f"MLflow's run {stored.info.run_id} has values that this folder has not, as after a backup was restored. "
            "It cannot take them back, so a new MLflow run gets the whole history."
        )
        return find()

    def _has_other_history(self, stored: mlflow.entities.Run) -> bool:
        """Whether a curve there ends past the step that training goes on from, or in another value than ours."""
        if self._is_live and stored.info.status in ("RUNNING", "FAILED"):
            return False  # A crash leaves live values ahead of the checkpoint.
        ends, rows = _latest(stored), Run.open(self.run.folder).history
        ours: dict[str, list[float]] = {"epoch": []}
        for row in rows:
            for name in row.keys() - {"stage", "step"}:
                if end := ends.get(key := as_key(name)):
                    values = ours.setdefault(key, [])
                    if row["step"] == end.step and row[name] is not None:
                        values.append(row[name])
        return any(
            ends[key].step > self.run.resumed_step
            or (values and not self._is_live and not any(math.isclose(ends[key].value, each) for each in values))
            for key, values in ours.items()
            if key in ends
        )

    def _log(self, **batch: list[Any]) -> None:
        self._client.log_batch(self._id, **batch, synchronous=True)

    def _send_parameters(self, texts: Mapping[str, str]) -> None:
        """MLflow refuses to change a parameter, so a later value becomes the tag `current.KEY`."""
        stored = self._client.get_run(self._id).data
        new, tags = [], []
        for key, text in texts.items():
            current = as_key(f"current.{key}")
            if key not in stored.params:
                new.append(Param(key, text))
            elif text != stored.tags.get(current, stored.params[key]):
                tags.append(RunTag(current, text))
        self._log(params=new, tags=tags)

    def _send_what_has_no_curve(self, stored: mlflow.entities.Run) -> None:
        """Such as a test's results. A second value at a step of a curve from training would spoil it."""
        if not self.in_no_row:
            return
        curves = {name for row in Run.open(self.run.folder).history for name in row}
        latest = {key: (each.step, each.value) for key, each in _latest(stored).items()}
        now = int(time.time() * 1000)
        metrics = [
            Metric(as_key(name), value, now, step)
            for step, values in self.in_no_row
            for name, value in values.items()
            if name not in curves and latest.get(as_key(name)) != (step, value)
        ]
        self._log(metrics=metrics)
        self.in_no_row = []

    def _upload_image(self, file: Path) -> None:
        if file.exists():  # A repeated step puts it on the list twice.
            self._upload(file, file.parent.relative_to(self._images.parent).as_posix())
            file.unlink()

    def _upload(self, file: Path, folder: str | None = None) -> None:
        if file.stat().st_size < _BYTES_OF_LARGE_FILE:
            self._client.log_artifact(self._id, str(file), folder)
            return
        with self.taking_long(), limited(None):
            self._client.log_artifact(self._id, str(file), folder)


def _latest(stored: mlflow.entities.Run) -> dict[str, Any]:
    """The last point of each curve. `data.metrics` has the values without their steps."""
    return {each.key: each for each in stored.data.to_proto().metrics}
