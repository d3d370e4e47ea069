"""Run in a project's folder: does the same with the stock Trainer, and loads our checkpoint, all without trainrig."""

import csv
import importlib
import json
import runpy
import sys
from pathlib import Path

import torch
from alike import SEED, Reseeding, seed
from results import keep, part

case = json.loads(Path("case.json").read_text())
lightning = importlib.import_module(case["package"])
project = runpy.run_path("stock.py")


class Reseed(Reseeding, lightning.Callback):
    pass


def set_up():
    seed(SEED)
    stock = project["build"]()
    assert isinstance(stock.module, lightning.LightningModule)
    # TensorBoard is trainrig's default too, and some modules draw figures into it.
    loggers = [lightning.loggers.TensorBoardLogger("stock"), lightning.loggers.CSVLogger("stock", name="csv")]
    trainer = lightning.Trainer(
        accelerator="cpu",
        logger=loggers,
        callbacks=[*stock.callbacks, Reseed()],
        default_root_dir="stock",
        log_every_n_steps=1,
        enable_progress_bar=False,
        **stock.trainer,
    )
    seed(SEED)
    return stock, trainer


def fit():
    stock, trainer = set_up()
    untrained = {name: value.clone() for name, value in stock.module.state_dict().items()}
    trainer.fit(stock.module, stock.loaders.get("train"), stock.loaders.get("validate"), stock.data)
    trainer.save_checkpoint("stock.ckpt")
    file = Path(trainer.loggers[1].experiment.metrics_file_path)
    lines = file.read_text().splitlines() if case["logs"] else []
    rows = [{name: float(text) for name, text in row.items() if text} for row in csv.DictReader(lines)]
    return {"untrained": untrained, "weights": stock.module.state_dict(), "rows": rows}


def evaluate(method, module=None):
    stock, trainer = set_up()
    weights = {"ckpt_path": "stock.ckpt", "weights_only": False} if module is None else {}
    found = getattr(trainer, method)(
        module or stock.module, stock.loaders.get(method), datamodule=stock.data, **weights
    )
    if method == "predict":
        return torch.cat([part(batch, case["predicts"]) for batch in found])
    return found[0]


def load():
    module = project["load"]("runs/project/compared/checkpoints/last.ckpt")
    weights = {name: value.clone() for name, value in module.state_dict().items()}
    return {"weights": weights, "outputs": {method: evaluate(method, module) for method in methods}}


methods = case["evaluates"] + ([] if case["predicts"] is None else ["predict"])
keep("stock", fit)
for method in methods:
    keep(f"stock-{method}", lambda method=method: evaluate(method))
keep("loaded", load)
assert "trainrig" not in sys.modules
