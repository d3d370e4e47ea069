"""Starts the ranks as the ddp plugin does, and fixes their arithmetic before the model or the data are built."""

import os
from dataclasses import dataclass

from trainrig import Job, Options
from trainrig_ddp import launcher
from trainrig_elastic import ElasticOptions


def launch(job: Job) -> None:
    launcher.launch(_PinnedJob(job.processes, job.nodes, job.rank, job.device_type, job))


@dataclass(frozen=True)
class _PinnedJob:
    processes: int
    nodes: int
    rank: int | None
    device_type: str
    _job: Job

    @property
    def options(self) -> Options | None:
        return self._job.options

    def run(self) -> None:
        import torch

        options, before = self.options, torch.get_num_threads()
        assert isinstance(options, ElasticOptions)
        if self.device_type == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.set_num_threads(options.threads)
        try:
            self._job.run()
        finally:
            torch.set_num_threads(before)
