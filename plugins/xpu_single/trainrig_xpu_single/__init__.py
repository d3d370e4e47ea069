"""Training on one Intel GPU, through torch.xpu."""

from typing import Literal

from pydantic import Field

from trainrig import Component, Options, hookimpl

API_VERSION = 1


class XpuOptions(Options):
    ipex: bool | Literal["auto"] = Field(
        "auto",
        description="Optimise with intel-extension-for-pytorch. auto: if a build that fits is installed",
    )


@hookimpl
def trainrig_strategies() -> list[Component]:
    return [
        Component(
            "xpu_single",
            "trainrig_xpu_single.strategy:SingleXpuStrategy",
            XpuOptions,
            "One process on an Intel GPU",
            device="trainrig_xpu_single.device:Xpu",
        )
    ]
