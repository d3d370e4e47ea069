"""A script's own loggers on resume: they go on where they were, without the rows of the steps that were lost."""

import csv
import io
import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
from lightning.pytorch.loggers.csv_logs import ExperimentWriter

from trainrig._lightning.patches import patched

State = Mapping[str, Any]


class Paths(Protocol):
    def recorded(self, path: str) -> str: ...

    def found(self, recorded: str) -> str: ...


def _of_kind(trainer: Trainer, kind: Any) -> dict[str, Any]:
    """Only rank 0's write."""
    loggers = enumerate(trainer.loggers if trainer.is_global_zero else ())
    return {f"{type(each).__name__} {at}": each for at, each in loggers if isinstance(each, kind)}


def csv_progress(trainer: Trainer, paths: Paths) -> dict[str, dict[str, Any]]:
    found = {}
    for key, logger in _of_kind(trainer, CSVLogger).items():
        file, writer = os.path.join(logger.log_dir, ExperimentWriter.NAME_METRICS_FILE), logger._experiment
        found[key] = {"file": paths.recorded(file), "bytes": 0, "keys": [], "pending": []}
        if isinstance(writer, ExperimentWriter):
            pending = [{name: "" if x is None else str(x) for name, x in row.items()} for row in writer.metrics]
            size = writer._fs.size(file) if writer._fs.isfile(file) else 0
            found[key] |= {"bytes": size, "keys": list(writer.metrics_keys), "pending": pending}
    return found


def rewind_csv(trainer: Trainer, states: Mapping[str, State], paths: Paths) -> None:
    """A logger whose folder is new at each start, as under Hydra, gets the earlier rows too."""
    for key, logger in _of_kind(trainer, CSVLogger).items():
        if (state := states.get(key)) is None:
            continue
        writer, earlier = logger.experiment, paths.found(state["file"])
        writer.metrics_keys, writer.metrics = list(state["keys"]), list(state["pending"])
        files, path = writer._fs, writer.metrics_file_path
        if not state["bytes"] or not get_filesystem(earlier).isfile(earlier):
            if files.isfile(path):
                files.rm_file(path)
            continue
        text = io.StringIO()  # Later rows may have added columns, and without those the file begins as it did then.
        rows = csv.DictWriter(text, state["keys"], extrasaction="ignore")
        rows.writeheader()
        with get_filesystem(earlier).open(earlier, "r", newline="") as file:
            rows.writerows(csv.DictReader(file))
        files.pipe_file(f"{path}.new", text.getvalue().encode()[: state["bytes"]])
        files.mv(f"{path}.new", path)


def purge_tensorboard(trainer: Trainer, step: int) -> None:
    """Hide the events from that step on. It takes two markers, since TensorBoard passes over a folder's first."""
    for logger in _of_kind(trainer, TensorBoardLogger).values():
        for _ in range(2):
            if logger._experiment is not None:
                logger._experiment.close()
            logger._experiment = None
            with patched(logger, "_kwargs", logger._kwargs | {"purge_step": step}):
                logger.experiment.flush()


def service_ids(trainer: Trainer) -> dict[str, str]:
    """Of the runs that have been opened in wandb and MLflow."""
    ids = {key: each._run_id for key, each in _of_kind(trainer, MLFlowLogger).items()}
    ids |= {key: getattr(each._experiment, "id", None) for key, each in _of_kind(trainer, WandbLogger).items()}
    return {key: each for key, each in ids.items() if isinstance(each, str)}


def reopen_services(trainer: Trainer, ids: Mapping[str, str]) -> None:
    """Those that the script has neither opened yet nor given an id."""
    for key, logger in _of_kind(trainer, MLFlowLogger).items():
        logger._run_id, client = logger._run_id or ids.get(key), logger._mlflow_client
        if key in ids and logger._run_id == ids[key]:
            vars(client).setdefault("log_batch", _WithoutRepeats(client, ids[key]).log_batch)
    for key, logger in _of_kind(trainer, WandbLogger).items():
        if key in ids and logger._experiment is None and not logger._id:
            logger._id = logger._wandb_init["id"] = ids[key]


@dataclass
class _WithoutRepeats:
    """MLflow cannot drop the lost steps' values, so they are not sent a second time. One that differs now is sent.

    It stays on the logger's client after the fit, since the script's evaluations run again too.
    """

    client: Any
    run_id: str
    stored: dict[str, Counter[tuple[int, str]]] = field(default_factory=dict)
    """By metric, the points that earlier attempts have sent and this one has not yet repeated."""

    def log_batch(self, run_id: str, metrics: Sequence[Any] = (), *arguments: Any, **keywords: Any) -> Any:
        new = [each for each in metrics if run_id != self.run_id or not self.take_repeat(each)]
        return type(self.client).log_batch(self.client, run_id, new, *arguments, **keywords)

    def take_repeat(self, metric: Any) -> bool:
        def point(each: Any) -> tuple[int, str]:
            return each.step, float(each.value).hex()  # As a number, NaN would not equal itself.

        if metric.key not in self.stored:
            self.stored[metric.key] = Counter(map(point, self.client.get_metric_history(self.run_id, metric.key)))
        stored = self.stored[metric.key]
        if is_repeat := stored[point(metric)] > 0:
            stored[point(metric)] -= 1
        return is_repeat


@contextmanager
def overwriting_saved_config(trainer: Trainer) -> Iterator[None]:
    """LightningCLI refuses a logger's folder that has its config.yaml, and a resume is to use that same folder."""
    cli = sys.modules.get(f"{Trainer.__module__.removesuffix('.trainer.trainer')}.cli")
    with ExitStack() as undo:
        for callback in vars(trainer)["callbacks"] if cli else ():
            if isinstance(callback, vars(cli)["SaveConfigCallback"]):
                undo.enter_context(patched(callback, "overwrite", True))
        yield
