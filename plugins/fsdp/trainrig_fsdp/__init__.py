"""Shards the weights, their gradients and the optimizer's state over the ranks, with torch's FSDP2."""

from pydantic import Field, NonNegativeFloat, PositiveInt

import trainrig_ddp
from trainrig import Component, hookimpl

API_VERSION = 1
UNAVAILABLE = trainrig_ddp.UNAVAILABLE
NAME = "fsdp"


class FsdpOptions(trainrig_ddp.LaunchOptions):
    units: list[str] | None = Field(
        None, description="Patterns for the submodules that are gathered one at a time. Default: the model's blocks"
    )
    replicas: PositiveInt = Field(1, description="Copies of the sharded model, each on its own consecutive ranks")
    build_megabytes: NonNegativeFloat = Field(
        64, description="How much of the model a rank holds whole while it is built. 0 sets no limit"
    )


@hookimpl
def trainrig_strategies() -> list[Component]:
    return [
        Component(
            NAME,
            "trainrig_fsdp.strategy:FsdpStrategy",
            FsdpOptions,
            "One process for each device, each with a part of the model and of its optimizer",
            launcher=trainrig_ddp.LAUNCHER,
            store="trainrig_fsdp.store:ShardStore",
            construct="trainrig_fsdp.parking:construct",
        )
    ]
