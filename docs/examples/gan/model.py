"""A GAN for scikit-learn's digits, written for Lightning alone."""

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader, TensorDataset


class Gan(L.LightningModule):
    def __init__(self, noise: int = 16, lr: float = 1e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(noise, 128), nn.ReLU(), nn.Linear(128, 64), nn.Sigmoid())
        self.critic = nn.Sequential(nn.Linear(64, 128), nn.LeakyReLU(0.2), nn.Linear(128, 1))

    def forward(self, count: int) -> torch.Tensor:
        return self.generator(torch.randn(count, self.hparams.noise, device=self.device))

    def training_step(self, batch: list[torch.Tensor]) -> None:
        (real,), (for_generator, for_critic) = batch, self.optimizers()
        with self.toggled_optimizer(for_generator):
            self.learn(for_generator, "generator", softplus(-self.critic(self(len(real)))))
        with self.toggled_optimizer(for_critic):
            self.learn(for_critic, "critic", softplus(self.critic(self(len(real)))) + softplus(-self.critic(real)))

    def learn(self, optimizer: torch.optim.Optimizer, name: str, losses: torch.Tensor) -> None:
        self.manual_backward(losses.mean())
        optimizer.step()
        optimizer.zero_grad()
        self.log(f"{name}/loss", losses.mean(), prog_bar=True)

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        parts = (self.generator, self.critic)
        return [torch.optim.Adam(part.parameters(), self.hparams.lr, betas=(0.5, 0.999)) for part in parts]

    def train_dataloader(self) -> DataLoader:
        images = torch.tensor(load_digits().data, dtype=torch.float32) / 16
        return DataLoader(TensorDataset(images), batch_size=64, shuffle=True)
