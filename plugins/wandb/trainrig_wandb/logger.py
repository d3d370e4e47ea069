"""Lightning's WandbLogger, whose rows are those of a run's metrics.jsonl."""

import os
import re
import shlex
import time
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import wandb
from lightning.pytorch import loggers
from lightning.pytorch.loggers.logger import rank_zero_experiment
from lightning.pytorch.utilities import rank_zero_only

from trainrig import ConfigError, RunInfo, ServiceLogger, ServiceRow, hide_secrets, notice
from trainrig_wandb import NOT_IN_PROJECT, access
from trainrig_wandb.progress import POSITION, Position, Progress

STEP = "trainer/global_step"
_LIMITS = {"init_timeout": 20, "finish_timeout": 600}
"""Seconds, unless the user has set them. They count only while the server answers."""
_DELETED = re.compile("previously created and deleted|410 Gone|error 410")


class WandbLogger(ServiceLogger, loggers.WandbLogger):
    service = "wandb"

    def __init__(
        self,
        run: RunInfo,
        project: str | None = None,
        entity: str | None = None,
        name: str | None = None,
        id: str | None = None,
        group: str | None = None,
        tags: Sequence[str] = (),
        mode: str | None = None,
        upload_best: bool = False,
        live: bool = False,
    ) -> None:
        if upload_best and not run.monitor:
            raise ConfigError("upload_best needs a best checkpoint. Set checkpoint.monitor.")
        from_name = "".join("-" if char in NOT_IN_PROJECT else char for char in run.name)[:128]
        project = project or os.environ.get("WANDB_PROJECT") or from_name
        name = name or os.environ.get("WANDB_NAME") or run.version
        self._progress = Progress.load(run, id or os.environ.get("WANDB_RUN_ID") or None)
        super().__init__(run, live=live, name=name, save_dir=run.folder, id=self._progress.id, project=project)

        self._mode: str = rank_zero_only(access.usable_mode)(mode) or "disabled"
        self._upload_best = upload_best
        self._arguments: dict[str, Any] = {
            "project": project,
            "entity": entity,
            "name": name,
            "group": group,
            "tags": list(map(hide_secrets, tags)) or None,  # An empty list would win over WANDB_TAGS.
        }
        self._config: dict[str, Any] = {}
        self._open: Any = None
        self._stand_in: Any = None
        """An offline run for what users' code gives wandb itself, if the server is out of reach at the start."""
        self._sent, self._step = Position(), -1
        self._is_global = self._is_opening = self._is_watching = self._is_closed = False
        self._unfinished: Exception | None = None

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        self.start()
        return self._open or self._stand_in

    @property
    def version(self) -> str:
        return self._progress.id

    def start(self) -> None:
        if self._open or self._stand_in:
            return
        self._mode = access.mode_after_login(self._mode)
        super().start()
        if self._open is None:
            self._stand_in = self._init(f"{self._progress.id}-outage", "offline")

    @rank_zero_only
    def log_hyperparams(self, params: dict[str, Any] | Namespace, *args: Any, **kwargs: Any) -> None:
        self._config = self._config | dict(params if isinstance(params, Mapping) else vars(params))
        if self._open or self._stand_in:
            self._update_config()

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if not self.is_training:
            self.log_other(dict(metrics), self.run.resumed_step if step is None else step)
            return
        super().log_metrics(metrics, step)
        if step is not None and (self._stand_in or not self._has_been_finished()):
            # The row is sent later. This gives the step to what users' code logs meanwhile.
            self._step = step
            (self._stand_in or self._open).log({STEP: step}, commit=self._is_watching)

    def log_other(self, values: dict[str, Any], step: int) -> None:
        # As a value: wandb drops anything whose `step` is below one that it has seen, as after a resume.
        self.experiment.log({**values, STEP: step})

    def watch(self, *args: Any, **kwargs: Any) -> None:
        self._is_watching = True  # Its histograms wait for the next row, and would replace each other.
        super().watch(*args, **kwargs)

    def release(self) -> None:
        if self._stand_in:
            folder, has_logs = Path(self._stand_in.dir).parent, self._stand_in.step > 0
            self._stand_in.finish()
            if has_logs:
                command = shlex.join(["wandb", "sync", "--id", self._progress.id, str(folder)])
                notice(f"wandb was out of reach at the start. To send what went to it directly, run: {command}")
        if self._is_online and (self._is_opening or not self._has_been_finished()):
            access.stop_uploading()

    # The rest runs on the sending thread.

    def check(self) -> None:
        if self._is_online:
            access.check_server(self._open and self._open.path, self.seconds_to_answer)

    def connect(self) -> None:
        if self._unfinished:
            raise self._unfinished
        if not self._has_been_finished():
            return
        with self.taking_long():
            self._progress.count_unfinished(self.run)
            self._is_opening = True
            try:
                opened = self._open_or_replace()
            finally:
                self._is_opening = False
        progress = self._progress
        if self._is_online:
            told = Position.from_text(opened.summary.get(POSITION), self.run.id)
            self._sent = max(progress.offline, told or (progress.online if opened.resumed else Position()))
        else:
            self._sent = max(progress.offline, progress.online)
            progress.unfinished = Path(opened.dir).parent.name
        self._save_progress()
        self._open, self._is_global = opened, wandb.run is opened
        self._update_config()

    def send(self, rows: list[ServiceRow]) -> None:
        self.connect()  # Users' code may have finished the run.
        before = self._sent
        for row in rows:
            position = Position(row.step, int(row.values["epoch"]), len(row.values))
            if position <= self._sent:
                continue
            values = dict(list(row.values.items())[self._sent.values if position[:2] == self._sent[:2] else 0 :])
            for step, own in row.at_other_steps:
                self._open.log({**own, STEP: step})
                values = {name: value for name, value in values.items() if name not in (*own, "metrics/step")}
            self._open.log({**values, STEP: row.step, POSITION: position.as_text(self.run.id)})
            self._sent = position
        if before < self._sent and self._sent.step < self._step:
            self._open.log({STEP: self._step}, commit=False)

    def close(self, status: str, error: BaseException | None) -> None:
        with self.taking_long():
            if self._upload_best and self.is_training and status == "finished" and (best := self.best_files()):
                artifact = wandb.Artifact(f"model-{self.run.id}", type="model")
                for name, file in best.items():
                    artifact.add_file(str(file), name)
                self._open.log_artifact(artifact, aliases=["best"])
                if self._is_online:
                    artifact.wait()  # A large one may need longer than `finish` allows.
            try:
                self._open.finish(exit_code=int(status == "failed"))
            except Exception as trouble:
                self._unfinished = trouble  # Opening the run again would not bring back the rows that it held.
                raise
        self._is_closed = True
        if self._is_online:
            self._progress.online = self._sent
        else:
            self._progress.offline, self._progress.unfinished = self._sent, None
        self._save_progress()

    @property
    def _is_online(self) -> bool:
        return self._mode not in ("offline", "disabled")

    def _has_been_finished(self) -> bool:
        return self._open is None or self._is_closed or (self._is_global and wandb.run is not self._open)

    def _save_progress(self) -> None:
        if self._mode != "disabled":
            self._progress.save(self.run)

    def _open_or_replace(self) -> Any:
        began = time.monotonic()
        try:
            return self._init(self._progress.id, self._mode)
        except wandb.Error as error:
            if _DELETED.search(str(error)):
                deleted, self._progress = self._progress.id, self._progress.replacement()
                notice(f"The wandb run {deleted} was deleted. A new one gets the whole history.")
                self._save_progress()
                return self._init(self._progress.id, self._mode)
            if time.monotonic() - began < _limits()["init_timeout"]:  # wandb retries what may pass, until then.
                raise ConfigError(f"wandb cannot start: {error}. Offline mode needs no connection.") from None
            raise

    def _init(self, id: str, mode: str) -> Any:
        settings = wandb.Settings(
            x_disable_meta=True,  # The metadata has the command line, where an override may hold a token.
            console="off",
            quiet=True,
            sagemaker_disable=True,  # It would draw a new id for each process.
            finish_timeout_raises=True,
            **_limits(),
        )
        # Only a run that is not opened beside another becomes `wandb.run`.
        reinit = "create_new" if wandb.setup().most_recent_active_run else "return_previous"
        arguments: dict[str, Any] = self._arguments | {"id": id, "mode": mode, "reinit": reinit, "resume": "allow"}
        opened: Any = wandb.init(dir=self.run.folder, settings=settings, **arguments)
        if opened is self._stand_in:
            raise TimeoutError("wandb was slow to start")
        opened.define_metric("*", step_metric=STEP)
        opened.config.update(_nested(self._config), allow_val_change=True)
        return opened

    def _update_config(self) -> None:
        for opened in filter(None, (self._open, self._stand_in)):
            opened.config.update(_nested(self._config), allow_val_change=True)


def _limits() -> dict[str, Any]:
    settings = wandb.setup().settings
    return {name: getattr(settings, name) if name in settings.model_fields_set else _LIMITS[name] for name in _LIMITS}


def _nested(values: Mapping[Any, Any]) -> dict[str, Any]:
    """wandb reads a dot in a key as nesting. A value whose key is also a section's gets an underscore."""
    leaves: dict[str, Any] = {}
    sections: dict[str, dict[Any, Any]] = {}
    for key, value in values.items():
        head, dot, rest = str(key).partition(".")
        if dot or isinstance(value, Mapping | Namespace):
            inner = {rest: value} if dot else value if isinstance(value, Mapping) else vars(value)
            sections.setdefault(head, {}).update(inner)
        else:
            leaves[head] = value if isinstance(value, int | float | str | list | tuple | None) else str(value)
    renamed = {f"{key}_" if key in sections else key: value for key, value in leaves.items()}
    return renamed | {key: _nested(section) for key, section in sections.items()}
