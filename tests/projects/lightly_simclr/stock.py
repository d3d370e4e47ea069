import project
import torch
from alike import Stock
from lightly.cli._helpers import load_from_state_dict


def build():
    return Stock(project.embedding(fixed=True), {"max_epochs": 3})


def load(file):
    """As lightly's own commands load their `checkpoint` argument."""
    module = project.embedding()
    load_from_state_dict(module.model, torch.load(file)["state_dict"])
    return module
