"""python run.py [SECTION...]. docs/performance.md has the method and the figures."""

import json
import os
import statistics
import subprocess
import sys
import sysconfig
import time
import tracemalloc
import types
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import peers
import torch
from accounting import accounting, causes
from attached import scripts
from buckets import bucket, upload_memory
from elastic import elastic
from harness import alternate, table, timed
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO
from long_run import long_run
from many_plugins import plugins
from many_runs import listing, sweep
from many_sets import many_sets
from restarts import restarts
from sharding import sharding
from torch.utils.data import DataLoader, TensorDataset
from wide import wide

from trainrig import Engine

HERE = Path(__file__).resolve().parent
EPOCHS, STEPS = 200, 200 * 29
STOCK = "stock Lightning"


def steps():
    data = peers.digits()
    others = {
        "plain loop": peers.plain_loop,
        "Ignite": peers.ignite,
        "Accelerate": peers.accelerate,
        STOCK: peers.lightning,
    }
    for title, tuned in (
        ("MLP on digits, each with its defaults", False),
        ("The same, with every peer tuned by hand", True),
    ):
        work = {name: partial(each, data, EPOCHS, tuned) for name, each in others.items()}
        work["trainrig"] = partial(peers.trainrig, data, EPOCHS)
        seconds = alternate({name: timed(each) for name, each in work.items()}, rounds=5)
        table(title, seconds, "µs a step", 1e6 / STEPS, ["plain loop", STOCK])


def datasets():
    for workers in (0, 2):
        for kind in (peers.Rows, peers.NoisyRows):
            data, epochs = kind(peers.digits()), EPOCHS // 4
            work = {
                "plain loop": partial(peers.plain_loop, data, epochs, workers=workers),
                "trainrig": partial(peers.trainrig, data, epochs, f"data.num_workers={workers}"),
            }
            seconds = alternate({name: timed(each) for name, each in work.items()}, rounds=5)
            table(f"A Dataset: {kind.__name__}, {workers} workers", seconds, "µs a step", 4e6 / STEPS, ["plain loop"])


def module():
    data, epochs = peers.Rows(peers.digits()), EPOCHS // 2
    work = {
        STOCK: lambda: peers.lightning(data, epochs),
        "trainrig": lambda: peers.trainrig_module(peers.Module(data), epochs),
    }
    seconds = alternate({name: timed(each) for name, each in work.items()}, rounds=5)
    table("An unchanged LightningModule with its own DataLoader", seconds, "µs a step", 2e6 / STEPS, [STOCK])


def short_epochs():
    """With no bar and nothing logged, which would cost the stock Trainer more than they cost us."""
    data = TensorDataset(*peers.digits()[: 2 * peers.BATCH])
    work = {
        STOCK: lambda: L.Trainer(max_epochs=200, accelerator="cpu", enable_progress_bar=False).fit(peers.Silent(data)),
        "trainrig": lambda: peers.trainrig_module(peers.Silent(data), 200, "trainer.enable_progress_bar=false"),
    }
    seconds = alternate({name: timed(each) for name, each in work.items()}, rounds=7)
    table("200 epochs of 2 steps", seconds, "s", 1, [STOCK])


class Samples(torch.utils.data.Dataset):
    def __init__(self, count):
        self.rows = [SimpleNamespace(file=f"{index}.png", label=index % 10) for index in range(count)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index].label


class Heavy(L.LightningModule):
    """Has 1 GB of weights. Each step takes as long as a write, so that a save never waits for the one before."""

    def __init__(self, samples=1):
        super().__init__()
        self.samples = Samples(samples)
        self.weights = torch.nn.ParameterList(torch.randn(25_000_000) for _ in range(10)).requires_grad_(False)
        self.trained, self.marks = torch.nn.Parameter(torch.zeros(1)), []

    def training_step(self, batch):
        start = time.perf_counter()
        time.sleep(6)
        self.marks.append((start, time.perf_counter()))
        return self.trained.sum()

    def configure_optimizers(self):
        return torch.optim.SGD([self.trained])

    def train_dataloader(self):
        return DataLoader(self.samples, sampler=[0])

    def pause(self):
        return statistics.median([after[0] - before[1] for before, after in pairwise(self.marks)][1:])


def checkpoint():
    def stock(**arguments):
        L.Trainer(max_epochs=4, accelerator="cpu", **arguments).fit(heavy := Heavy())
        return heavy.pause()

    def ours():
        Engine.from_config({"model": (heavy := Heavy()), "max_epochs": 4, "accelerator": "cpu"}).train()
        return heavy.pause()

    contenders = {
        STOCK: stock,
        "with AsyncCheckpointIO": lambda: stock(plugins=[AsyncCheckpointIO()]),
        "trainrig": ours,
    }
    table("Pause for a 1 GB checkpoint, from the second on", alternate(contenders, 3, False), "ms", 1e3, [STOCK])


