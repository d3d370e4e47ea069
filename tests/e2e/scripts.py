"""Draws random scripts for the soak. Each is a recipe that `main` turns into ordinary Lightning code."""

import json
import os
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
import variety
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

import zoo
from support import assert_identical

MODELS = {
    "plain": lambda: zoo.Lit(noisy=True),
    "plateau": lambda: zoo.Lit(noisy=True, schedule="plateau"),
    "one cycle": lambda: zoo.Lit(noisy=True, schedule="one_cycle"),
    "sequenced": variety.Sequenced,
    "counts": variety.Counts,
    "by hand": variety.BackwardByHand,
}
SIZED = {"points": zoo.points, "augmented": lambda: zoo.Augmented(36), "fading": lambda: variety.Fading(36)}
STREAMS = {"stream": zoo.Stream, "stateful": zoo.StatefulStream, "noisy": variety.Noisy}
STREAMS["hub"] = lambda: variety.hub(shuffled=True)
CALLBACKS = {
    "best": lambda: stock.ModelCheckpoint(monitor="val/loss", save_top_k=2, save_last=True),
    "by step": lambda: stock.ModelCheckpoint(every_n_train_steps=3, save_top_k=-1, filename="s{step}"),
    "one name": lambda: stock.ModelCheckpoint(monitor="val/loss", mode="max", filename="worst"),
    "early": lambda: stock.EarlyStopping("val/loss", min_delta=0.02, patience=2),
    "rates": stock.LearningRateMonitor,
    "jitters": variety.Jitters,
    "fades": variety.Fades,
    "ema": lambda: stock.EMAWeightAveraging(decay=0.7),
    "swa": lambda: stock.StochasticWeightAveraging(swa_lrs=0.01, swa_epoch_start=2),
    "accumulation": lambda: stock.GradientAccumulationScheduler({1: 2}),
    "thaws": variety.Thaws,
}


def draw(rng):
    def maybe(chance):
        return rng.random() < chance

    ranks, is_stream = rng.choice([1] * 6 + [3]), maybe(0.25)
    model = rng.choice([name for name in MODELS if not (is_stream and name == "one cycle")])
    data, workers = rng.choice(list(STREAMS if is_stream else SIZED)), rng.choice([0, 0, 0, 0, 0, 1, 2]) * (ranks == 1)
    loader = {"batch_size": 4 if ranks > 1 or is_stream else rng.choice([4, 6]), "num_workers": workers}
    loader |= {"persistent_workers": workers > 0 and maybe(0.5), "shuffle": not is_stream, "drop_last": True}
    trainer = {"max_epochs": rng.choice([2, 3]), "log_every_n_steps": rng.choice([1, 1, 3])}
    trainer |= rng.choice([{}, {}, {}, {"val_check_interval": 2}, {"check_val_every_n_epoch": 2}])
    trainer |= {"limit_train_batches": 3} if maybe(0.2) else {}
    trainer |= {"limit_val_batches": 1} if maybe(0.2) else {}
    trainer |= {"reload_dataloaders_every_n_epochs": rng.choice([1, 2])} if maybe(0.15) else {}
    names = ["best", "by step", "one name", "early", "rates"]
    if model != "by hand":
        trainer |= {"accumulate_grad_batches": rng.choice([1, 1, 2, 3]), "gradient_clip_val": rng.choice([None, 0.5])}
        trainer["precision"] = rng.choice(["32-true"] * 4 + ["bf16-mixed", "64-true"])
        names += ["jitters"] + ["accumulation"] * (trainer["accumulate_grad_batches"] == 1 and model != "one cycle")
        names += [rng.choice(["ema"] + ["swa"] * (not is_stream) + ["thaws"] * (model in ("plain", "counts")))]
    if model == "plateau":  # It reads the validation's score after every epoch.
        trainer.pop("check_val_every_n_epoch", None)
    callbacks = rng.sample(names, rng.randrange(4)) + ["fades"] * (data == "fading")
    if ranks > 1:  # Each rank would go by its own score.
        model, callbacks = model.replace("plateau", "plain"), [each for each in callbacks if each != "early"]
    is_plain = model != "one cycle" and not {"swa", "thaws"} & set(callbacks)
    trainer |= {"max_epochs": -1, "max_steps": rng.randrange(5, 14)} if is_plain and maybe(0.2) else {}
    afterwards = rng.choice([None] * 3 + ["validate", "new model"] + ["same trainer", "new trainer"] * is_plain)
    saving = {"every_steps": rng.choice([0, 1, 2, 3]), "background": maybe(0.6)}
    recipe = {"seed": rng.randrange(100), "model": model, "data": data, "loader": loader, "trainer": trainer}
    return recipe | {"callbacks": callbacks, "afterwards": afterwards, "ranks": ranks, "saving": saving}


