import lightning.pytorch as pl
import pandas as pd
import torch
from gluonts.dataset.pandas import PandasDataset
from gluonts.torch import DeepAREstimator

pl.seed_everything(0)
sales = pd.read_csv("data/sales.csv")
sales["ds"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(sales.ds, "D")
series = PandasDataset.from_long_dataframe(sales, item_id="unique_id", timestamp="ds", target="y", freq="D")
estimator = DeepAREstimator(
    freq="D",
    prediction_length=4,
    hidden_size=8,
    lags_seq=[1, 2, 7],
    batch_size=4,
    num_batches_per_epoch=4,
    trainer_kwargs={"max_epochs": 3},
)
predictor = estimator.train(series, validation_data=series, shuffle_buffer_length=8)
samples = [torch.tensor(forecast.samples) for forecast in predictor.predict(series)]
torch.save({"weights": predictor.network.state_dict(), "samples": samples}, "result.pt")