def pause_in_bucket():
    def ours(work_dir):
        settings = {"model": (heavy := Heavy()), "max_epochs": 4, "accelerator": "cpu", "work_dir": work_dir}
        Engine.from_config(settings).train()
        return heavy.pause()

    def in_bucket():
        with bucket() as url:
            return ours(url)

    contenders = {"local": lambda: ours("runs"), "in a bucket": in_bucket}
    table("Pause for a 1 GB checkpoint, by where it goes", alternate(contenders, 3, False), "ms", 1e3, ["local"])


def pause_and_data():
    def ours(samples):
        Engine.from_config({"model": (heavy := Heavy(samples)), "max_epochs": 4, "accelerator": "cpu"}).train()
        return heavy.pause()

    few, many = "50,000 objects", "500,000 objects"
    contenders = {few: lambda: ours(50_000), many: lambda: ours(500_000)}
    table("Pause for a 1 GB checkpoint, by the data set's size", alternate(contenders, 3, False), "ms", 1e3, [few])


def job(*arguments):
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
    }
    subprocess.run([sys.executable, HERE / "jobs.py", *map(str, arguments)], check=True, env=environment)
    return json.loads(Path("result.json").read_text())


def ranks():
    def a_step(name):
        result = job(name)
        return result["seconds"] / result["steps"]

    contenders = {
        "DDP by hand": partial(a_step, "ddp_by_hand"),
        "Lightning's DDP": partial(a_step, "lightning_ddp"),
        "trainrig": partial(a_step, "trainrig_ddp"),
    }
    table("Two CPU ranks", alternate(contenders, 3, False), "µs a step", 1e6, ["DDP by hand", "Lightning's DDP"])


def startup():
    cli = (
        "from lightning.pytorch.cli import LightningCLI\nfrom lightning.pytorch.demos import BoringModel\n"
        "LightningCLI(BoringModel, args=['--help'])"
    )
    commands = {"LightningCLI --help": ["-c", cli], "engine list-plugins": ["-m", "trainrig", "list-plugins"]}
    work = {
        name: timed(partial(subprocess.run, [sys.executable, *each], check=True)) for name, each in commands.items()
    }
    table("Start-up", alternate(work, 5), "s", 1, ["LightningCLI --help"])


def scaling():
    memory = {}

    def measure(name, copies, epochs):
        result = job("scaled", copies, epochs)
        memory.setdefault(name, []).append(result["memory"])
        return result["seconds"]

    sizes = {"base": (1, 100), "ten times the steps": (1, 1000), "ten times the data": (10, 100)}
    seconds = alternate({name: partial(measure, name, *size) for name, size in sizes.items()}, 3, False)
    table("Scaling: time", seconds, "s", 1, ["base"])
    table("Scaling: memory at the end", memory, "MB", 1e-6, ["base"])


def long_epoch():
    memory = {}

    def measure(name):
        result = job(name)
        memory.setdefault(name, []).append(result["memory"])
        return result["seconds"]

    seconds = alternate({name: partial(measure, name) for name in ("randperm", "epoch_start")}, 3, False)
    table("Starting an epoch of 50 million samples: time", seconds, "s", 1, ["randperm"])
    table("The same: peak memory above the imports", memory, "MB", 1e-6, ["randperm"])


def predict_with_ids():
    predict(("csv with ids and probabilities", "parquet with ids and probabilities"))


def predict(forms=("csv", "jsonl", "npy")):
    for form in forms:
        memory = {}

        def measure(name, rows, form=form, memory=memory):
            result = job("predicted", rows, *form.split(maxsplit=1))
            memory.setdefault(name, []).append(result["memory"])
            return result["seconds"]

        sizes = {"base": 100_000, "ten times the rows": 1_000_000}
        seconds = alternate({name: partial(measure, name, rows) for name, rows in sizes.items()}, 3, False)
        table(f"Predicting to .{form}: time", seconds, "s", 1, ["base"])
        table("The same: peak memory", memory, "MB", 1e-6, ["base"])


