"""Lightning's accelerator and strategy for an Intel GPU."""

from typing import Any, Literal

import torch
from lightning.pytorch.accelerators import Accelerator

from trainrig import ConfigError
from trainrig_xpu_single.ipex import IpexStrategy


class XpuAccelerator(Accelerator):
    def setup_device(self, device: torch.device) -> None:
        torch.xpu.set_device(device)

    def teardown(self) -> None:
        torch.xpu.empty_cache()

    def get_device_stats(self, device: Any) -> dict[str, Any]:
        return dict(torch.xpu.memory_stats(device))

    @staticmethod
    def parse_devices(devices: Any) -> list[int]:
        return list(range(devices)) if isinstance(devices, int) else list(devices)

    @staticmethod
    def get_parallel_devices(devices: Any) -> list[torch.device]:
        return [torch.device("xpu", index) for index in devices]

    @staticmethod
    def auto_device_count() -> int:
        return torch.xpu.device_count()

    @staticmethod
    def is_available() -> bool:
        return torch.xpu.is_available()

    @staticmethod
    def name() -> str:
        return "xpu"


class SingleXpuStrategy(IpexStrategy):
    strategy_name = "xpu_single"

    def __init__(self, device: torch.device, ipex: bool | Literal["auto"] = "auto") -> None:
        if device.type != "xpu":
            raise ConfigError(f"it runs on an Intel GPU only, never on {device.type}. Write strategy: xpu_single.")
        super().__init__(device, ipex)
