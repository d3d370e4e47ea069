import math
from collections import Counter

import lightning.pytorch as pl
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

import zoo as models
from support import PLAIN, train
from trainrig import ConfigError
from trainrig._data.labels import labels_of
from trainrig._data.order import Order
from trainrig._ranks.world import World
from trainrig_samplers.balance import BalanceSampler
from trainrig_samplers.categories import CategoryBalanceSampler, DistinctCategoryBalanceSampler
from trainrig_samplers.classes import ClassBalanceSampler, ClassIncrementalSampler
from trainrig_samplers.mini_epoch import MiniEpochSampler

SMALL = st.integers(2, 4)
SEEDS = st.integers(0, 2**32)


@st.composite
def labelled(draw, least=4):
    sizes = draw(st.lists(st.integers(2, 7), min_size=least, max_size=20))
    name = draw(st.sampled_from([lambda i: i * 7 - 3, lambda i: f"label {i}"]))
    return draw(st.permutations([name(i) for i, size in enumerate(sizes) for _ in range(size)]))


def epoch_of(make, batched=True, epoch=3):
    """An epoch, after checking that it depends on (seed, epoch) alone and that it shards."""
    sampler, again = make(), make()
    list(again)
    for each in (sampler, again):
        each.set_epoch(epoch)
    drawn = list(sampler)
    assert drawn == list(again) == list(sampler)
    assert len(drawn) == len(sampler)
    for size in (2, 3):
        orders = [Order(make(), None if batched else 3, False, True, 0, World(r, size)) for r in range(size)]
        shards = [list(order.indices(epoch, 0)) for order in orders]
        assert {len(shard) for shard in shards} == {order.batches() for order in orders} == {len(shards[0])}
        dealt = [batch for step in zip(*shards, strict=True) for batch in step]
        dealt = dealt if batched else [index for batch in dealt for index in batch]
        assert dealt == drawn[: len(dealt)]
        assert len(drawn) - len(dealt) < (size if batched else 2 * size)
    return drawn


def labels_in(batch, labels, n_instances):
    """The batch's labels, after checking that each has distinct items as far as it can."""
    found = []
    for start in range(0, len(batch), n_instances):
        items = batch[start : start + n_instances]
        (label,) = {labels[item] for item in items}
        assert len(set(items)) == min(n_instances, labels.count(label))
        found.append(label)
    return found


@given(labelled(), SMALL, SMALL, SEEDS)
def test_balance(labels, n_labels, n_instances, seed):
    batches = epoch_of(lambda: BalanceSampler(labels, n_labels, n_instances, seed=seed))
    assert len(batches) == len(set(labels)) // n_labels
    assert {len(batch) for batch in batches} == {n_labels * n_instances}
    seen = [label for batch in batches for label in labels_in(batch, labels, n_instances)]
    assert len(seen) == len(set(seen))


def categorised(labels, count):
    return {label: f"category {i % count}" for i, label in enumerate(sorted(set(labels)))}


def labels_by_category(batch, labels, categories, n_instances):
    found = {}
    for label in labels_in(batch, labels, n_instances):
        found.setdefault(categories[label], []).append(label)
    return found


@given(labelled(), st.integers(1, 4), st.integers(1, 3), SMALL, st.booleans(), SEEDS)
def test_category_balance(labels, count, n_categories, n_labels, resample, seed):
    categories = categorised(labels, count)
    sizes = Counter(categories.values())
    assume(n_categories <= count and (resample or min(sizes.values()) >= n_labels))
    batches = epoch_of(
        lambda: CategoryBalanceSampler(labels, categories, n_categories, n_labels, 2, resample, seed=seed)
    )
    assert len(batches) == math.ceil(len(categories) / n_labels)
    for batch in batches:
        found = labels_by_category(batch, labels, categories, 2)
        assert len(found) == n_categories
        for category, its in found.items():
            assert (len(its), len(set(its))) == (n_labels, min(n_labels, sizes[category]))


@pytest.mark.parametrize(("weighted", "share"), [(True, 0.9), (False, 0.5)])
def test_categories_are_weighted_by_their_labels(weighted, share):
    labels = [label for label in range(2000) for _ in range(2)]
    sampler = CategoryBalanceSampler(
        labels, {i: int(i < 1800) for i in range(2000)}, 1, 2, 2, weight_categories=weighted
    )
    assert sum(labels[batch[0]] < 1800 for batch in sampler) / len(sampler) == pytest.approx(share, abs=0.05)


def test_a_labels_items_are_equally_likely():
    sampler = BalanceSampler([0] * 5 + [1] * 5, 2, 2)
    counts = Counter(index for _ in range(2000) for batch in sampler for index in batch)
    assert [counts[index] for index in range(10)] == pytest.approx([800] * 10, rel=0.1)


@given(labelled(least=9), st.integers(1, 3), st.integers(1, 3), st.integers(2, 3), st.integers(1, 15), SEEDS)
def test_distinct_category_balance(labels, count, n_categories, n_labels, size, seed):
    assume(n_categories <= count)
    categories = categorised(labels, count)
    batches = epoch_of(
        lambda: DistinctCategoryBalanceSampler(labels, categories, n_categories, n_labels, 3, size, seed=seed)
    )
    assert len(batches) == size
    unused = {}
    for batch in batches:
        if sum(map(bool, unused.values())) < n_categories:
            unused = {c: {label for label in categories if categories[label] == c} for c in categories.values()}
        found = labels_by_category(batch, labels, categories, 3)
        assert len(found) == n_categories
        for category, its in found.items():
            assert len(its) == len(set(its)) == n_labels
            assert len(unused[category] & set(its)) == min(n_labels, len(unused[category])) > 0
            unused[category] -= set(its)


