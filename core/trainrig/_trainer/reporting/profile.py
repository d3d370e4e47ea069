"""`engine train --profile` and `engine control RUN profile`: where a step's time goes."""

import re
import time
from collections import defaultdict

import torch
from lightning.pytorch.profilers import Profiler
from typing_extensions import override

from trainrig._trainer.reporting.loggers import Loggers

_PARTS = (
    (r"train_dataloader_next", "data"),
    (r"batch_to_device|batch_transfer", "data to device"),
    (r"\.training_step$", "forward"),
    (r"\.backward$", "backward"),
    (r"optimizer_step$|optimizer_zero_grad|configure_gradient_clipping|lr_scheduler_step", "optimizer"),
    (r"validation|val_next", "validation"),
    (r"^(checkpoints|logging)$", None),
)
_OUTERMOST = "stage"
_EPOCH = "run_training_epoch"


class StepProfiler(Profiler):
    """Gives each moment of a stage to the innermost thing that was running."""

    def __init__(self, waits_for_device: bool, loggers: Loggers, replaced: Profiler | None = None) -> None:
        """The profiler that it has `replaced` in a running fit still hears everything."""
        super().__init__()
        self._waits, self._loggers, self._replaced = waits_for_device, loggers, replaced
        self._logger_seconds: dict[str, float] = {}
        self._open: list[str] = []
        self._since = 0.0
        self._seconds: dict[str, float] = defaultdict(float)

    def begin(self) -> None:
        self._open, self._since = [_OUTERMOST], time.perf_counter()
        self._logger_seconds = dict(self._loggers.seconds)

    @override
    def start(self, action_name: str) -> None:
        if self._replaced:
            self._replaced.start(action_name)
        elif action_name == _EPOCH and not self._open:
            self.begin()
        if self._open:
            self._charge()
            self._open.append(action_name)

    @override
    def stop(self, action_name: str) -> None:
        if self._replaced:
            self._replaced.stop(action_name)
        if action_name in self._open:
            self._charge()
            del self._open[self._open.index(action_name) :]

    def seconds(self) -> dict[str, float]:
        """By part, the largest first. It ends the profile."""
        if self._open:
            self._waits = False  # The device may be what has failed.
            self._charge()
            self._open = []
        parts: dict[str, float] = defaultdict(float)
        for action, seconds in self._seconds.items():
            parts[_part(action)] += seconds
        for name, until_now in self._loggers.seconds.items():
            seconds = until_now - self._logger_seconds.get(name, 0.0)
            parts[f"logger {name}"] = seconds
            parts["logging"] = max(parts["logging"] - seconds, 0.0)
        return dict(sorted(parts.items(), key=lambda item: -item[1]))

    def _charge(self) -> None:
        if self._waits:
            torch.accelerator.synchronize()
        now = time.perf_counter()
        self._seconds[self._open[-1]] += now - self._since
        self._since = now


def _part(action: str) -> str:
    if callback := re.match(r"\[Callback\](?:\w+\.<locals>\.)*(\w+)", action):
        return f"callback {callback[1]}"
    for pattern, part in _PARTS:
        if re.search(pattern, action):
            return part or action
    return "the module's hooks" if action.startswith("[Lightning") else "the loop itself"
