import project
from alike import Stock
from lightly.models import ResNetGenerator
from lightly.utils.benchmarking import LinearClassifier, MetricCallback
from torch.utils.data import DataLoader


def backbone():
    return ResNetGenerator("resnet-9", width=0.125, num_classes=16)


def build():
    module = LinearClassifier(backbone(), 8, lr=3.0, feature_dim=16, num_classes=8, topk=(1, 3))
    loaders = {"train": DataLoader(project.photos("train"), 8), "validate": DataLoader(project.photos("validation"), 8)}
    return Stock(module, {"max_epochs": 3}, loaders=loaders, callbacks=[MetricCallback()])


def load(file):
    return LinearClassifier.load_from_checkpoint(file, model=backbone())
