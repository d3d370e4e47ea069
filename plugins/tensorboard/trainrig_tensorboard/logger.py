"""Lightning's TensorBoardLogger, made to survive a resume."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import loggers
from lightning.pytorch.loggers.logger import rank_zero_experiment
from lightning.pytorch.utilities import rank_zero_only
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from trainrig import RunInfo
from trainrig_tensorboard.rewind import rewind
from trainrig_tensorboard.writer import OrderedWriter


class TensorBoardLogger(loggers.TensorBoardLogger):
    def __init__(self, run: RunInfo, log_graph: bool = False) -> None:
        super().__init__(run.folder, name="tensorboard", version="", log_graph=log_graph, default_hp_metric=False)
        self._run = run
        self._writer: SummaryWriter | None = None
        self._run_step: Callable[[], int | None] = lambda: None

    def follow_run_step(self, current: Callable[[], int]) -> None:
        self._run_step = current

    @property
    def log_dir(self) -> str:
        return str(self._run.folder / "tensorboard")  # Lightning's would expand a $ in the path.

    @property
    @rank_zero_experiment
    def experiment(self) -> SummaryWriter:
        if self._writer is None:
            rewind(Path(self.log_dir), self._run.resumed_step)
            self._writer = OrderedWriter(self.log_dir, lambda: self._run_step())  # It may be set later.
        return self._writer

    @rank_zero_only
    def log_hyperparams(self, params: Any, metrics: Any = None, step: int | None = None) -> None:
        """The HPARAMS tab reads the real curves, so no placeholder is logged.

        Nor is a list of its columns. TensorBoard would take that of one run for all, and without one it finds them all.
        """
        self.hparams = {**self.hparams, **(params if isinstance(params, dict) else vars(params))}
        values = {key: each if isinstance(each, int | float) else str(each) for key, each in self.hparams.items()}
        writer = self.experiment.file_writer
        assert writer is not None
        _, session_start, _ = hparams(values, {})
        writer.add_summary(session_start)
        if metrics:
            self.log_metrics(metrics, step)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        writer = self.experiment.file_writer
        if writer is None or not all(isinstance(value, int | float) for value in metrics.values()):
            super().log_metrics(metrics, step)
        else:  # One event for the whole row: each costs a checksum and a write.
            values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items()]
            writer.add_summary(Summary(value=values), step)

    @rank_zero_only
    def log_image(self, key: str, images: list[Any], step: int | None = None) -> None:
        for index, image in enumerate(images):
            name = f"{key}/{index}" if len(images) > 1 else key
            self.experiment.add_image(name, np.asarray(image), step, dataformats="HWC")

    def save(self) -> None:
        if self._writer is not None:
            self._writer.flush()

    def finalize(self, status: str) -> None:
        if self._writer is not None:
            self._writer.close()
