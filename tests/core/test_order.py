"""A pass keeps no list of its indices, and still has those that torch's own samplers give."""

import itertools
import tracemalloc

import pytest
import torch
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from trainrig._data.order import Order
from trainrig._data.shares import EVEN
from trainrig._ranks.world import World
from trainrig._state.randomness import derive, seeded


def batches(sampler, training=True):
    return Order(sampler, 7, False, training, 5, World()).draw(2).batches(0)


def test_a_shuffle_is_torchs_permutation():
    with seeded(derive(5, 2)):
        assert list(batches(RandomSampler(range(100)))) == [each.tolist() for each in torch.randperm(100).split(7)]


@pytest.mark.parametrize("fewest", [1, 2])
@pytest.mark.parametrize("is_listed", [True, False])
def test_the_ranks_split_each_batch_of_one_process_whatever_the_data_size(fewest, is_listed):
    for ranks, size, samples in itertools.product((2, 3, 4), (1, 2, 3), range(1, 26)):
        passes = [
            Order(
                list(range(samples)) if is_listed else iter(range(samples)),
                size,
                False,
                True,
                0,
                World(rank, ranks),
                fewest=fewest,
            ).draw(0, agreed=False)
            for rank in range(ranks)
        ]
        steps = zip(
            BatchSampler(range(samples), ranks * size, False), *(each.batches(0) for each in passes), strict=True
        )
        for position, (whole, *pieces) in enumerate(steps):
            weights = [each.shares.get(position, EVEN).weight for each in passes]
            assert [index for piece, weight in zip(pieces, weights, strict=True) if weight for index in piece] == whole
            mean = sum(weight * sum(piece) / len(piece) for piece, weight in zip(pieces, weights, strict=True)) / ranks
            assert mean == pytest.approx(sum(whole) / len(whole))
            assert weights[0] > 0
            assert max(map(len, pieces)) <= size


def test_a_shuffle_too_long_to_list_is_the_samplers_own(monkeypatch):
    monkeypatch.setattr("trainrig._data.order._LONGEST_LISTED", 10)
    sampler = RandomSampler(range(100))
    with seeded(derive(5, 2, 0)):
        assert list(batches(sampler)) == list(BatchSampler(sampler, 7, drop_last=False))


@pytest.mark.parametrize("kind", [RandomSampler, SequentialSampler])
def test_an_epoch_starts_without_a_python_number_for_each_sample(kind):
    tracemalloc.start()
    try:
        assert len(next(batches(kind(range(1_000_000))))) == 7
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()
