"""Keeps a batch from seeing what the batches before it in the step have done to buffers, such as BatchNorm's."""

import torch.distributed as dist
from torch import Tensor, nn

from trainrig import RunFailed
from trainrig_ddp.transport import broadcast, copy_into


class Buffers:
    """Every batch starts from the step's buffers, and the last one's changes are kept."""

    def __init__(self, module: nn.Module) -> None:
        self._places = [
            (layer, name)
            for layer in module.modules()
            for name, _ in layer.named_buffers(recurse=False, remove_duplicate=False)
        ]
        self._held: list[Tensor] = []
        self._values: list[Tensor] = []
        self._shapes = [each.shape for each in self._now()]

    def _now(self) -> list[Tensor]:
        return [getattr(layer, name) for layer, name in self._places]

    def note(self) -> None:
        self._held = self._now()
        self._values = [each.detach().clone() for each in self._held]

    def put_back(self) -> None:
        self._require_same_shapes()
        for (layer, name), held in zip(self._places, self._held, strict=True):
            if getattr(layer, name) is not held:
                setattr(layer, name, held)
        copy_into(self._held, self._values)

    def share(self, source: int) -> None:
        """All ranks must call it."""
        self._require_same_shapes()
        if dist.get_world_size() > 1:
            broadcast(self._now(), source)

    def _require_same_shapes(self) -> None:
        for (layer, name), now, shape in zip(self._places, self._now(), self._shapes, strict=True):
            if now is None or now.shape != shape:
                raise RunFailed(
                    f"a batch has resized the buffer {name} of {type(layer).__name__}, which under elastic only one "
                    "rank would see. Build it at its full size, or use strategy: ddp."
                )
