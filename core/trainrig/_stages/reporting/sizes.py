"""The opening lines of a stage: how large its model and its data are."""

from lightning.pytorch import LightningModule
from torch.nn.parameter import is_lazy
from torch.utils.data import SubsetRandomSampler

from trainrig._base.terminal import say
from trainrig._build.setup import StageSetup
from trainrig._data.feed import Feed
from trainrig._data.indexed import IndexedFeed
from trainrig._data.order import length_of
from trainrig._data.stream import StreamFeed


def show_sizes(setup: StageSetup) -> None:
    if len(setup.objects.plan.stages) > 1:
        say(f"Stage {setup.stage.name}")
    say(f"  parameters: {_parameters(setup.module)}")
    train = " and ".join(map(_size, setup.data.feeds_of("train")))
    batches = setup.trainer.num_training_batches
    if isinstance(batches, int):
        train += f", {batches:,} batches an epoch" + (" on each rank" if setup.sharers.size > 1 else "")
    names = setup.stage.validation_sets or ["val"] * len(setup.data.feeds_of("val"))
    sets = [f"{name} {_size(feed)}" for name, feed in zip(names, setup.data.feeds_of("val"), strict=False)]
    say(f"  data:       {'; '.join([f'train {train}', *sets])}")


def _parameters(module: LightningModule) -> str:
    sized = [each for each in module.parameters() if not is_lazy(each)]
    total, trained = sum(each.numel() for each in sized), sum(each.numel() for each in sized if each.requires_grad)
    lazy = ", without the lazy layers" if any(map(is_lazy, module.parameters())) else ""
    share = "all trainable" if trained == total else f"{trained:,} trainable ({100 * trained / total:.3g}%)"
    return f"{total:,}, {share}{lazy}"


def _size(feed: Feed) -> str:
    if isinstance(feed, StreamFeed) and feed.is_opaque:  # Its `dataset` may be anything, such as another loader.
        return "a stream" if length_of(feed.user_loader) is None else "of unknown size"
    samples = length_of(getattr(feed.user_loader, "dataset", None))
    if isinstance(feed, IndexedFeed) and isinstance(sampler := feed.order.sampler, SubsetRandomSampler):
        samples = len(sampler)
    if samples is not None:
        return f"{samples:,} samples"
    return "of unknown size" if isinstance(feed, IndexedFeed) else "a stream"
