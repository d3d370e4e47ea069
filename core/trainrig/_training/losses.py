"""Watches the training loss without making the host wait for the device at every step."""

import math
from collections import deque

import torch

from trainrig._errors import RunFailed

_MOST_UNREAD = 50


class Losses:
    def __init__(self, window: int, accumulate: int, overflow_is_handled: bool) -> None:
        self.recent: deque[float] = deque(maxlen=(window or _MOST_UNREAD) * accumulate)
        """The losses of this epoch's latest batches."""
        self._overflow_is_handled = overflow_is_handled
        self._unread: list[tuple[torch.Tensor, int, int]] = []

    def add(self, loss: torch.Tensor, step: int, accumulate: int) -> None:
        """Lightning has divided the loss by `accumulate`, which a callback may change between epochs."""
        if loss.is_cpu and loss.numel() == 1:
            return self._accept(step, loss.item() * accumulate)
        self._unread.append((loss, step, accumulate))
        if len(self._unread) >= _MOST_UNREAD:
            self.settle()

    def settle(self) -> None:
        """Read the outstanding losses. Done before anything is logged, validated or saved."""
        unread, self._unread = self._unread, []
        if unread:
            values = torch.stack([loss.float().mean() for loss, _, _ in unread]).tolist()
            for (_, step, accumulate), value in zip(unread, values, strict=True):
                self._accept(step, value * accumulate)

    def mean(self) -> float | None:
        self.settle()
        return math.fsum(self.recent) / len(self.recent) if self.recent else None

    def _accept(self, step: int, value: float) -> None:
        if math.isfinite(value):
            self.recent.append(value)
        elif math.isnan(value) or not self._overflow_is_handled:
            raise RunFailed(
                f"the loss is {'NaN' if math.isnan(value) else 'infinite'} at step {step}. No checkpoint was "
                "replaced. Lower the learning rate, or look for bad samples."
            )
