"""A small language model, and sequences of very uneven length."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F

WORDS = 23


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(width), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(width, 2 * width + 1), nn.Linear(2 * width + 1, width)

    def forward(self, x):
        so_far = x.cumsum(1) / torch.arange(1, x.shape[1] + 1, device=x.device)[:, None]
        return x + self.drop(self.down(F.gelu(self.up(self.norm(so_far)))))


class LM(nn.Module):
    """As Hugging Face's: it shifts the labels, returns its loss, ties its head, and initialises itself twice."""

    def __init__(self, width: int = 16, depth: int = 3, dropout: float = 0.0):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, width)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(depth))
        self.gate = nn.Parameter(torch.ones(1))
        self.head = nn.Linear(width, WORDS, bias=False)
        self.head.weight = self.embedding.weight
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.trunc_normal_(parameter, std=0.2)

    def forward(self, input_ids, labels=None):
        x = self.embedding(input_ids)
        for block in self.blocks:
            x = block(x)
        logits = self.head(x * self.gate)
        if labels is None:
            return {"logits": logits}
        return {"logits": logits, "loss": F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())}


class LitLM(pl.LightningModule):
    """It has no forward, and calls its model from a hook too."""

    def __init__(self, dropout: float = 0.0):
        super().__init__()
        self.save_hyperparameters()
        self.lm = LM(dropout=dropout)

    def training_step(self, batch):
        return self.lm(**batch)["loss"]

    def validation_step(self, batch):
        for row in batch["labels"]:  # The ranks call it unequally often.
            row = row[row >= 0][None]
            self.log("val/loss", self.lm(row, row)["loss"], batch_size=1)

    def on_train_epoch_end(self):
        with torch.no_grad():
            self.log("sample", self.lm.eval()(torch.tensor([[1, 2, 3]], device=self.device))["logits"].mean())
        self.lm.train()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-3)


def rows(n=24, seed=0):
    generator = torch.Generator().manual_seed(seed)
    lengths = [(2, 3, 60, 2, 5, 31, 2)[(i + seed) % 7] for i in range(n)]
    return [torch.randint(WORDS, (length,), generator=generator) for length in lengths]


def padded(rows):
    pad = nn.utils.rnn.pad_sequence
    return {"input_ids": pad(rows, True), "labels": pad(rows, True, -100)}


def predicted(batch):
    return (batch["labels"][:, 1:] != -100).sum()


def named(name, **args):
    return {"name": f"{__file__}:{name}", "args": args}


TEXT = {
    "name": "text",
    "seed": 3,
    "accelerator": "cpu",
    "max_epochs": 2,
    "loggers": [],
    "trainer": {"log_every_n_steps": 1},
    "data": {"train": named("rows"), "val": named("rows", n=7, seed=1), "collate": named("padded"), "batch_size": 8},
}
PLAIN_LM = TEXT | {"model": named("LM"), "weight_by": "next_tokens", "optimizer": {"name": "sgd", "args": {"lr": 0.5}}}
LIT_LM = TEXT | {"model": named("LitLM")}


def timeless(run):
    return [{key: x for key, x in row.items() if not key.startswith(("time/", "stage"))} for row in run.history]
