"""Models, data and callbacks as users write them. None of them knows about trainrig."""

import json
import os
import random
import signal
import time
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, random_split


def points(n=40, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(n, 6, generator=generator)
    return TensorDataset(x, (x[:, :3] + torch.randn(n, 3, generator=generator)).argmax(1))


class Augmented(Dataset):
    """Draws from all three global generators, and from one of its own."""

    loaded = 0

    def __init__(self, n=40, seed=0):
        self.x, self.targets = points(n, seed).tensors
        self.own = np.random.default_rng()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        Augmented.loaded += 1
        noise = torch.randn(6) + random.random() + np.random.rand() + self.own.random()
        return self.x[i] + noise / 20, self.targets[i]


class Stream(IterableDataset):
    def __init__(self, n=40):
        self.x, self.y = points(n).tensors

    def rows(self):
        worker = torch.utils.data.get_worker_info()
        return range(worker.id, len(self.x), worker.num_workers) if worker else range(len(self.x))

    def __iter__(self):
        for i in self.rows():
            yield self.x[i] + torch.randn(6) / 20, self.y[i]


class StatefulStream(Stream):
    loaded = position = 0

    def __iter__(self):
        for i in self.rows()[self.position :]:
            self.position += 1
            StatefulStream.loaded += 1
            yield self.x[i] + torch.randn(6) / 20, self.y[i]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Net(nn.Module):
    def __init__(self, hidden: int = 8, noisy: bool = False):
        super().__init__()
        extra = [nn.BatchNorm1d(hidden), nn.Dropout(0.2)] if noisy else []
        self.backbone = nn.Sequential(nn.Linear(6, hidden), *extra, nn.Tanh())
        self.head = nn.Linear(hidden, 3)

    def forward(self, x):
        return self.head(self.backbone(x))


class Lit(pl.LightningModule):
    def __init__(self, noisy: bool = False, lr: float = 0.05, schedule: str = "none"):
        super().__init__()
        self.save_hyperparameters()
        self.net = Net(noisy=noisy)
        self.train_accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.auroc = torchmetrics.AUROC("multiclass", num_classes=3)
        self.register_buffer("epochs_seen", torch.tensor(0))

    def forward(self, x):
        return self.net(x)

    def on_train_epoch_start(self):
        self.epochs_seen += 1
        self.smoothing = random.random() / 10 if self.hparams.noisy else 0.0

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        loss = F.cross_entropy(logits, batch[1], label_smoothing=self.smoothing)
        self.train_accuracy(logits, batch[1])
        self.log("train_loss", loss, on_step=True, on_epoch=True)
        self.log("train_accuracy", self.train_accuracy, on_step=False, on_epoch=True)
        return loss

    def evaluate(self, batch, prefix):
        logits = self(batch[0])
        self.accuracy.update(logits, batch[1])
        self.log(f"{prefix}/loss", F.cross_entropy(logits, batch[1]))
        self.log(f"{prefix}/accuracy", self.accuracy)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.evaluate(batch, "val")

    def test_step(self, batch, batch_idx):
        self.evaluate(batch, "test")

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam([p for p in self.parameters() if p.requires_grad], lr=self.hparams.lr)
        if self.hparams.schedule == "none":
            return optimizer
        if self.hparams.schedule == "plateau":
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0, factor=0.5)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val/loss"}}
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Data(pl.LightningDataModule):
    def __init__(self, batch_size: int = 8, workers: int = 0):
        super().__init__()
        self.batch_size, self.workers = batch_size, workers

    def setup(self, stage):
        self.train_set, self.val_set = random_split(Augmented(52), [40, 12])

    def train_dataloader(self):
        return DataLoader(self.train_set, self.batch_size, shuffle=True, num_workers=self.workers)

    def val_dataloader(self):
        return DataLoader(self.val_set, self.batch_size)

    test_dataloader = predict_dataloader = val_dataloader


class Gan(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = nn.Linear(2, 6), nn.Linear(6, 1)

    def training_step(self, batch):
        for_generator, for_critic = self.optimizers()
        fake = self.generator(torch.randn(len(batch[0]), 2, device=self.device))
        critic_loss = (F.softplus(self.critic(fake.detach())) + F.softplus(-self.critic(batch[0]))).mean()
        self.manual_backward(critic_loss)
        for_critic.step()
        for_critic.zero_grad()
        self.manual_backward(F.softplus(-self.critic(fake)).mean())  # Leaves gradients in the critic.
        for_generator.step()
        for_generator.zero_grad()
        self.log("critic_loss", critic_loss)

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), lr=0.01) for part in (self.generator, self.critic)]

    def train_dataloader(self):
        return DataLoader(points(), 8, shuffle=True)


class Fault(pl.Callback):
    """Acts once, as the file `fuse` says: at which batch of this process, on which rank, and how."""

    def __init__(self, fuse: str):
        self.fuse = Path(fuse)

    def on_train_batch_end(self, trainer, *_):
        plan = json.loads(self.fuse.read_text()) if trainer.global_rank == self.rank() else None
        if plan:
            plan["batch"] -= 1
            self.fuse.write_text(json.dumps(plan))
            if plan["batch"] == 0:
                self.fuse.unlink()
                if plan["how"] == "raise":
                    raise ArithmeticError("the planned fault")
                os.kill(os.getpid(), getattr(signal, plan["how"]))

    def rank(self):
        ranks = [int(file.suffix[1:]) for file in self.fuse.parent.glob(f"{self.fuse.name}.*")]
        return ranks[0] if ranks and self.fuse.exists() else None


def arm(fuse, batch, how, rank=0):
    for stale in fuse.parent.glob(f"{fuse.name}.*"):
        stale.unlink()
    fuse.write_text(json.dumps({"batch": batch, "how": how}))
    Path(f"{fuse}.{rank}").touch()


class Recorder(pl.Callback):
    def __init__(self):
        self.batches, self.rates, self.validations, self.errors = [], [], [], []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.batches.append(batch)
        self.rates.append([group["lr"] for group in trainer.optimizers[0].param_groups])

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.validations.append(trainer.current_epoch)

    def on_exception(self, trainer, module, exception):
        self.errors.append(exception)


class Scripted(pl.Callback):
    """Logs a given series of values, one for each validation."""

    def __init__(self, values: list, name: str = "val/scripted"):
        self.values, self.name, self.seen = values, name, 0

    def on_validation_epoch_end(self, trainer, module):
        module.log(self.name, float(self.values[min(self.seen, len(self.values) - 1)]))
        self.seen += not trainer.sanity_checking

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def halving(count):
    return 0.5**count


class Hungry(Net):
    """Holds 2 MB for each sample of a batch."""

    def __init__(self, bug_above=10**9, killed_above=10**9, refused_above=10**9):
        super().__init__()
        self.bug_above, self.killed_above, self.refused_above = bug_above, killed_above, refused_above

    def forward(self, x):
        if len(x) > self.bug_above:
            raise IndexError(f"a bug above {self.bug_above}")
        if len(x) > self.killed_above:
            os.kill(os.getpid(), signal.SIGKILL)
        ballast = torch.ones(len(x), 10**14 if len(x) > self.refused_above else 500_000)
        return super().forward(x) * ballast[:, :1]


class Stuck(pl.Callback):
    """A step that never ends."""

    def on_train_batch_end(self, *_):
        Path("stuck").touch()
        time.sleep(600)
