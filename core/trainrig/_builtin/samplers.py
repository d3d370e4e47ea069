"""torch's RandomSampler without a generator of its own: the engine seeds each epoch's draw."""

from collections.abc import Sized

from torch.utils.data import RandomSampler


def random(data_source: Sized, replacement: bool, num_samples: int | None) -> RandomSampler:
    return RandomSampler(data_source, replacement, num_samples)
