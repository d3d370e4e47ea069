import pandas as pd
from pytorch_tabular import TabularModel
from pytorch_tabular.config import DataConfig, OptimizerConfig, TrainerConfig
from pytorch_tabular.models import CategoryEmbeddingModelConfig


def prepared():
    tabular = TabularModel(
        data_config=DataConfig(target=["leaves"], continuous_cols=["age", "income"], categorical_cols=["region"]),
        model_config=CategoryEmbeddingModelConfig(task="classification", layers="16-8", dropout=0.1),
        optimizer_config=OptimizerConfig(lr_scheduler="StepLR", lr_scheduler_params={"step_size": 1, "gamma": 0.5}),
        trainer_config=TrainerConfig(batch_size=8),
        verbose=False,
    )
    return tabular, tabular.prepare_dataloader(pd.read_csv("data/train.csv"), pd.read_csv("data/val.csv"))


def classifier():
    tabular, data = prepared()
    return tabular.prepare_model(data)


# TabularModel gives the Trainer loaders too, because its DataModule cannot be set up twice.
def training_rows():
    return prepared()[1].train_dataloader()


def validation_rows():
    return prepared()[1].val_dataloader()


def test_rows():
    return prepared()[1].prepare_inference_dataloader(pd.read_csv("data/test.csv"))