def samplers():
    from trainrig_samplers import balance, categories, classes, mini_epoch

    def makers(items):
        labels = [index % (items // 10) for index in range(items)]
        by_label, names = {label: label // 100 for label in range(items // 10)}, range(items // 10)
        return labels, {
            "balance": lambda: balance.BalanceSampler(labels, 32, 4),
            "category_balance": lambda: categories.CategoryBalanceSampler(labels, by_label, 2, 16, 4),
            "distinct_category_balance": lambda: categories.DistinctCategoryBalanceSampler(
                labels, by_label, 2, 16, 4, items // 320
            ),
            "class_balance": lambda: classes.ClassBalanceSampler(labels),
            "class_incremental": lambda: classes.ClassIncrementalSampler(
                labels, 128, names[items // 50 :], names[: items // 50]
            ),
            "mini_epoch": lambda: mini_epoch.MiniEpochSampler(labels, items // 10),
        }

    def peak(make):
        tracemalloc.start()
        list(make())
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    (_, small), (labels, large) = makers(100_000), makers(1_000_000)
    print("\n### Samplers: building one and drawing an epoch\n")
    print(
        "| | ms for 100,000 | ms for 1,000,000 | ratio | MB for 100,000 | MB for 1,000,000 | ratio |\n"
        + "|---" * 7
        + "|"
    )
    for name in small:
        pair = {size: timed(lambda make=make: list(make())) for size, make in enumerate((small[name], large[name]))}
        times, peaks = (
            [statistics.median(each) for each in alternate(pair, 5).values()],
            [peak(small[name]), peak(large[name])],
        )
        figures = [
            times[0] * 1e3,
            times[1] * 1e3,
            times[1] / times[0],
            peaks[0] / 1e6,
            peaks[1] / 1e6,
            peaks[1] / peaks[0],
        ]
        print(f"| {name} | " + " | ".join(f"{each:.3g}" if each < 1000 else f"{each:.0f}" for each in figures) + " |")

    if (spec := find_spec("oml")) is None:
        return print("\nOpen Metric Learning is not installed, so it is left out.")
    for name in (
        "oml",
        "oml.samplers",
        "oml.interfaces",
        "oml.utils",
    ):  # Their __init__ files need torchvision.
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(Path(spec.origin).parent.joinpath(*name.split(".")[1:]))]
    from oml.samplers.balance import BalanceSampler

    built = {
        "Open Metric Learning": BalanceSampler(labels, n_labels=32, n_instances=4),
        "trainrig": large["balance"](),
    }
    seconds = alternate({name: timed(partial(list, each)) for name, each in built.items()}, 3, False)
    table("An epoch of balance: 1,000,000 items, 100,000 labels", seconds, "s", 1, ["Open Metric Learning"])


def fashion():
    example = HERE.parents[1] / "docs" / "examples" / "fashion_mnist"
    sys.path.insert(0, str(example))
    from model import ConvNet, fashion_mnist

    accuracy, folder = {}, Path(os.environ["FASHION_MNIST"])

    class Classifier(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = ConvNet()

        def training_step(self, batch):
            loss = torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])
            self.log("train_loss", loss)
            return loss

        def validation_step(self, batch):
            self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

        test_step = validation_step

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 3e-3)
            cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, self.trainer.estimated_stepping_batches)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cycle, "interval": "step"}}

    def stock():
        L.seed_everything(0)
        loaders = [
            DataLoader(fashion_mnist(folder, split), 128, split == "train") for split in ("train", "val", "test")
        ]
        best = ModelCheckpoint(monitor="accuracy", mode="max")
        trainer = L.Trainer(max_epochs=5, accelerator="cpu", callbacks=[best])
        trainer.fit(Classifier(), *loaders[:2])
        accuracy[STOCK] = trainer.test(dataloaders=loaders[2], ckpt_path="best")[0]["accuracy"]

    def ours():
        run = Engine.from_config(example / "config.yaml", "accelerator=cpu").train()
        accuracy["trainrig"] = run.test()["test/accuracy"]

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    table(
        "Fashion-MNIST, five epochs",
        alternate({STOCK: timed(stock), "trainrig": timed(ours)}, 2, False),
        "s",
        1,
        [STOCK],
    )
    print(f"\nTest accuracy: {accuracy}")


SECTIONS = [steps, datasets, module, short_epochs, checkpoint, ranks, sharding, startup, scaling, long_epoch, predict]
SECTIONS += [samplers, sweep, listing, many_sets, long_run, pause_and_data, scripts, plugins]
SECTIONS += [causes, accounting, elastic, pause_in_bucket, upload_memory, restarts, predict_with_ids, wide]

if __name__ == "__main__":
    print(f"torch {torch.__version__}, Lightning {L.__version__}, {sysconfig.get_platform()}, {os.cpu_count()} cores")
    for section in [globals()[name] for name in sys.argv[1:]] or SECTIONS:
        torch.set_num_threads(1)
        section()
