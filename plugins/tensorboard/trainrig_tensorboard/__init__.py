"""TensorBoard logging. It is the default logger once installed."""

from pydantic import Field

from trainrig import Component, Options, hookimpl

API_VERSION = 1


class TensorBoardOptions(Options):
    log_graph: bool = Field(False, description="Draw a LightningModule's graph, from its example_input_array")


@hookimpl
def trainrig_loggers() -> list[Component]:
    return [
        Component(
            "tensorboard",
            "trainrig_tensorboard.logger:TensorBoardLogger",
            TensorBoardOptions,
            "Event files in the run's tensorboard/ folder",
            requires=["tensorboard"],
            default=True,
            every_rank=True,
        )
    ]
