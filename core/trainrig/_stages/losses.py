"""Watches the training loss without making the host wait for the device at every step, and applies `on_nan`."""

import math
from collections import deque
from typing import NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch.nn.parameter import is_lazy

from trainrig._base.errors import RunFailed
from trainrig._base.terminal import notice
from trainrig._build.setup import StageSetup
from trainrig._ranks.shards import local
from trainrig._ranks.world import World
from trainrig._stages.nan_report import NanReport

_MOST_UNREAD = 50
_MOST_OVERFLOWS = 10
"""A gradient scaler drops a step whose loss is not finite. So many in a row are no overflow that will pass."""


class _Unread(NamedTuple):
    loss: torch.Tensor
    step: int
    position: int
    accumulate: int
    is_shown: bool


class Losses:
    def __init__(self, setup: StageSetup, report: NanReport) -> None:
        self._trainer, self._module, self.report = setup.trainer, setup.module, report
        self._weights = setup.step_weights
        per_step = 1 if self._weights else setup.accumulate
        self._recent: deque[float] = deque(maxlen=setup.trainer.log_every_n_steps * per_step or _MOST_UNREAD)
        self._on_nan, self._has_scaler = setup.stage.keys.on_nan, setup.trainer.scaler is not None
        self._unread: list[_Unread] = []
        self._overflows: list[int] = []
        """The steps of the latest unbroken series that the scaler has dropped for their loss."""

    def add(self, loss: torch.Tensor, step: int) -> None:
        """Lightning has divided the loss by the batches in a window, which a callback may change between epochs."""
        accumulate, position = self._trainer.accumulate_grad_batches, self._trainer.epoch_loop.batch_idx
        is_shown = True
        if self._weights:  # The batches' losses add up to the step's, and only that is shown.
            loss, accumulate, is_shown = self._weights.loss, 1, self._weights.is_complete
        if loss.is_cpu and loss.numel() == 1:
            return self._accept(step, position, loss.item() * accumulate, is_shown)
        self._unread.append(_Unread(loss, step, position, accumulate, is_shown))
        if len(self._unread) >= _MOST_UNREAD:
            self.settle()

    def settle(self) -> None:
        """Read the outstanding losses. Done before anything is logged, validated or saved."""
        unread, self._unread = self._unread, []
        if unread:
            values = torch.stack([each.loss.float().mean() for each in unread]).tolist()
            for each, value in zip(unread, values, strict=True):
                self._accept(each.step, each.position, value * each.accumulate, each.is_shown)

    def mean(self) -> float | None:
        """Of this epoch's latest batches."""
        self.settle()
        add = math.fsum if self._on_nan != "ignore" else sum  # fsum refuses infinities of both signs.
        return add(self._recent) / len(self._recent) if self._recent else None

    def begin_epoch(self) -> None:
        self._recent.clear()

    def state_dict(self) -> list[float]:
        return list(self._recent)

    def load_state_dict(self, state: list[float]) -> None:
        self._recent.extend(state)

    def _accept(self, step: int, position: int, value: float, is_shown: bool) -> None:
        if math.isfinite(value) or self._on_nan == "ignore":
            if is_shown:
                self._recent.append(value)
        elif self._on_nan == "stop" and not (self._has_scaler and self._is_passing_overflow(step)):
            series = f", and has not been finite since step {self._overflows[0]}" if self._overflows else ""
            skip = " To drop such steps, set on_nan: skip or return None from training_step."
            raise RunFailed(
                f"the loss is {'NaN' if math.isnan(value) else 'infinite'} at step {step}{series}. "
                f"{self.report.explain(position)} No checkpoint was replaced. Mend the samples, or lower the learning "
                f"rate.{skip if self._module.automatic_optimization else ''} If your code deals with such a loss, set "
                "on_nan: ignore."
            )

    def _is_passing_overflow(self, step: int) -> bool:
        if not self._overflows:
            notice(
                f"The loss is not finite at step {step}, as after an overflow in 16 bits. The scaler drops such steps."
            )
        if not self._overflows or step > self._overflows[-1] + 1:
            self._overflows = [step]
        elif step > self._overflows[-1]:
            self._overflows.append(step)
        return len(self._overflows) < _MOST_OVERFLOWS


class SkippedSteps:
    """For `on_nan: skip`: a step whose loss or gradient is not finite on any rank changes nothing on any."""

    def __init__(self, module: LightningModule, world: World, has_scaler: bool) -> None:
        self.count = 0
        self._module, self._world, self._has_scaler = module, world, has_scaler
        self._losses: list[torch.Tensor] = []
        self._buffers: dict[str, torch.Tensor] = {}
        self._spoilt: set[str] = set()

    def begin_step(self) -> None:
        """A bad batch also reaches BatchNorm's statistics, which no optimizer guards."""
        self._losses, self._spoilt = [], set()
        self._buffers = {  # A lazy norm layer will start its variance at 1, and its mean at 0.
            name: torch.tensor(float(name.endswith("running_var"))) if is_lazy(each) else each.clone()
            for name, each in self._module.named_buffers()
            if each.is_floating_point()
        }

    def add(self, loss: torch.Tensor) -> None:
        self._losses.append(loss)

    def restore_buffers_if_bad(self) -> None:
        """A validation, or the stage's end, may come between a bad batch and the step that will be dropped for it."""
        if not all(each.isfinite().all() for each in self._losses):
            self._put_buffers_back()

    def keeps_step(self, loss: torch.Tensor | None, step: int) -> bool:
        watched = [*self._losses, *([] if loss is None else [loss])]
        if not self._has_scaler:  # It skips a step whose gradients overflow, and must see them to lower its scale.
            watched += [local(each.grad) for each in self._module.parameters() if each.grad is not None]
        finite = [(each.coalesce().values() if each.is_sparse else each).isfinite().all() for each in watched]
        is_bad = bool(finite) and not torch.stack(finite).all()
        if not self._world.all_reduce_max(is_bad)[0]:
            return True
        if self.count == 0:
            notice(f"Step {step} is dropped, as its loss or gradient is not finite. train/skipped_steps counts such.")
        self.count += 1
        self._put_buffers_back()
        self._spoilt.clear()
        return False

    def _put_buffers_back(self) -> None:
        """Those mended earlier in the window too, so that the result does not depend on when validations fall."""
        for name, buffer in self._module.named_buffers():
            before = self._buffers.get(name)
            if before is None or is_lazy(buffer) or before.shape not in ((), buffer.shape):
                continue
            if name in self._spoilt or not buffer.isfinite().all():
                self._spoilt.add(name)
                buffer.copy_(before)
