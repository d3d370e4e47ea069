import os

import pandas as pd
import torch
from pytorch_tabular import TabularModel
from pytorch_tabular.config import DataConfig, OptimizerConfig, TrainerConfig
from pytorch_tabular.models import CategoryEmbeddingModelConfig

# Otherwise its search for a rate cannot read its own checkpoint, under the stock Trainer too.
os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"

train, validation, test = (pd.read_csv(f"data/{split}.csv") for split in ("train", "val", "test"))
tabular = TabularModel(
    data_config=DataConfig(target=["leaves"], continuous_cols=["age", "income"], categorical_cols=["region"]),
    model_config=CategoryEmbeddingModelConfig(task="classification", layers="16-8", dropout=0.1),
    optimizer_config=OptimizerConfig(lr_scheduler="StepLR", lr_scheduler_params={"step_size": 1, "gamma": 0.5}),
    trainer_config=TrainerConfig(batch_size=8, max_epochs=3, auto_lr_find=True),
)
tabular.fit(train, validation)
tabular.predict(test).to_csv("predictions.csv")
tabular.save_model("saved")
torch.save({"weights": tabular.model.state_dict(), "scores": tabular.evaluate(test)}, "result.pt")
