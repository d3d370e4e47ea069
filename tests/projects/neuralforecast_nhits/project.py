import pandas as pd
from neuralforecast.losses.pytorch import MQLoss
from neuralforecast.models import NHITS
from neuralforecast.tsdataset import TimeSeriesDataModule, TimeSeriesDataset


def with_holdout(model):
    """The model's own fit and predict set these before they make a Trainer."""
    model.val_size, model.test_size, model.predict_step_size = 4, 4, 1
    return model


def nhits():
    sizes = {"h": 4, "input_size": 8, "mlp_units": [[16, 16]] * 3, "windows_batch_size": 16}
    return with_holdout(NHITS(loss=MQLoss(), max_steps=12, dropout_prob_theta=0.1, scaler_type="robust", **sizes))


def sales():
    dataset, *_ = TimeSeriesDataset.from_df(pd.read_csv("data/sales.csv"))
    return TimeSeriesDataModule(dataset, batch_size=2, valid_batch_size=3)
