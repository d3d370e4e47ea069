"""The pretend accelerator as an ordinary plugin."""

from contextlib import nullcontext

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins import MixedPrecision

from devices import pretend_backend as backend
from trainrig import Component, Device, hookimpl


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        assert device.type == backend.NAME

    @staticmethod
    def parse_devices(devices):
        return devices

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device(backend.NAME, index) for index in devices]


class ScalerAlone(MixedPrecision):
    def autocast_context_manager(self):
        """torch has no autocast for this device."""
        return nullcontext()


class Pretend(Device):
    name = backend.NAME

    def unavailable(self):
        return None

    def count(self):
        return 1

    def memory_in_use(self, index):
        return 2**20

    peak_memory = memory_in_use

    def free_memory(self, index):
        return 2**30

    def accelerator(self):
        return Accelerator()

    def precision_plugin(self, precision, index):
        scaler = torch.amp.GradScaler(self.name) if precision == "16-mixed" else None
        return ScalerAlone(precision, self.name, scaler) if "mixed" in precision else None

    def rng_state(self, index):
        return backend.generator.get_state()

    def set_rng_state(self, state, index):
        backend.generator.set_state(state)


@hookimpl
def trainrig_strategies():
    target = "lightning.pytorch.strategies:SingleDeviceStrategy"
    return [Component("pretend", target, device="pretend_plugin.py:Pretend")]
