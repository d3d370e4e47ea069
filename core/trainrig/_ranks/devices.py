"""The hardware that the core knows by itself."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from trainrig._registry.contracts import Device

if TYPE_CHECKING:
    from torch import Tensor


class Cpu(Device):
    name = "cpu"

    def unavailable(self) -> str | None:
        return None

    def count(self) -> int:
        return 1

    def memory_in_use(self, index: int) -> int:
        return int(psutil.Process().memory_info().rss)

    def peak_memory(self, index: int) -> int:
        if sys.platform == "win32":
            return int(psutil.Process().memory_info().peak_wset)
        if sys.platform == "linux":  # getrusage would include the peak of the process that started this one.
            return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def free_memory(self, index: int) -> int:
        return min([int(psutil.virtual_memory().available), *cgroup_headroom()])

    def has_native_bf16(self, index: int) -> bool:
        # torch says only whether it can run bf16, which includes emulation that is slower than fp32.
        info = Path("/proc/cpuinfo")
        return info.is_file() and bool({"avx512_bf16", "amx_bf16", "bf16"} & set(info.read_text().split()))


class Cuda(Device):
    name = "cuda"

    def unavailable(self) -> str | None:
        import torch

        if torch.version.cuda is None and torch.version.hip is None:
            return f"torch {torch.__version__} was built without CUDA"
        return None if torch.cuda.is_available() else "torch finds no CUDA device"

    def count(self) -> int:
        import torch

        return torch.cuda.device_count()

    def memory_in_use(self, index: int) -> int:
        import torch

        return torch.cuda.memory_allocated(index)

    def peak_memory(self, index: int) -> int:
        import torch

        return torch.cuda.max_memory_reserved(index)

    def free_memory(self, index: int) -> int:
        import torch

        with torch.cuda.device(index):
            torch.cuda.empty_cache()
            return torch.cuda.mem_get_info()[0]

    def has_native_bf16(self, index: int) -> bool:
        import torch

        with torch.cuda.device(index):
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))

    def rng_state(self, index: int) -> Tensor:
        import torch

        return torch.cuda.get_rng_state(index)

    def set_rng_state(self, state: Tensor, index: int) -> None:
        import torch

        torch.cuda.set_rng_state(state, index)

    def is_out_of_memory(self, error: BaseException) -> bool:
        # cuDNN answers NOT_SUPPORTED when a batch is too large for its workspace.
        spellings = ("CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED", "CUDNN_STATUS_NOT_SUPPORTED")
        return super().is_out_of_memory(error) or any(spelling in str(error) for spelling in spellings)


class Mps(Device):
    name = "mps"

    def unavailable(self) -> str | None:
        import torch

        return None if torch.backends.mps.is_available() else "torch finds no Apple GPU"

    def count(self) -> int:
        return 1

    def memory_in_use(self, index: int) -> int:
        import torch

        return torch.mps.current_allocated_memory()

    def peak_memory(self, index: int) -> int:
        import torch

        return torch.mps.driver_allocated_memory()  # torch keeps no peak, but the driver holds on to it.

    def free_memory(self, index: int) -> int:
        import torch

        return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()

    def rng_state(self, index: int) -> Tensor:
        import torch

        return torch.mps.get_rng_state()

    def set_rng_state(self, state: Tensor, index: int) -> None:
        import torch

        torch.mps.set_rng_state(state)


def cgroup_headroom(
    mount: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> Iterator[int]:
    """The bytes left under each memory limit that applies to this process. Page cache counts as free."""
    if not membership.is_file():
        return
    for line in membership.read_text().splitlines():
        _, controllers, place = line.split(":", 2)
        if not controllers:
            top, names = mount, ("memory.max", "memory.current", "inactive_file")
        elif "memory" in controllers.split(","):
            top = mount / "memory"
            names = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
        else:
            continue
        inner = Path(place.lstrip("/"))
        for group in (top / part for part in (inner, *inner.parents)):
            if (group / names[0]).is_file() and (limit := (group / names[0]).read_text().strip()) != "max":
                counters = dict(row.split() for row in (group / "memory.stat").read_text().splitlines())
                yield int(limit) - int((group / names[1]).read_text()) + int(counters.get(names[2], 0))
