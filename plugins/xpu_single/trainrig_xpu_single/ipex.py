"""The optional step through intel-extension-for-pytorch."""

from importlib import import_module, metadata
from typing import Literal

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy

from trainrig import ConfigError, notice

_DISTRIBUTION = "intel-extension-for-pytorch"
_NOT_INSTALLED = f"{_DISTRIBUTION} is not installed"


def obstacle(device: torch.device) -> str | None:
    """Why IPEX cannot be used. Read from metadata: importing it beside another torch can end the process."""
    try:
        version = metadata.version(_DISTRIBUTION)
    except metadata.PackageNotFoundError:
        return _NOT_INSTALLED
    release = version.split(".")[:2]
    if release != str(torch.__version__).split(".")[:2]:
        return f"{_DISTRIBUTION} {version} needs torch {'.'.join(release)}, and this is torch {torch.__version__}"
    if device.type == "xpu" and "xpu" not in version:
        return f"{_DISTRIBUTION} {version} is a build for CPUs, and Intel's own index has those for GPUs"
    return None


class IpexStrategy(SingleDeviceStrategy):
    def __init__(self, device: torch.device, ipex: bool | Literal["auto"] = "auto") -> None:
        super().__init__(device)
        reason = obstacle(device) if ipex else None
        if reason and ipex is True:
            raise ConfigError(f"ipex is true, but {reason}. Mend that, or set ipex: false.")
        if reason and reason != _NOT_INSTALLED:
            notice(f"IPEX is left out: {reason}.")
        self._ipex = False if reason else ipex

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        module = self.lightning_module
        if not self._ipex or module is None:
            return
        if trainer.training and len(self.optimizers) != 1:
            message = f"IPEX optimises one optimizer, and the module has {len(self.optimizers)}."
            if self._ipex is True:
                raise ConfigError(f"{message} Set ipex: false.")
            return notice(f"{message} It is left out.")

        # In place, or schedulers would go on adjusting an optimizer that is no longer used. No prepacking,
        # which corrupts convolution weights when a checkpoint is loaded. No folding, which changes the keys.
        optimize = import_module("intel_extension_for_pytorch").optimize
        safely = {"inplace": True, "weights_prepack": False, "conv_bn_folding": False, "linear_bn_folding": False}
        if trainer.training:
            mode, module.training = module.training, True  # It tells training from inference by this flag.
            self.optimizers = [optimize(module, optimizer=self.optimizers[0], **safely)[1]]
            module.training = mode
        else:
            optimize(module.eval(), **safely)
