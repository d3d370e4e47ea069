from alike import Stock, unshuffle
from lightning.pytorch.cli import LightningCLI
from torchgeo.datamodules import BaseDataModule
from torchgeo.trainers import BaseTask, ClassificationTask


def build():
    cli = LightningCLI(
        BaseTask,
        BaseDataModule,
        subclass_mode_model=True,
        subclass_mode_data=True,
        run=False,
        args=["--config", "config.yaml"],
    )
    trainer = {key: cli.config.trainer[key] for key in ("max_epochs", "accumulate_grad_batches", "gradient_clip_val")}
    return Stock(cli.model, trainer, data=unshuffle(cli.datamodule))


def load(file):
    return ClassificationTask.load_from_checkpoint(file)
