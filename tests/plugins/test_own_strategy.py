"""A distributed strategy on the ddp plugin's base, its scaffold, and the check for it."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader

from ranks import on_ranks
from trainrig import ConfigError, testing
from trainrig._registry.kinds import ALL_KINDS
from trainrig_ddp.base import DataParallelStrategy


class Noting(DataParallelStrategy):
    def __init__(self):
        super().__init__()
        self.seen = []

    def exchange(self, gradients):
        self.seen.append({name: each.item() for name, each in gradients.items()})
        super().exchange(gradients)
        gradients |= {name: each * 2 for name, each in gradients.items()}


class Sums(LightningModule):
    """The gradient of each weight that a step uses is the sample. Only odd samples use `odd`."""

    def __init__(self):
        super().__init__()
        self.always, self.odd, self.never, self.thawed = (nn.Parameter(torch.zeros(1)) for _ in range(4))
        self.thawed.requires_grad_(False)
        self.rows = nn.Embedding.from_pretrained(torch.zeros(1, 1), freeze=False, sparse=True)

    def on_train_batch_start(self, *_):
        self.thawed.requires_grad_(self.global_step > 0)

    def training_step(self, batch):
        weights = self.always + self.thawed + self.rows(torch.tensor(0)) + (self.odd if batch % 2 == 1 else 0)
        return (weights * batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1)


def fit(model, samples, **options):
    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "enable_model_summary": False}
    place = {"accelerator": "cpu", "devices": 2, "strategy": Noting(), "use_distributed_sampler": False}
    trainer = Trainer(max_epochs=1, logger=False, **quiet, **place, **options)
    trainer.fit(model, DataLoader(torch.tensor(samples)[int(os.environ["RANK"])]))
    return trainer.strategy.seen, {name: each.item() for name, each in model.named_parameters()}


def test_exchange_gets_each_ranks_own_gradients_once_for_each_step():
    first, second = on_ranks(2, lambda: fit(Sums(), [[2.0, 4, 6, 10], [1.0, 3, 4, 8]], accumulate_grad_batches=2))
    assert first[0] == [{"always": 3, "odd": 0}, {"always": 8, "thawed": 8}]
    assert second[0] == [{"always": 2, "odd": 2}, {"always": 6, "thawed": 6}]
    assert first[1] == second[1] == {"always": -19, "odd": -2, "never": 0, "thawed": -14, "rows.weight": -9.5}


def test_exchange_sees_no_scale_and_no_step_that_has_overflowed_on_any_rank():
    def work():
        scaled = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
        return fit(Sums(), [[2.0, 4], [1e36, 8]], plugins=[scaled])

    first, second = on_ranks(2, work)
    assert (first[0], second[0]) == ([{"always": 4, "thawed": 4}], [{"always": 8, "thawed": 8}])
    assert first[1]["always"] == second[1]["always"] == -12


def test_manual_optimization_is_refused():
    def work():
        (model := Sums()).automatic_optimization = False
        with pytest.raises(ConfigError, match="under manual optimization"):
            fit(model, [[1.0], [1.0]])

    on_ranks(2, work)


FAULTY = """
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from trainrig_ddp.base import DataParallelStrategy

class Apart(DDPStrategy):
    def configure_ddp(self):
        pass

class Deaf(DataParallelStrategy):
    def exchange(self, gradients):
        for each in gradients.values():
            dist.broadcast(each, 0)

class Forgetful(DataParallelStrategy):
    steps = 0
    def exchange(self, gradients):
        self.steps += 1
        super().exchange({name: each.mul_(self.steps) for name, each in gradients.items()})
"""


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("Apart", "the ranks' .* differ"), ("Deaf", "last rank's data"), ("Forgetful", "differs after a resume")],
)
def test_the_check_finds_a_faulty_strategy(name, complaint):
    Path("faulty.py").write_text(FAULTY)
    with pytest.raises(AssertionError, match=complaint):
        testing.check_strategy(f"{Path('faulty.py').absolute()}:{name}")


def test_one_new_plugin_gives_every_kind_and_its_distributed_strategy_passes_its_tests(engine, monkeypatch):
    kinds = [each.replace("strategy", "distributed") for each in ALL_KINDS]
    assert engine("new-plugin", "many", *(f"--kind={kind}" for kind in kinds)).status == 0
    subprocess.run(
        [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select=F", "many"], check=True
    )
    assert "trainrig-ddp" in Path("many/pyproject.toml").read_text()
    (info := Path("many/trainrig_many-0.1.0.dist-info")).mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: trainrig-many\nVersion: 0.1.0\n")
    (info / "entry_points.txt").write_text("[trainrig]\nmany = trainrig_many\n")
    monkeypatch.syspath_prepend(Path("many").absolute())
    monkeypatch.setenv("PYTHONPATH", str(Path("many").absolute()))
    try:
        for kind in ALL_KINDS:
            assert (done := engine("describe", "many", "--kind", kind)).status == 0, done.err
        for name, test in runpy.run_path("many/tests/test_trainrig_many_distributed.py").items():
            if name.startswith("test_"):
                test()
    finally:
        for name in [name for name in sys.modules if name.startswith("trainrig_many")]:
            del sys.modules[name]
