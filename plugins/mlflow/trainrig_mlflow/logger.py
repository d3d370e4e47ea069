"""Keeps an MLflow run equal to a run's metrics.jsonl.

MLflow cannot take a value back. So a row is sent only once a checkpoint covers it, and only past the end of the
curves that MLflow has. The rows are read from the file, so that what a kill or an outage held up is sent later.
"""

import math
import os
import time
from argparse import Namespace
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from lightning.pytorch.loggers import Logger
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.entities import Run as MLflowRun
from mlflow.utils.validation import MAX_METRICS_PER_BATCH

from trainrig import ConfigError, Run, RunInfo
from trainrig_mlflow import built
from trainrig_mlflow.history import History, Value
from trainrig_mlflow.names import as_key, as_text
from trainrig_mlflow.tracking import open_run

_STATUSES = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
_ERROR_TAG = "trainrig.error"


class MLflowLogger(Logger):
    def __init__(
        self,
        run: RunInfo,
        tracking_uri: str | None,
        experiment: str | None,
        name: str | None,
        tags: Mapping[str, str],
        live: bool,
        upload_best: bool,
    ) -> None:
        super().__init__()
        if upload_best and not run.monitor:
            raise ConfigError("upload_best needs a best checkpoint. Set checkpoint.monitor.")
        self.run, self._tags, self._is_live, self._upload_best = run, tags, live, upload_best
        self._uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or None
        self._experiment_name = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or run.name
        self._run_name = name or run.version
        self._history = History(run.folder)
        self._heard: list[Value] = []
        """What `log_metrics` got. Most of it is in the history too; test metrics are not."""
        self._times: dict[int, int] = {}
        """When each step that is not sent yet was logged. The history does not say."""
        self._is_training = False
        built.add(self)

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
        return self._opened[0]

    @property
    def run_id(self) -> str:
        return str(self._opened[1].info.run_id)

    @property
    def experiment_id(self) -> str:
        return str(self._opened[1].info.experiment_id)

    @cached_property
    def _opened(self) -> tuple[MlflowClient, MLflowRun]:
        """On first use, because a check builds its loggers and must leave nothing behind."""
        return open_run(self.run, self._uri, self._experiment_name, self._run_name)

    def log_hyperparams(self, params: dict[str, Any] | Namespace, *args: Any, **kwargs: Any) -> None:
        """MLflow refuses to change a parameter, so a later value becomes the tag `current.KEY`."""
        given = params if isinstance(params, Mapping) else vars(params)
        texts = {as_key(str(name)): as_text(value) for name, value in given.items()}
        stored = self.experiment.get_run(self.run_id).data
        new, tags = [], []
        for key, text in texts.items():
            current = as_key(f"current.{key}")
            if key not in stored.params:
                new.append(Param(key, text))
            elif text != stored.tags.get(current, stored.params[key]):
                tags.append(RunTag(current, text))
        self.experiment.log_batch(self.run_id, params=new, tags=tags, synchronous=True)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        step = self.run.resumed_step if step is None else step
        self._times.setdefault(step, _now())
        self._heard += [Value(name, float(value), step) for name, value in metrics.items()]

    def log_image(self, key: str, images: list[Any], step: int | None = None) -> None:
        """Under a name with the step in it, so that a step which is repeated replaces its image."""
        for index, image in enumerate(images):
            suffix = f"-{index}" if len(images) > 1 else ""
            file = f"images/{as_key(key)}/step{step or 0:06}{suffix}.png"
            self.experiment.log_image(self.run_id, image, artifact_file=file)

    def save(self) -> None:
        if self._is_training and self._is_live:
            self.send_history()

    def finalize(self, status: str) -> None:
        """Training ends with `run_ended`. This ends an evaluation, whose status is not the run's."""
        if self._is_training:
            return
        own_status = Run.open(self.run.folder).status
        self._send_heard(is_finished=own_status == "finished")
        if self._opened[1].info.status == "RUNNING":  # It is new, or its process was killed.
            self.experiment.set_terminated(self.run_id, _STATUSES.get(own_status, "FAILED"))

    def run_started(self) -> None:
        self._is_training = True
        client, stored = self._opened
        client.update_run(self.run_id, status="RUNNING", name=self._run_name)
        tags = {**self._tags, "trainrig.folder": str(self.run.folder)}
        client.log_batch(self.run_id, tags=[RunTag(as_key(k), as_text(v)) for k, v in tags.items()], synchronous=True)
        if _ERROR_TAG in stored.data.tags:
            client.delete_tag(self.run_id, _ERROR_TAG)
        client.log_artifact(self.run_id, str(self.run.folder / "config.yaml"))
        self.send_history(up_to=self.run.resumed_step)

    def run_ended(self, status: str, error: BaseException | None) -> None:
        client, folder = self.experiment, self.run.folder
        try:
            if status == "failed":
                first_line = str(error).strip().partition("\n")[0]
                client.set_tag(self.run_id, _ERROR_TAG, as_text(f"{type(error).__name__}: {first_line}"))
            client.log_artifact(self.run_id, str(folder / "config.yaml"))  # A resume may have rewritten it.
            if status == "finished":
                self._send_heard(is_finished=True)
                if self._upload_best:
                    client.log_artifact(self.run_id, str(folder / "checkpoints" / "best.ckpt"), "checkpoints")
        finally:
            client.set_terminated(self.run_id, _STATUSES[status])

    def send_history(self, up_to: float = math.inf) -> None:
        ends: dict[str, int] = {key: each.step for key, each in self._latest().items()}

        def is_new(value: Value) -> bool:
            key = as_key(value.name)
            is_past_end = value.step > ends.get(key, -1)
            if is_past_end:
                ends[key] = value.step
            return is_past_end

        try:
            self._send(filter(is_new, self._history.values(up_to)))
        except BaseException:
            self._history.rewind()  # The next call finds out from MLflow how far this one came.
            raise
        self._heard = [each for each in self._heard if each.name not in self._history.names]
        self._times = {step: at for step, at in self._times.items() if step > up_to}

    def _send_heard(self, *, is_finished: bool) -> None:
        """What has no curve from training. A second value at a step of such a curve would spoil it."""
        if is_finished:
            self.send_history()
        curves = {name for row in Run.open(self.run.folder).history for name in row}
        latest = {key: (each.step, each.value) for key, each in self._latest().items()}
        others = [each for each in self._heard if each.name not in curves]
        self._send(each for each in others if latest.get(as_key(each.name)) != (each.step, each.value))
        self._heard = []

    def _latest(self) -> dict[str, Any]:
        """The last point of each curve. `data.metrics` has the values without their steps."""
        return {each.key: each for each in self.experiment.get_run(self.run_id).data.to_proto().metrics}

    def _send(self, values: Iterable[Value]) -> None:
        now, batch = _now(), []
        for name, value, step in values:
            batch.append(Metric(as_key(name), value, self._times.get(step, now), step))
            if len(batch) == MAX_METRICS_PER_BATCH:
                self.experiment.log_batch(self.run_id, batch, synchronous=True)
                batch = []
        if batch:
            self.experiment.log_batch(self.run_id, batch, synchronous=True)


def _now() -> int:
    return int(time.time() * 1000)
