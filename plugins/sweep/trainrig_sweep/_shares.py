"""Divides a machine's cores and GPUs among the workers."""

import os
from dataclasses import dataclass
from typing import Any

import psutil

from trainrig import ConfigError


def threads_for_each(workers: int) -> int | None:
    if workers == 1 or "OMP_NUM_THREADS" in os.environ:
        return None
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(min(psutil.cpu_count(logical=False) or allowed, allowed) // workers, 1)


@dataclass(frozen=True)
class Gpus:
    kind: str
    variable: str
    """The one that hides the others from a process."""
    names: list[str]

    @classmethod
    def find(cls) -> "Gpus | None":
        import torch

        for kind, variable in (("cuda", "CUDA_VISIBLE_DEVICES"), ("xpu", "ZE_AFFINITY_MASK")):
            if count := getattr(torch, kind).device_count():
                names = os.environ[variable].split(",") if os.environ.get(variable) else map(str, range(count))
                return cls(kind, variable, [name.strip() for name in names][:count])
        return None


def share(config: dict[str, Any], slot: int, workers: int, threads: int | None, gpus: Gpus | None) -> dict[str, str]:
    """The environment that keeps one worker to its own. Workers take turns at GPUs that are too few."""
    variables, devices = {}, config["devices"]
    ranks = len(devices) if isinstance(devices, list) else devices if isinstance(devices, int) and devices > 0 else 0
    if workers > 1 and gpus and config["accelerator"] in ("auto", "gpu", gpus.kind) and devices != 0:
        if isinstance(devices, list):
            raise ConfigError(
                f"devices: {devices} would put every worker on the same GPUs. Write devices: {ranks}, and choose "
                f"the sweep's GPUs with {gpus.variable}."
            )
        count = len(gpus.names)
        own = min(max(ranks, count // workers, 1), count)
        variables[gpus.variable] = ",".join(gpus.names[(slot * own + index) % count] for index in range(own))
        ranks = ranks or own
    if threads and ranks > 1:
        variables["OMP_NUM_THREADS"] = str(max(threads // ranks, 1))
    return variables
