import project
from alike import Stock, unshuffle
from neuralforecast.models import NHITS


def build():
    trainer = {"max_steps": 12, "val_check_interval": 3, "check_val_every_n_epoch": None}
    return Stock(project.nhits(), trainer, data=unshuffle(project.sales()))


def load(file):
    return project.with_holdout(NHITS.load(file, allow_pickle=True))
