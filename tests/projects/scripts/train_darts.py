import pandas as pd
import torch
from darts import TimeSeries
from darts.models import RNNModel
from darts.utils.likelihood_models import GaussianLikelihood

sales = pd.read_csv("data/sales.csv")
shops = TimeSeries.from_group_dataframe(sales, "unique_id", "ds", "y", drop_group_cols="unique_id")
model = RNNModel(
    8,
    "LSTM",
    training_length=12,
    hidden_dim=8,
    n_rnn_layers=2,
    dropout=0.1,
    likelihood=GaussianLikelihood(),
    lr_scheduler_cls=torch.optim.lr_scheduler.ExponentialLR,
    lr_scheduler_kwargs={"gamma": 0.5},
    batch_size=8,
    n_epochs=3,
    random_state=0,
)
model.fit(shops, val_series=shops, max_samples_per_ts=4)
model.save("saved.pt")
samples = model.predict(4, shops[0], num_samples=3).all_values()
torch.save({"weights": model.model.state_dict(), "samples": torch.tensor(samples)}, "result.pt")
