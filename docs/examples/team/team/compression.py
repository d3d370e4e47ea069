import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainrig_ddp.base import DataParallelStrategy


class TopK(DataParallelStrategy):
    """What a rank has not sent is added to its next gradient, so nothing is lost. Each rank has its own rest."""

    def __init__(self, share: float, **launch_options: Any) -> None:
        super().__init__(**launch_options)
        self.fraction = share
        self.unsent: dict[str, Tensor] = {}

    def exchange(self, gradients: dict[str, Tensor]) -> None:
        for name, gradient in gradients.items():
            total = gradient.flatten().clone()
            if name in self.unsent:
                total += self.unsent[name].to(total)
            places = total.abs().topk(math.ceil(self.fraction * len(total))).indices
            values = total[places]
            self.unsent[name] = total.index_fill_(0, places, 0)
            mean = torch.zeros_like(total)
            for their_places, their_values in zip(self.of_all_ranks(places), self.of_all_ranks(values), strict=True):
                mean[their_places] += their_values / self.world_size
            gradient.copy_(mean.view(gradient.shape))

    def of_all_ranks(self, own: Tensor) -> list[Tensor]:
        found = [torch.empty_like(own) for rank in range(self.world_size)]
        dist.all_gather(found, own)
        return found

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self.unsent)

    def load_state_dict(self, state_dict: dict[str, Tensor]) -> None:
        self.unsent = dict(state_dict)
