"""Keeps a run's effects on the process within the run."""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist

from trainrig._base.terminal import notices_once
from trainrig._build.hardware import Hardware
from trainrig._config.plan.plan import Plan
from trainrig._config.runs.source import serving_copies
from trainrig._folder import seeds
from trainrig._lightning.messages import quiet_about_our_choices
from trainrig._lightning.shortcuts import shortcuts
from trainrig._lightning.version import mention_if_untested
from trainrig._registry.imports import project
from trainrig._registry.isolation import set_variable
from trainrig._state.randomness import undisturbed

_TORCHDATAS_NOISE = (r"'set_vital' is deprecated", r"Neither dataset nor iter\(dataset\) defines state_dict")
_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "MASTER_ADDR", "MASTER_PORT", *seeds.VARIABLES)


@contextmanager
def process_state_kept(plan: Plan, hardware: Hardware) -> Iterator[None]:
    with ExitStack() as undo:
        undo.enter_context(project(plan.roots))
        undo.enter_context(serving_copies(plan.roots))
        undo.enter_context(notices_once(silent=not hardware.world.is_rank_zero))
        _select_device(hardware)
        undo.enter_context(_matmul_precision(plan))
        undo.enter_context(undisturbed(hardware.device, hardware.index))
        undo.enter_context(quiet_about_our_choices())
        undo.enter_context(shortcuts())
        mention_if_untested()
        for pattern in _TORCHDATAS_NOISE:
            warnings.filterwarnings("ignore", pattern)
        if hardware.world.size > 1:  # A rank may have no samples.
            warnings.filterwarnings("ignore", r"The ``compute`` method of metric .* was called before")
        for name in _VARIABLES:
            undo.callback(set_variable, name, os.environ.get(name))
        if plan.keys.seed >= 0:  # An evaluation's plan has the seed of its run.
            seeds.publish(plan.keys.seed)
        undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        undo.callback(_set_deterministic, *_deterministic())
        if dist.is_available() and not dist.is_initialized():
            undo.callback(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        yield


def _select_device(hardware: Hardware) -> None:
    """Lightning does it only once the model is built. A bare `.cuda()` before that would take device 0 on each rank."""
    select = getattr(getattr(torch, hardware.device.name, None), "set_device", None)
    if select and hardware.device.name != "cpu":
        select(hardware.index)


@contextmanager
def _matmul_precision(plan: Plan) -> Iterator[None]:
    if plan.keys.matmul_precision is None:
        yield
        return
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(plan.keys.matmul_precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def _deterministic() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


def _set_deterministic(enabled: bool, warn_only: bool) -> None:
    if _deterministic() != (enabled, warn_only):  # Setting it imports the compiler, which takes seconds.
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