@given(labelled(), st.sampled_from(["downsampling", "upsampling", 1, 5, 20]), SEEDS)
def test_class_balance(labels, mode, seed):
    sizes = Counter(labels)
    count = {"downsampling": min(sizes.values()), "upsampling": max(sizes.values())}.get(mode, mode)
    drawn = epoch_of(lambda: ClassBalanceSampler(labels, mode, seed=seed), batched=False)
    assert Counter(labels[index] for index in drawn) == dict.fromkeys(sizes, count)
    assert Counter(labels[index] for index in set(drawn)) == {label: min(count, n) for label, n in sizes.items()}


@given(labelled(), st.integers(1, 3), st.integers(10, 20), SEEDS)
def test_class_incremental(labels, new_count, batch_size, seed):
    names = sorted(set(labels))
    new, old = names[:new_count], names[new_count:]
    new_items = {index for index, label in enumerate(labels) if label in new}
    r = math.floor(math.sqrt((len(labels) - len(new_items)) / len(new_items)))
    batches = epoch_of(lambda: ClassIncrementalSampler(labels, batch_size, old, new, seed=seed))
    for batch in batches:
        assert (len(batch), sum(index in new_items for index in batch)) == (batch_size, batch_size // (1 + r))
    assert new_items <= {index for batch in batches for index in batch}


@given(st.integers(1, 30), st.integers(1, 30), st.booleans(), SEEDS)
def test_mini_epoch(items, length, shuffle, seed):
    assume(length <= items)
    epochs = range(math.ceil(2 * items / length))
    drawn = [
        i
        for e in epochs
        for i in epoch_of(lambda: MiniEpochSampler(range(items), length, shuffle, seed=seed), False, e)
    ]
    for one_pass in (drawn[:items], drawn[items : 2 * items]):
        assert (sorted(one_pass) if shuffle else one_pass) == list(range(items))


def test_in_a_plain_loader_each_iteration_is_a_new_epoch():
    dataset = models.points(60)
    loader = DataLoader(dataset, batch_sampler=BalanceSampler(dataset.tensors[1], 3, 4))
    (first,), (second,) = loader, loader
    assert Counter(first[1].tolist()) == {0: 4, 1: 4, 2: 4}
    assert not torch.equal(first[0], second[0])


def test_a_stock_trainer_sets_the_epoch_of_the_batch_samplers():
    sampler = BalanceSampler(models.points().tensors[1], 3, 4)
    trainer = pl.Trainer(max_epochs=3, accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.fit(models.Lit(), DataLoader(models.points(), batch_sampler=sampler))
    assert sampler.epoch == 2


PAIRS = ["a", "a", "b", "b", "c", "c"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: BalanceSampler([*PAIRS, "lonely"], 2, 2), "'lonely' has fewer than 2 items"),
        (lambda: BalanceSampler(PAIRS, 4, 2), "only 3 labels"),
        (lambda: BalanceSampler(PAIRS, 2, 1), "n_instances should be at least 2"),
        (lambda: BalanceSampler([0.5, 0.5], 2, 2), "integer or string"),
        (lambda: BalanceSampler(torch.eye(4), 2, 2), "integer or string"),
        (lambda: CategoryBalanceSampler(PAIRS, {"a": 1, "b": 1}, 1, 2, 2), "'c' has no category"),
        (
            lambda: CategoryBalanceSampler(PAIRS, {"a": 1, "b": 1, "c": "few"}, 1, 2, 2),
            "'few' has fewer than 2 labels",
        ),
        (lambda: DistinctCategoryBalanceSampler(PAIRS, dict.fromkeys("abc", 1), 2, 2, 2, 5), "have only 1"),
        (lambda: ClassIncrementalSampler(PAIRS, 4, ["a"], ["b"]), "'c' is in neither"),
        (lambda: ClassIncrementalSampler(PAIRS, 4, ["a", "b"], ["c", "z"]), "'z' has no items"),
        (lambda: ClassIncrementalSampler(PAIRS, 1, ["a", "b"], ["c"]), "no room"),
        (lambda: ClassBalanceSampler([]), "empty"),
        (lambda: MiniEpochSampler(PAIRS, 7), "only 6 items"),
    ],
)
def test_options_that_the_data_cannot_satisfy_name_the_fault(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_the_engine_finds_labels_through_subsets_and_concatenations():
    class Rows(list):
        def get_labels(self):
            return ["x", "y"]

    targets = models.Augmented(3)
    joined = ConcatDataset([Rows([0, 0]), targets, TensorDataset(torch.zeros(2), torch.tensor([7, 8]))])
    assert labels_of(Subset(joined, [6, 0, 3])) == [8, "x", targets.targets[1]]


def test_in_the_engine_batches_keep_their_structure_and_change_with_the_epoch(caplog):
    seen = models.Recorder()
    train(
        PLAIN,
        {"sampler": {"name": "balance", "args": {"n_labels": 3, "n_instances": 2}}, "callbacks": [seen]},
    )
    assert [sorted(y.tolist()) for _, y in seen.batches] == [[0, 0, 1, 1, 2, 2]] * 2
    assert not torch.equal(seen.batches[0][0], seen.batches[1][0])
    assert "for evaluation only" in caplog.text


def test_a_data_set_without_labels_or_categories_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"sampler.*get_labels"):
        train(PLAIN, {"sampler": "class_balance", "data": {"train": list(models.points())}})
    with pytest.raises(ConfigError, match="get_label2category"):
        train(PLAIN, "sampler={name: category_balance, args: {n_categories: 1, n_labels: 2, n_instances: 2}}")
    assert not list(tmp_path.iterdir())
