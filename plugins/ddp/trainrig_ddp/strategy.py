"""Lightning's DDPStrategy with this plugin's options."""

from datetime import timedelta
from typing import Any

import torch
from lightning.pytorch.plugins import TorchSyncBatchNorm
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from trainrig import ConfigError

_HOOKS = {"fp16": default_hooks.fp16_compress_hook, "bf16": default_hooks.bf16_compress_hook}


class DdpStrategy(DDPStrategy):
    def __init__(
        self,
        device: torch.device,
        find_unused_parameters: bool | None = None,
        timeout: float = 1800,
        backend: str | None = None,
        static_graph: bool = False,
        sync_batchnorm: bool = False,
        compression: str | None = None,
        max_restarts: int = 0,  # The launcher's.
    ) -> None:
        if sync_batchnorm and device.type == "cpu":
            raise ConfigError("sync_batchnorm needs GPUs: torch has no SyncBatchNorm for the CPU. Remove it.")
        super().__init__(process_group_backend=backend, timeout=timedelta(seconds=timeout))
        self._find_unused, self._static_graph = find_unused_parameters, static_graph
        self._sync_batchnorm, self._compression = sync_batchnorm, compression

    def configure_ddp(self) -> None:
        module = self.lightning_module
        assert module is not None
        if self._sync_batchnorm:
            TorchSyncBatchNorm().apply(module)
        # Each optimizer of a GAN trains a part of the model, and leaves the rest unused.
        find_unused = not module.automatic_optimization if self._find_unused is None else self._find_unused
        devices = self.determine_ddp_device_ids()
        with torch.cuda.stream(torch.cuda.Stream() if devices else None):
            wrapper = DistributedDataParallel(
                module,
                device_ids=devices,
                find_unused_parameters=find_unused,
                static_graph=self._static_graph,
            )
        if self._compression:  # Lightning would register it on CUDA only.
            wrapper.register_comm_hook(None, _HOOKS[self._compression])
        if self.world_size > 2 and not (find_unused or self._static_graph):
            _settle_buckets(wrapper)
        self.model = wrapper

    def teardown(self) -> None:
        super().teardown()
        if self._sync_batchnorm and self.lightning_module is not None:
            TorchSyncBatchNorm().revert(self.lightning_module)


def _settle_buckets(wrapper: DistributedDataParallel) -> None:
    """Make DDP fix its buckets before the first real step.

    It regroups them after its first backward pass, and with three or more ranks the order of additions depends
    on a gradient's place in its bucket. The first step after a resume would then round differently.
    """
    module: Any = wrapper.module
    if any(getattr(each, "sparse", False) is True for each in module.modules()):
        return  # DDP expects sparse gradients for these, which the pass below does not give.
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    before = vars(module).get("forward")
    vars(module)["forward"] = lambda: sum(parameter.sum().real * 0 for parameter in trained)
    try:
        wrapper().backward()
    finally:
        vars(module).pop("forward")
        if before is not None:
            vars(module)["forward"] = before
    module.zero_grad()
