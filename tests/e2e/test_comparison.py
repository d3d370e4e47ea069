"""Each cell of the README's table of other tools."""

import subprocess
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import transformers
from torch.nn import functional as F
from torch.utils.data import DataLoader

import zoo as models
from language import LM, padded, rows
from support import ENGINE, PLAIN, REPO, train
from trainrig import Run, RunFailed

HUGGING_FACE = "Hugging Face Trainer"
TRAINERS = ["trainrig", "Lightning", HUGGING_FACE]


def claimed(row, tool):
    lines = (REPO / "README.md").read_text().splitlines()
    table = [[cell.strip() for cell in line.split("|")] for line in lines if line.startswith("|")]
    heading = next(cells for cells in table if "trainrig" in cells)
    cell = next(cells for cells in table if row in cells[1])[heading.index(tool)]
    assert cell != "-"
    return cell != "No"


class Classifier(torch.nn.Module):
    crashes_in = None

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 3))

    def forward(self, x, labels):
        if Classifier.crashes_in is not None:
            Classifier.crashes_in -= 1
            if Classifier.crashes_in == 0:
                raise ArithmeticError
        return {"loss": F.cross_entropy(self.net(x), labels)}


class Samples(torch.utils.data.Dataset):
    def __init__(self, noise=0.0):
        (self.x, self.y), self.noise = models.points().tensors, noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return {"x": self.x[index] + (self.noise * torch.randn(6) if self.noise else 0), "labels": self.y[index]}


class Wrapped(pl.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(tool, model, data, folder, *, resumes=False, batch=8, accumulate=1, epochs=2, workers=0, collate=None):
    """With SGD at a constant rate and a checkpoint after each step. Returns the weights."""
    if tool == "trainrig":
        config = {"name": folder, "model": model, "seed": 0, "accelerator": "cpu", "loggers": [], "max_epochs": epochs}
        config["data"] = {"train": data, "batch_size": batch, "num_workers": workers, "collate": collate}
        config |= {"optimizer": PLAIN["optimizer"], "accumulate": accumulate, "checkpoint": {"every_steps": 1}}
        train(config, resume=resumes)
    elif tool == "Lightning":
        pl.seed_everything(0, workers=True)
        saves = pl.callbacks.ModelCheckpoint(folder, save_last=True, every_n_train_steps=1)
        settings = {"accelerator": "cpu", "logger": False, "callbacks": [saves], "accumulate_grad_batches": accumulate}
        loader = DataLoader(data, batch, shuffle=True, num_workers=workers, collate_fn=collate)
        last = f"{folder}/last.ckpt" if resumes else None
        pl.Trainer(max_epochs=epochs, **settings).fit(Wrapped(model), loader, ckpt_path=last)
    else:
        settings = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
        settings |= {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulate}
        settings |= {"num_train_epochs": epochs, "dataloader_num_workers": workers, "save_steps": 1}
        arguments = transformers.TrainingArguments(folder, report_to="none", use_cpu=True, **settings)
        transformers.Trainer(model, arguments, collate, data).train(resume_from_checkpoint=resumes)
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.mark.parametrize("tool", TRAINERS)
@pytest.mark.parametrize(("row", "noise", "workers"), [("in mid-epoch", 0, 0), ("random augmentation", 0.1, 1)])
def test_resume(tool, row, noise, workers, monkeypatch):
    whole = fit(tool, Classifier(), Samples(noise), "whole", workers=workers)
    monkeypatch.setattr(Classifier, "crashes_in", 8)
    with pytest.raises(ArithmeticError):
        fit(tool, Classifier(), Samples(noise), "cut", workers=workers)
    resumed = fit(tool, Classifier(), Samples(noise), "cut", workers=workers, resumes=True)
    assert torch.equal(resumed, whole) == claimed(row, tool)


def text_of(samples):
    return padded([each["input_ids"] for each in samples])


@pytest.mark.parametrize("tool", TRAINERS)
def test_accumulation(tool):
    def step(batch):
        torch.manual_seed(0)
        model = LM()
        if tool == HUGGING_FACE:  # It counts tokens only for a model that takes their number, as most of its own do.
            sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=23, **sizes))
        settings = {"batch": batch, "accumulate": 8 // batch, "epochs": 1}
        return fit(tool, model, [{"input_ids": each} for each in rows(8)], f"by{batch}", collate=text_of, **settings)

    assert torch.allclose(step(2), step(8), atol=1e-6) == claimed("uneven text", tool)


@pytest.mark.parametrize("tool", TRAINERS)
def test_nan(tool):
    data = Samples()
    data.x[19] = torch.nan
    if claimed("A NaN loss", tool):
        with pytest.raises(RunFailed, match="sample 19"):
            fit(tool, Classifier(), data, "run")
    else:
        assert fit(tool, Classifier(), data, "run").isnan().any()


APP = """
import hydra

@hydra.main(version_base=None)
def main(config):
    with open("trained", "a") as file:
        print(config.seed, file=file)

main()
"""


def test_a_second_hydra_multirun_trains_every_point_again():
    Path("app.py").write_text(APP)
    for seeds in ("0,1", "0,1,2"):
        subprocess.run([sys.executable, "app.py", "--multirun", f"+seed={seeds}", "hydra.sweep.dir=same"], check=True)
    assert (Path("trained").read_text().split(), claimed("A sweep", "Hydra")) == (list("01012"), False)


def test_a_resumed_sweep_trains_what_is_left(config_file):
    for seeds in ("0,1", "0,1,2"):
        subprocess.run([*ENGINE, "sweep", config_file, f"seed={seeds}", "--resume"], check=True)
    assert ([run.config["seed"] for run in Run.find("runs")], claimed("A sweep", "trainrig")) == ([0, 1, 2], True)
