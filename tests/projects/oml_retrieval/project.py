import pandas as pd
import pytorch_lightning.loggers
import torch
from alike import drawn_once
from torch.utils.data import DataLoader

# A stub. oml.lightning imports this logger, which Lightning no longer has, so it fails under the stock Trainer too.
pytorch_lightning.loggers.NeptuneLogger = type("NeptuneLogger", (), {})

from oml.datasets import ImageLabeledDataset, ImageQueryGalleryLabeledDataset  # noqa: E402
from oml.lightning import ExtractorModule, MetricValCallback  # noqa: E402
from oml.losses import TripletLossWithMiner  # noqa: E402
from oml.metrics import EmbeddingMetrics  # noqa: E402
from oml.miners import AllTripletsMiner  # noqa: E402
from oml.models import ResnetExtractor  # noqa: E402
from oml.samplers import BalanceSampler  # noqa: E402


def photos(split):
    table = pd.read_csv("data/photos.csv")
    return table[table.split == split].reset_index(drop=True)


def extractor_module(weights=None):
    extractor = ResnetExtractor(weights, "resnet18", gem_p=None, remove_fc=True, normalise_features=True)
    criterion = TripletLossWithMiner(margin=0.2, miner=AllTripletsMiner(), need_logs=True)
    optimizer = torch.optim.SGD(extractor.parameters(), lr=0.01)
    return ExtractorModule(extractor, criterion, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9))


def balanced_batches():
    dataset = ImageLabeledDataset(photos("train"))
    return DataLoader(dataset, batch_sampler=BalanceSampler(dataset.get_labels(), n_labels=2, n_instances=3))


def fixed_batches():
    return drawn_once(balanced_batches())


def gallery():
    return ImageQueryGalleryLabeledDataset(photos("validation"))


def retrieval_metrics():
    return MetricValCallback(EmbeddingMetrics(gallery(), cmc_top_k=(1,), verbose=False))
