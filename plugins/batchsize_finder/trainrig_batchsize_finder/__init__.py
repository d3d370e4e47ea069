"""Fits each stage's batch size to the memory at hand."""

import sys
from typing import Literal

from pydantic import ByteSize, Field, PositiveFloat, PositiveInt

from trainrig import Component, Options, hookimpl

API_VERSION = 1
UNAVAILABLE = "it forks a process for each trial, which Windows cannot. Use WSL" if sys.platform == "win32" else None

_NOT_ON_APPLE_GPUS = ". Unavailable on mps, which a fork cannot use" if sys.platform == "darwin" else ""


class FinderOptions(Options):
    mode: Literal["safe", "full", "throughput"] = Field(
        "safe", description="Keep the configured size if it fits; the largest that fits; or the fastest"
    )
    steps_per_trial: PositiveInt = Field(3, description="Training steps in a trial, and validation steps")
    memory_fraction: float = Field(
        0.85, gt=0, le=1, description="The share of the free memory to use. If given, also of memory_limit"
    )
    memory_limit: ByteSize | None = Field(None, gt=0, description="For each process, such as 2GB or 1.5GiB")
    max_batch_size: PositiveInt | None = Field(None, description="Never go above this")
    lr_scaling: Literal["none", "sqrt", "linear"] = Field(
        "none", description="How the learning rate follows a change of the effective batch"
    )
    keep_effective_batch: bool = Field(False, description="Make up for a smaller batch with accumulation")
    trial_timeout: PositiveFloat = Field(300, description="Seconds after which a trial counts as too large")


@hookimpl
def trainrig_callbacks() -> list[Component]:
    return [
        Component(
            "batchsize_finder",
            "trainrig_batchsize_finder.finder:idle_callback",
            FinderOptions,
            "Tries batch sizes before each stage, each in a process of its own" + _NOT_ON_APPLE_GPUS,
            requires=["cloudpickle"],
            prepare="trainrig_batchsize_finder.finder:prepare",
        )
    ]
