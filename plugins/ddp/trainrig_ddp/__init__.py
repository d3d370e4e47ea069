"""Distributed data-parallel training. It is chosen whenever a run has more than one process."""

import sys
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat

from trainrig import Component, Options, hookimpl

API_VERSION = 1
UNAVAILABLE = "Windows lacks the signals and process groups that it needs. Use WSL" if sys.platform == "win32" else None
LAUNCHER = "trainrig_ddp.launcher:launch"
"""For the `launcher` of any strategy whose options extend `LaunchOptions`.

It starts the ranks or joins those of torchrun or SLURM, passes signals on, and reports the first rank that fails.
"""


class LaunchOptions(Options):
    """What the launcher reads. The options of another strategy that uses it extend these."""

    timeout: PositiveFloat = Field(1800, description="Seconds that a rank waits for the others")
    backend: Literal["gloo", "nccl"] | None = Field(None, description="Default: nccl on CUDA, else gloo")
    max_restarts: NonNegativeInt = Field(0, description="How often a failed group resumes by itself")


class DdpOptions(LaunchOptions):
    find_unused_parameters: bool | None = Field(
        None, description="Parameters that get no gradient: true searches for them early, false refuses them"
    )
    static_graph: bool = Field(False, description="Promise that every step uses the same parameters")
    sync_batchnorm: bool = Field(False, description="BatchNorm statistics over all ranks")
    compression: Literal["fp16", "bf16"] | None = Field(None, description="Send gradients at half precision")


@hookimpl
def trainrig_strategies() -> list[Component]:
    return [
        Component(
            "ddp",
            "trainrig_ddp.strategy:DdpStrategy",
            DdpOptions,
            "One process for each device, with gradients averaged",
            requires=["cloudpickle"],
            default=True,
            launcher=LAUNCHER,
        )
    ]
