import pandas as pd
from pytorch_forecasting import GroupNormalizer, TemporalFusionTransformer, TimeSeriesDataSet


def history():
    return TimeSeriesDataSet(
        pd.read_csv("data/sales.csv").query("ds < 19"),
        time_idx="ds",
        target="y",
        group_ids=["unique_id"],
        max_encoder_length=8,
        max_prediction_length=4,
        static_categoricals=["unique_id"],
        time_varying_unknown_reals=["y"],
        target_normalizer=GroupNormalizer(groups=["unique_id"]),
        add_relative_time_idx=True,
    )


def transformer():
    return TemporalFusionTransformer.from_dataset(history(), hidden_size=8, attention_head_size=2, learning_rate=0.01)


def training_windows():
    return history().to_dataloader(train=True, batch_size=16)


def last_windows():
    windows = TimeSeriesDataSet.from_dataset(history(), pd.read_csv("data/sales.csv"), predict=True)
    return windows.to_dataloader(train=False, batch_size=3)