def seeded(data):
    """A script's generators are its own business, and one with no seed would never give the same run twice."""
    if hasattr(data, "own"):
        data.own = np.random.default_rng(0)
    return data


class Data(pl.LightningDataModule):
    def __init__(self, recipe):
        super().__init__()
        self.settings, self.train = recipe["loader"], seeded((SIZED | STREAMS)[recipe["data"]]())

    def train_dataloader(self):
        return DataLoader(self.train, **self.settings)

    def val_dataloader(self):
        return DataLoader(seeded(zoo.Augmented(12)), **self.settings | {"shuffle": False, "batch_size": 2})


def main(recipe):
    def new_trainer():
        callbacks = [*(CALLBACKS[name]() for name in recipe["callbacks"]), variety.Crash()]
        quiet = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
        ranks = {"devices": recipe["ranks"], "strategy": "ddp"} if recipe["ranks"] > 1 else {}
        logger = CSVLogger("logs", flush_logs_every_n_steps=4)
        return pl.Trainer(callbacks=callbacks, logger=logger, **quiet, **ranks, **recipe["trainer"])

    pl.seed_everything(recipe["seed"], verbose=False)
    models, data, trainer = [MODELS[recipe["model"]]()], Data(recipe), new_trainer()
    trainer.fit(models[0], data)
    if afterwards := recipe["afterwards"]:
        trainer.validate(models[0], data, verbose=False)
    if afterwards == "same trainer":
        limit = (
            (trainer.fit_loop.epoch_loop, "max_steps") if trainer.max_steps > 0 else (trainer.fit_loop, "max_epochs")
        )
        setattr(*limit, getattr(*limit) + 2)
    if afterwards == "new model":
        models.append(MODELS[recipe["model"]]())
    if afterwards not in (None, "validate"):
        trainer = trainer if afterwards == "same trainer" else new_trainer()
        trainer.fit(models[-1], data)
    ending = {"weights": [each.state_dict() for each in models], "steps": trainer.global_step, "next": torch.rand(1)}
    torch.save(ending, f"ending{trainer.global_rank}.pt")
    Path(f"hooks{trainer.global_rank}").write_text(str(variety.Crash.seen))


def check_same(folder, other, ranks):
    """The weights on each rank, the logs, and the names and weights of the ModelCheckpoints' files."""
    for name in (f"ending{rank}.pt" for rank in range(ranks)):
        assert_identical(torch.load(folder / name), torch.load(other / name))
    files, expected = (sorted(str(x.relative_to(each)) for x in (each / "logs").rglob("*")) for each in (folder, other))
    assert files == expected, f"\n{files}\n{expected}"
    for name in files:
        if name.endswith(".csv"):
            rows, others = ((each / name).read_text() for each in (folder, other))
            assert rows == others, f"\n{rows}\n{others}"
        elif name.endswith(".ckpt"):
            found, wanted = (torch.load(each / name, weights_only=False)["state_dict"] for each in (folder, other))
            assert_identical(found, wanted)


if __name__ == "__main__":
    main(json.loads(os.environ["RECIPE"]))
