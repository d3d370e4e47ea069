import lightning.pytorch as pl
import pandas as pd
import torch
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor
from pytorch_forecasting import GroupNormalizer, TemporalFusionTransformer, TimeSeriesDataSet
from pytorch_forecasting.tuning import Tuner

pl.seed_everything(0)
sales = pd.read_csv("data/sales.csv")
history = TimeSeriesDataSet(
    sales.query("ds < 19"),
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
training = history.to_dataloader(train=True, batch_size=16)
validation = TimeSeriesDataSet.from_dataset(history, sales, predict=True).to_dataloader(train=False, batch_size=3)
model = TemporalFusionTransformer.from_dataset(history, hidden_size=8, attention_head_size=2)

search = Tuner(pl.Trainer(max_epochs=10, gradient_clip_val=0.1))
model.hparams.learning_rate = search.lr_find(model, training, validation, max_lr=0.1, num_training=15).suggestion()
trainer = pl.Trainer(max_epochs=3, gradient_clip_val=0.1, callbacks=[EarlyStopping("val_loss"), LearningRateMonitor()])
trainer.fit(model, training, validation)
best = TemporalFusionTransformer.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, weights_only=False)
torch.save({"weights": model.state_dict(), "predictions": best.predict(validation)}, "result.pt")
