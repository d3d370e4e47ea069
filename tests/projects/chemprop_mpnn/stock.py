import project
from alike import Stock
from chemprop import nn
from chemprop.models import MPNN


def build():
    module = MPNN(
        nn.BondMessagePassing(d_h=16, dropout=0.1),
        nn.MeanAggregation(),
        nn.RegressionFFN(input_dim=16, hidden_dim=16),
        metrics=[nn.RMSE(), nn.MAE()],
        batch_norm=True,
        warmup_epochs=1,
        max_lr=0.01,
    )
    # The sampler has a generator of its own, so both sides shuffle alike.
    loaders = {"train": project.molecules("train", shuffle=True), "validate": project.molecules("val")}
    loaders["test"] = loaders["predict"] = project.molecules("test")
    return Stock(module, {"max_epochs": 3}, loaders=loaders)


def load(file):
    return MPNN.load_from_checkpoint(file)
