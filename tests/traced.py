"""A Lightning project that writes down every hook it is called in, with the arguments and what it can see there."""

import inspect
import re
from pathlib import Path

import lightning.pytorch as pl
import torch
import torchmetrics
from lightning.pytorch.core import hooks
from lightning.pytorch.loggers.logger import DummyLogger
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from zoo import points


def public_methods(*kinds):
    return {name for kind in kinds for name, each in vars(kind).items() if inspect.isfunction(each) and name[0] != "_"}


# The methods of LightningModule that users call. Whatever else it has, or gains, is a hook.
NOT_HOOKS = {"optimizers", "lr_schedulers", "print", "log", "log_dict", "all_gather", "manual_backward", "freeze"}
NOT_HOOKS |= {"unfreeze", "toggle_optimizer", "untoggle_optimizer", "toggled_optimizer", "clip_gradients"}
NOT_HOOKS |= {"to_onnx", "to_torchscript", "to_tensorrt"}
HOOKS = {
    "callback": public_methods(pl.Callback),
    "module": public_methods(hooks.ModelHooks, hooks.DataHooks, hooks.CheckpointHooks, pl.LightningModule) - NOT_HOOKS,
    "data": public_methods(hooks.DataHooks, pl.LightningDataModule),
}
# Overriding these is itself a choice, so only some scenarios trace them.
OPTIONAL = {"on_validation_model_train", "on_test_model_train", "configure_sharded_model"}
TRACE = []


def summary(value):
    if isinstance(value, torch.Tensor):
        return value.detach().flatten().tolist()
    if isinstance(value, dict):
        return {key: summary(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [summary(item) for item in value]
    if isinstance(value, int | float | str | None):
        return value
    return "a function" if callable(value) and not isinstance(value, nn.Module) else type(value).__name__


def loaders(found):
    if isinstance(found, DataLoader):
        length = len(found) if hasattr(found.dataset, "__len__") else None
        return (
            type(found).__name__,
            length,
            found.batch_size,
            type(found.dataset).__name__,
            type(found.sampler).__name__,
        )
    if isinstance(found, dict):
        return {key: loaders(each) for key, each in found.items()}
    return [loaders(each) for each in found] if isinstance(found, list | tuple) else summary(found)


def view(trainer):
    """What a hook can find out from the Trainer."""
    is_probe = isinstance(trainer.logger, DummyLogger)  # A tuner has put the loggers and callbacks aside.
    seen = {
        "state": (trainer.state.fn, trainer.state.stage, trainer.state.status),
        "counters": (trainer.current_epoch, trainer.global_step, trainer.max_epochs, trainer.max_steps),
        "loggers": [type(each).__name__ for each in trainer.loggers],
        "logger": type(trainer.logger).__name__,
        "log_dir": is_probe or Path(trainer.log_dir).is_absolute(),
        "checkpoint_callback": is_probe or isinstance(trainer.checkpoint_callback, pl.callbacks.ModelCheckpoint),
        "ranks": (trainer.global_rank, trainer.world_size, trainer.is_global_zero, trainer.precision),
        "mode": (trainer.lightning_module.training, torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "flags": (torch.are_deterministic_algorithms_enabled(), torch.is_anomaly_enabled()),
        "loaders": [loaders(getattr(trainer, name)) for name in ("val_dataloaders", "test_dataloaders")],
    }
    if trainer.state.fn == "fit":
        seen |= {
            "train": (loaders(trainer.train_dataloader), trainer.num_training_batches, trainer.is_last_batch),
            "val": list(trainer.num_val_batches),
            "accumulate": (trainer.accumulate_grad_batches, trainer.should_stop),
            "rates": [[group["lr"] for group in each.param_groups] for each in trainer.optimizers],
            "schedulers": [(type(each.scheduler).__name__, each.interval) for each in trainer.lr_scheduler_configs],
            "metrics": {k: float(v) for k, v in trainer._logger_connector._callback_metrics.items() if is_exact(k)},
        }
    return seen


def is_exact(name):
    return not re.search("DeviceStats|time|per_sec", name)


def traced(kind, owner, names):
    def tracing(name):
        inner = getattr(kind, name)

        def hook(self, *args, **kwargs):
            trainer = next((each for each in args if isinstance(each, pl.Trainer)), None) or attached(self)
            is_state = "checkpoint" in name or "state_dict" in name
            shown = [] if is_state else summary([each for each in args if each is not trainer] + [kwargs])
            TRACE.append({"hook": f"{owner}.{name}", "arguments": shown, **(view(trainer) if trainer else {})})
            return inner(self, *args, **kwargs)

        hook.__signature__ = inspect.signature(inner)
        hook.__name__ = name
        return hook

    return type(kind.__name__, (kind,), {name: tracing(name) for name in names} | {"__module__": __name__})


def attached(thing):
    return vars(thing).get("_trainer") or vars(thing).get("trainer")


class Module(pl.LightningModule):
    def __init__(self, lr=0.05, schedule=None, norm=False):
        super().__init__()
        self.save_hyperparameters()
        self.lr = lr
        self.backbone = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8) if norm else nn.Identity(), nn.Tanh())
        self.head = nn.Linear(8, 3)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def forward(self, x):
        return self.head(self.backbone(x))

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.accuracy.update(logits := self(batch[0]), batch[1])
        self.log("val_loss", F.cross_entropy(logits, batch[1]))
        self.log("val_accuracy", self.accuracy)
        return logits

    def test_step(self, batch, batch_idx):
        self.log("test_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([each for each in self.parameters() if each.requires_grad], self.lr, 0.9)
        schedulers = torch.optim.lr_scheduler
        match self.hparams.schedule:
            case "step":
                total = self.trainer.estimated_stepping_batches
                scheduler = {"scheduler": schedulers.OneCycleLR(optimizer, 0.1, total_steps=total), "interval": "step"}
            case "epoch":
                scheduler = {"scheduler": schedulers.ExponentialLR(optimizer, 0.5)}
            case "plateau":
                plateau = schedulers.ReduceLROnPlateau(optimizer, "max", patience=0)
                scheduler = {"scheduler": plateau, "monitor": "val_loss"}
            case _:
                return optimizer
        return {"optimizer": optimizer, "lr_scheduler": scheduler}


class Data(pl.LightningDataModule):
    def __init__(self, batch_size=8):
        super().__init__()
        self.batch_size, self.seen = batch_size, 0

    def train_dataloader(self):
        return DataLoader(points(30), self.batch_size)

    def val_dataloader(self):
        return DataLoader(points(12, seed=1), self.batch_size)

    def test_dataloader(self):
        return DataLoader(points(11, seed=2), batch_size=self.batch_size)

    predict_dataloader = test_dataloader

    def state_dict(self):
        return {"seen": self.seen}


class Witness(pl.Callback):
    def state_dict(self):
        return {"has": "state"}


class Spy(pl.loggers.Logger):
    name, version = "spy", "0"

    def __init__(self):
        super().__init__()
        self.rows, self.hyperparameters, self.checkpoints = [], {}, []

    @property
    def save_dir(self):
        return str(Path.cwd())

    def log_hyperparams(self, params, *args, **kwargs):
        self.hyperparameters.update(params)

    def log_metrics(self, metrics, step=None):
        self.rows += [(step, name, float(value)) for name, value in metrics.items() if is_exact(name)]

    def after_save_checkpoint(self, checkpoint_callback):
        self.checkpoints.append(torch.load(checkpoint_callback.best_model_path, weights_only=False)["global_step"])
