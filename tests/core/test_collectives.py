"""What the ranks exchange, and how often."""

import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback

from ranks import on_ranks
from support import PLAIN, train
from trainrig._ranks.world import World

ROOM = 2**17 // 3
SIZES = [(0, 1, 2), (ROOM - 19, ROOM - 18, ROOM - 17), (5, 3 * ROOM, ROOM + 9)]


def gathered():
    dist.init_process_group("gloo")
    world, found = World(dist.get_rank(), 3), []
    for sizes in SIZES:
        before = world.collectives_begun()
        found.append((world.gather(bytes([world.rank]) * sizes[world.rank]), world.collectives_begun() - before))
    return found


def test_values_of_any_sizes_are_gathered_whole_and_small_ones_in_one_collective():
    for found in on_ranks(3, gathered):
        assert [values for values, _ in found] == [[bytes([at]) * n for at, n in enumerate(each)] for each in SIZES]
        assert [count for _, count in found] == [1, 2, 2]


def collectives_of_an_epoch():
    counts, limits = [], {"limit_train_batches": 1, "limit_val_batches": 0}
    counting = LambdaCallback(on_train_epoch_start=lambda *_: counts.append(World(0, 2).collectives_begun()))
    train(PLAIN, {"devices": 2, "max_epochs": 5, "callbacks": [counting], "trainer": limits})
    return counts[-1] - counts[-2]


def test_an_epochs_end_has_few_collectives():
    """The gradients, the stop flags after the batch and the epoch, the loss, what was logged, and the checkpoint."""
    assert max(on_ranks(2, collectives_of_an_epoch)) <= 6


def logged_at_the_end():
    def log(trainer, module):
        module.log("rank", float(trainer.global_rank))

    callbacks = [LambdaCallback(on_train_epoch_end=log)]
    return train(PLAIN, {"devices": 2, "callbacks": callbacks}).metrics["rank"]


def test_what_only_a_callback_logs_at_an_epochs_end_is_pooled():
    assert on_ranks(2, logged_at_the_end)[0] == 0.5
