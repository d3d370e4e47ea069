"""Data-parallel training whose result does not depend on the number of processes."""

from pydantic import Field, PositiveInt

import trainrig_ddp
from trainrig import Component, hookimpl

API_VERSION = 1
UNAVAILABLE = trainrig_ddp.UNAVAILABLE


class ElasticOptions(trainrig_ddp.LaunchOptions):
    threads: PositiveInt = Field(1, description="torch's CPU threads in each process. Another number gives other bits")


@hookimpl
def trainrig_strategies() -> list[Component]:
    return [
        Component(
            "elastic",
            "trainrig_elastic.strategy:ElasticStrategy",
            ElasticOptions,
            "One process for each device, with the same bits on any number of them",
            launcher="trainrig_elastic.launcher:launch",
        )
    ]
