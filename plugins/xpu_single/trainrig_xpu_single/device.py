"""An Intel GPU, as the engine sees hardware."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, cast

from trainrig import ConfigError, Device

if TYPE_CHECKING:
    from lightning.pytorch.accelerators import Accelerator
    from lightning.pytorch.plugins import Precision
    from torch import Tensor

_OUT_OF_MEMORY = ("UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY", "UR_RESULT_ERROR_OUT_OF_RESOURCES")


class Xpu(Device):
    name = "xpu"

    def unavailable(self) -> str | None:
        import torch

        if torch.xpu.is_available():
            return None
        if torch.version.xpu is None:
            return f"torch {torch.__version__} was built without XPU support"
        return "torch finds no Intel GPU, or no driver for it"

    def count(self) -> int:
        import torch

        return torch.xpu.device_count()

    def accelerator(self) -> Accelerator:
        from trainrig_xpu_single.strategy import XpuAccelerator

        return XpuAccelerator()

    def precision_plugin(self, precision: str, index: int) -> Precision | None:
        import torch
        from lightning.pytorch.plugins import MixedPrecision

        # GradScaler computes in fp64, which the Arc A-series lacks.
        if precision in ("16-mixed", "64-true") and not torch.xpu.get_device_properties(index).has_fp64:
            raise ConfigError(f"precision: {precision} needs fp64, which this Intel GPU lacks. Use bf16-mixed.")
        if precision not in ("16-mixed", "bf16-mixed"):
            return None
        # Given only the string, Lightning would autocast on "cuda".
        return MixedPrecision(cast(Literal["16-mixed", "bf16-mixed"], precision), "xpu")

    def has_native_bf16(self, index: int) -> bool:
        import torch

        with torch.xpu.device(index):
            return bool(torch.xpu.is_bf16_supported(including_emulation=False))

    def memory_in_use(self, index: int) -> int:
        import torch

        return torch.xpu.memory_allocated(index)

    def peak_memory(self, index: int) -> int:
        import torch

        return torch.xpu.max_memory_reserved(index)

    def free_memory(self, index: int) -> int:
        import torch

        torch.xpu.empty_cache()
        try:
            return torch.xpu.mem_get_info(index)[0]
        except RuntimeError:  # Some integrated GPUs cannot say.
            return int(torch.xpu.get_device_properties(index).total_memory) - torch.xpu.memory_reserved(index)

    def rng_state(self, index: int) -> Tensor:
        import torch

        return torch.xpu.get_rng_state(index)

    def set_rng_state(self, state: Tensor, index: int) -> None:
        import torch

        torch.xpu.set_rng_state(state, index)

    def is_out_of_memory(self, error: BaseException) -> bool:
        return super().is_out_of_memory(error) or any(spelling in str(error) for spelling in _OUT_OF_MEMORY)
