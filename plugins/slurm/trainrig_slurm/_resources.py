"""The nodes, tasks, GPUs and cores that a config needs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainrig import ConfigError, notice
from trainrig_slurm._options import SlurmOptions
from trainrig_slurm._slurm import NoAnswer, has_gpus

_GPUS_IN = {
    "gres": re.compile(r"(?:^|,)(?:gres[:/])?gpu(?::[^:,]*[^:,0-9][^:,]*)?(?::([0-9]+))?(?:,|$)"),
    **dict.fromkeys(("gpus-per-node", "gpus", "gpus-per-task"), re.compile(r"^(?:[^:]+:)?([0-9]+)$")),
}


@dataclass(frozen=True)
class Resources:
    nodes: int
    processes: int
    """On each node."""
    cores: int
    """For each process."""
    has_gpus: bool
    asks_for_gpus: bool
    """False also where `slurm.options` does."""

    def __str__(self) -> str:
        unit = "GPU" if self.has_gpus else "CPU process"
        each = f"{self.processes} {unit}" + ("" if self.processes == 1 else "s" if self.has_gpus else "es")
        return each if self.nodes == 1 else f"{self.nodes} nodes with {each} each"


def resources_for(configs: Sequence[Mapping[str, Any]], options: SlurmOptions) -> Resources:
    """Enough for each of the configs, which are those of a sweep's points, or one run's."""
    config = configs[0]
    nodes, devices = config.get("num_nodes") or 1, config["devices"]
    processes = _count(devices)
    key, gpus = _gpus_in_options(options, nodes, processes)
    accelerator = "cpu" if devices == 0 else config["accelerator"]
    if key and accelerator == "cpu":
        raise ConfigError(f"slurm.options.{key} asks for GPUs, and the run is on the CPU. Remove one of the two.")
    if key and processes and processes != gpus:
        raise ConfigError(f"slurm.options.{key} gives each node {gpus} GPUs, and devices uses {processes}. Change one.")
    if devices == -1 and not key:
        raise ConfigError("devices: -1 takes the GPUs that there are, and SLURM must be told how many. Give a number.")
    is_on_gpus = bool(key) or (_partition_has_gpus(options) if accelerator == "auto" else accelerator != "cpu")
    cores = 1 + max(map(_loader_workers, configs))
    return Resources(nodes, processes or gpus or 1, cores, is_on_gpus, asks_for_gpus=is_on_gpus and not key)


def _count(devices: int | str | list[int]) -> int | None:
    if not isinstance(devices, list):
        return devices if isinstance(devices, int) and devices > 0 else None
    if devices != list(range(len(devices))):
        raise ConfigError(f"devices: SLURM chooses the GPUs, and numbers them from 0. Write devices: {len(devices)}.")
    return len(devices)


def _gpus_in_options(options: SlurmOptions, nodes: int, processes: int | None) -> tuple[str | None, int]:
    """The option that asks for GPUs, and how many it gives each node."""
    for key, pattern in _GPUS_IN.items():
        value = str(options.options.get(key, ""))
        match = pattern.search(value)
        if not match and value and key != "gres":
            raise ConfigError(f"slurm.options.{key} should be COUNT or TYPE:COUNT. It is {value!r}.")
        if not match:
            continue
        count = int(match[1] or 1)
        if key == "gpus" and nodes > 1:
            raise ConfigError("slurm.options.gpus may spread them unevenly over the nodes. Use gpus-per-node.")
        if key == "gpus-per-task" and count != 1:
            raise ConfigError("slurm.options.gpus-per-task: each process uses one GPU. For more GPUs, set devices.")
        if count:
            return key, (processes or 1) if key == "gpus-per-task" else count
    return None, 0


def _partition_has_gpus(options: SlurmOptions) -> bool:
    try:
        return has_gpus(options.partition)
    except NoAnswer as trouble:
        notice(
            f"It is not known whether the partition has GPUs ({trouble}), so none is asked for. "
            "Set accelerator: gpu or cpu."
        )
        return False


def _loader_workers(config: Mapping[str, Any]) -> int:
    """The highest `num_workers` of any stage, also among a DataModule's arguments."""
    sections = [stage.get("data") or {} for stage in (config, *(config.get("stages") or ()))]
    places = [*sections, *((each.get("module") or {}).get("args") or {} for each in sections)]
    counts = [str(each.get("num_workers")) for each in places]
    return max((int(each) for each in counts if each.isdecimal()), default=0)
