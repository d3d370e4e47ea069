import project
from alike import Stock
from torchgeo.trainers import SemanticSegmentationTask


def build():
    task = SemanticSegmentationTask(
        "fcn", in_channels=9, num_classes=5, num_filters=4, ignore_index=0, lr=0.01, patience=0
    )
    return Stock(task, {"max_epochs": 3}, data=project.FixedPatches())


def load(file):
    return SemanticSegmentationTask.load_from_checkpoint(file)
