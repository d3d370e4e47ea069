"""Works out where a NaN began, and in which samples."""

import math
from typing import Any

import torch
from torch.utils._pytree import keystr, tree_leaves_with_path

from trainrig._base.errors import listed
from trainrig._build.parameters import named_parameters
from trainrig._build.setup import StageSetup
from trainrig._ranks.shards import local

_MOST_SAMPLES = 64


class NanReport:
    """A batch is known by its position in the epoch. Its samples are looked up only when they are needed."""

    def __init__(self, setup: StageSetup) -> None:
        self._setup, self._trainer = setup, setup.trainer
        self._looks_on_any_device = bool(setup.stage.keys.trainer.get("detect_anomaly"))
        self._finding: str | None = None
        self._has_seen_loss = False
        self._window_start = 0
        self._last_step: range | str = "the step before"
        """The batches of the last step, or their description once their epoch is over."""

    def begin_batches(self, position: int) -> None:
        self._window_start = position

    def stepped(self, position: int) -> None:
        """`position` is that of the next batch."""
        self._last_step, self._window_start = range(self._window_start, position), position

    def end_batches(self) -> None:
        self._last_step = self.last_step()

    def last_step(self) -> str:
        if isinstance(self._last_step, str):
            return self._last_step
        batches = self._last_step
        return "; ".join(map(self._batch, batches[:4])) + (f"; and {len(batches) - 4} more" if batches[4:] else "")

    def see(self, batch: Any, loss: torch.Tensor, *, is_before_backward: bool) -> None:
        """Elsewhere than on a CPU, reading the loss here would make the host wait at every batch."""
        self._has_seen_loss = True
        if not (loss.is_cpu or self._looks_on_any_device) or loss.numel() != 1 or math.isfinite(loss.item()):
            self._finding = None
            return
        position = self._trainer.epoch_loop.batch_idx
        trained = {name: each for name, each in named_parameters(self._setup.module).items() if each.requires_grad}
        if is_before_backward and (bad := [name for name, each in trained.items() if not _is_finite(local(each))]):
            self._finding = (
                f"A gradient went first: from a finite loss it spoilt {listed(bad, 3)}, on {self.last_step()}."
            )
        elif where := self._bad_input(batch, position):
            self._finding = f"The input went first: {where}, in {self._batch(position)}."
        elif is_before_backward:
            self._finding = (
                "The output went first: the input and the weights are finite, so it began in the model or the loss, "
                f"on {self._batch(position)}."
            )
        else:
            self._finding = f"The input is finite, so an output or a gradient went first, on {self._batch(position)}."

    def explain(self, position: int) -> str:
        return self._finding or (
            f"That is the loss of {self._batch(position)}. To learn whether the input, the output or a gradient went "
            "first, resume with trainer.detect_anomaly=true."
        )

    def explain_weights(self) -> str:
        """What to say if the weights turn out to be NaN at a save."""
        is_automatic = self._setup.module.automatic_optimization
        if not (is_automatic or self._has_seen_loss):
            return "To learn at which batch it began, return the loss from training_step, and resume."
        skip = " To drop such steps, set on_nan: skip." if is_automatic else ""
        return (
            f"A gradient went first, from a finite loss, on {self.last_step()}. Mend the samples, or lower the "
            f"learning rate.{skip}"
        )

    def _bad_input(self, batch: Any, position: int) -> str | None:
        for path, value in tree_leaves_with_path(dict(batch) if hasattr(batch, "keys") else batch):
            if isinstance(value, torch.Tensor) and not _is_finite(value):
                samples, *others = self._samples(position)
                if others or not samples or value.layout != torch.strided or value.shape[:1] != (len(samples),):
                    return f"batch{keystr(path)} is not finite"
                rows = (~value.isfinite()).reshape(len(samples), -1).any(1).nonzero().flatten().tolist()
                return f"batch{keystr(path)} is not finite for sample {listed(samples[row] for row in rows)}"
        return None

    def _batch(self, position: int) -> str:
        world, known = self._setup.world, [each for each in self._samples(position) if each]
        samples = " and ".join(f"samples {listed(each, _MOST_SAMPLES)}" for each in known)
        rank = f" on rank {world.rank}" if world.size > 1 else ""
        return f"batch {position} of epoch {self._trainer.current_epoch}{rank}" + (f" ({samples})" if known else "")

    def _samples(self, position: int) -> list[list[Any] | None]:
        """For each loader, their indices in its data set. A stream has none."""
        found = [feed.samples_at(position) for feed in self._setup.data.feeds_of("train")]
        found = [each.tolist() if hasattr(each, "tolist") else each for each in found]
        return [each if each is None or isinstance(each, list) else [each] for each in found]


def _is_finite(tensor: torch.Tensor) -> bool:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_nested or not tensor.is_floating_point():
        return True
    return bool((tensor if tensor.layout == torch.strided else tensor.to_dense()).isfinite().all())
