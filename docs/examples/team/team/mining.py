from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Sampler

from team.retrieval import are_retrieved


class HardExamples(Sampler[int]):
    """Each epoch after the first begins by embedding the data set with the model as it is then."""

    # The engine supplies `dataset`, `model` and `generator`, and shards the result among the ranks.
    def __init__(self, dataset: Any, model: nn.Module, generator: torch.Generator, boost: float) -> None:
        self.dataset, self.model, self.seed, self.boost = dataset, model, generator.initial_seed(), boost
        self.epoch = self.mined_for = 0
        self.weights = torch.ones(len(dataset))

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.weights)

    def __iter__(self) -> Iterator[int]:
        if self.mined_for != self.epoch:
            self.weights, self.mined_for = self.mined_weights(), self.epoch
        generator = torch.Generator().manual_seed(self.seed + self.epoch)
        yield from torch.multinomial(self.weights, len(self), replacement=True, generator=generator).tolist()

    @torch.no_grad()
    def mined_weights(self) -> Tensor:
        modes, device = {each: each.training for each in self.model.modules()}, next(self.model.parameters()).device
        self.model.eval()
        loader = DataLoader(self.dataset, 256, generator=torch.Generator())
        embeddings, labels = zip(*((self.model(x.to(device)).cpu(), y) for x, y in loader), strict=True)
        for module, was_training in modes.items():
            module.training = was_training
        return torch.where(are_retrieved(torch.cat(embeddings), torch.cat(labels), k=1), 1.0, float(self.boost))

    # A resume within an epoch has a later model than the one that was mined with, so the result is saved.
    def state_dict(self) -> dict[str, Any]:
        return {"mined_for": self.mined_for, "weights": self.weights}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.mined_for, self.weights = state_dict["mined_for"], state_dict["weights"]
