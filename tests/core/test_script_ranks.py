"""A script's own DDP, on three ranks. The same script under `python` alone is the reference."""

import re
import signal
import socket
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import CatMetric, MeanMetric

import trainrig
from ranked_script import EVERY_STEP, RUN, outcome, python, record, script, steps
from ranks import on_ranks


@pytest.fixture(autouse=True)
def warm(monkeypatch):
    """`engine run` then has no reason to start Python again, and stays a fork of the tests' server."""
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])


def test_lightnings_children_are_attached_and_resume_as_if_unbroken():
    for folder in ("stock", "ours"):
        script(folder, "train(devices=int(os.environ.get('DEVICES', 3)))")
    python("stock", "train.py")

    python("ours", *RUN, EVERY_STEP, "train.py", EVENTS="2:0:9", status=-signal.SIGKILL)
    resume = [*RUN, "--resume", EVERY_STEP, "train.py"]
    assert "Step 4 is saved" in python("ours", *resume, EVENTS="3:2:15", status=143)
    assert record("ours")["status"] == "interrupted"
    assert "world_size was 3, and is 2" in python("ours", *resume, DEVICES="2", status=2)
    assert python("ours", *resume, EVENTS="6:all:2", status=130).count("Step 7 is saved") == 1
    python("ours", *resume)
    assert (steps("ours", 2), record("ours")["status"]) == (5, "finished")
    assert outcome("ours") == outcome("stock")


@pytest.mark.parametrize(("strategy", "words"), [("ddp_spawn", [*RUN, "--resume", EVERY_STEP]), ("ddp_fork", [])])
def test_spawned_ranks_take_over_the_run_for_a_fit_between_two_of_the_scripts_own(strategy, words):
    lines = ["model = train('auto', 1, max_epochs=1)", f"train({strategy!r}, model=model, accumulate_grad_batches=2)"]
    for folder in ("stock", "ours"):
        script(folder, *lines, "torch.manual_seed(2); train('auto', 1, model=model, max_steps=2, val_check_interval=2)")
    python("stock", "train.py")
    attached = {} if words else {"ATTACH": ""}
    assert "Step 16 is saved" in python("ours", *words, "train.py", EVENTS="3:1:15", status=143, **attached)
    assert record("ours")["status"] == "interrupted"
    python("ours", *words, "train.py", **attached)
    assert (steps("ours", 1), [each["steps"] for each in record("ours")["stages"]]) == (4, [12, 6, 2])
    assert outcome("ours") == outcome("stock")


BY_HAND = """class Shuffler(torch.utils.data.Sampler):
        def __init__(self):
            self.order, self.own = list(range(36)), random.Random(0)
        def __len__(self):
            return 36
        def __iter__(self):
            self.own.shuffle(self.order)
            return iter(self.order)
    class ByHand(Net):
        def training_step(self, batch):
            super().training_step(batch).backward()
            self.optimizers().step(), self.optimizers().zero_grad()
    plain = DataLoader
    DataLoader = lambda data, size, shuffle=False: plain(data, size, sampler=Shuffler() if shuffle else None)
    (model := ByHand()).automatic_optimization = False
    train(model=model)"""


def test_a_plain_backward_and_a_sampler_within_lightnings_wrapper_resume_with_equal_ranks():
    words = [*RUN, "--resume", EVERY_STEP, "train.py"]
    for folder in ("unbroken", "broken"):
        script(folder, BY_HAND)
    python("unbroken", *words)
    python("broken", *words, EVENTS="5:all:15", status=143)
    python("broken", *words)
    assert outcome("broken") == outcome("unbroken")
    assert len({str(state["head.weight"]) for state, *_ in outcome("broken")[0]}) == 1


def test_sigterm_in_an_evaluation_after_the_fit_ends_the_ranks():
    signalling = "model.on_validation_batch_start = lambda *_: event('validation', model.global_rank)"
    script(
        "ours", "model = train(max_epochs=1)", signalling, "model.trainer.validate(model, DataLoader(torch.ones(9, 5)))"
    )
    python("ours", *RUN, "train.py", EVENTS="validation:0:15", status=143)
    assert record("ours")["status"] == "interrupted"


def test_a_finished_fit_gives_each_rank_its_own_buffers_again():
    script("ours", "train(max_steps=6, limit_val_batches=0, callbacks=[])")
    Path("ours/train.py").write_text(Path("ours/train.py").read_text().replace('metrics["score"]', 'metrics["loss"]'))
    python("ours", *RUN, "train.py")
    first = outcome("ours")
    assert first[0][0][0]["body.1.running_mean"] != first[0][1][0]["body.1.running_mean"]
    python("ours", *RUN, "--resume", "train.py")
    assert outcome("ours") == first


def test_torchrun_restarts_killed_ranks_that_then_end_as_if_unbroken():
    for folder in ("stock", "ours"):
        script(
            folder, "os.environ['EVENTS'] = os.getenv('IN' + os.environ['TORCHELASTIC_RESTART_COUNT'], '')", "train()"
        )

    def torchrun(folder, *words, **more):
        with socket.create_server(("127.0.0.1", 0)) as free:
            place = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
        return python(folder, "-m", "torch.distributed.run", "--nproc-per-node=3", *place, *words, **more)

    torchrun("stock", "train.py")
    resume = [*RUN, "--resume", EVERY_STEP, "train.py"]
    assert torchrun("ours", *resume, IN0="2:1:15", status=1).count("Step 3 is saved") == 1
    assert record("ours")["status"] == "interrupted"
    said = torchrun("ours", "--max-restarts=1", *resume, IN0="6:2:9")
    assert re.findall(r"Resuming .* from step (\d+)", said) == ["3", "6"]
    assert outcome("ours") == outcome("stock")


@pytest.mark.parametrize(
    ("words", "variables", "requeues", "files"),
    [([], {}, 1, 1), (["--resume"], {}, 1, 0), (["--resume"], {"TRAINRIG_JOB_REQUEUES": "1"}, 0, 0)],
    ids=["as stock", "resuming", "submitted"],
)
def test_lightnings_requeue_follows_our_save_unless_the_job_requeues_itself(words, variables, requeues, files):
    script("ours", "train('auto', 1)")
    Path("ours/scontrol").write_text('#!/bin/sh\necho "scontrol $*" >&2')
    Path("ours/scontrol").chmod(0o755)
    if variables:  # Another run has left it.
        Path("ours/hpc_ckpt_7.ckpt").write_text("It would be loaded.")
    job = {"SLURM_JOB_ID": "5", "SLURM_NTASKS": "1", "PATH": str(Path("ours").absolute()), **variables}
    job |= dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"), "0")
    said = python("ours", *RUN, *words, "train.py", EVENTS="2:0:10", status=138, **job)
    assert (said.count("scontrol requeue 5"), len(list(Path("ours").glob("hpc_ckpt_1*")))) == (requeues, files)
    assert (record("ours")["status"], record("ours")["saved_step"]) == ("interrupted", 3)


class Scores(LightningModule):
    """It evaluates the numbers 10, 11 and so on, and trains a layer that it thaws."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(1, 1).requires_grad_(False), nn.Linear(1, 1)
        self.mean, self.all, self.outputs = MeanMetric(), CatMetric(), []

    def on_train_start(self):
        self.requires_grad_(True)

    def training_step(self, batch):
        return self.second(self.first(batch[:, None])).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.001)

    def validation_step(self, batch):
        self.log("mean", batch.mean(), sync_dist=True, on_step=True, on_epoch=True)
        self.log("sum", batch.sum(), sync_dist=True, reduce_fx="sum")
        self.mean.update(batch), self.all.update(batch), self.outputs.append(batch)
        self.log("metric", self.mean)

    def on_validation_epoch_end(self):
        self.log("listed", torch.cat(self.outputs).mean(), sync_dist=True)
        self.log("joined", self.all.compute().mean())
        self.outputs.clear(), self.all.reset()

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end


class Gathering(Scores):
    def on_test_epoch_end(self):
        self.log("gathered", everyones(self, torch.cat(self.outputs)).mean())


def everyones(module, values):
    return module.all_gather(values)


class Hiding(Scores):
    def on_test_epoch_end(self):
        getattr(self, "all_gather")(torch.cat(self.outputs))  # noqa: B009


class Drifting(Scores):
    def on_train_batch_end(self, *_):
        self.second.bias.data += self.global_rank


def numbers(count, batch_size):
    return DataLoader(torch.arange(10.0, 10 + count), batch_size)


def ddp_trainer(**options):
    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "enable_model_summary": False}
    return Trainer(accelerator="cpu", strategy="ddp", devices=3, max_epochs=1, logger=False, **quiet, **options)


def test_an_evaluation_counts_no_padding_unless_the_module_gathers_by_itself():
    def work():
        trainer = trainrig.attach(ddp_trainer())
        trainer.fit(Scores(), numbers(6, 1), numbers(7, 2))
        found = {(7, "fit"): {name: each.item() for name, each in trainer.callback_metrics.items()}}
        for count, batch_size in [(7, 1), (7, 3), (11, 3), (2, 2), (9, 2)]:
            (found[count, batch_size],) = trainer.test(Scores(), numbers(count, batch_size), verbose=False)
        gathered = trainer.test(Gathering(), numbers(7, 2), verbose=False)
        assert gathered == ddp_trainer().test(Gathering(), numbers(7, 2), verbose=False)
        with pytest.raises(trainrig.RunFailed, match="gather tensors of different shapes"):
            trainer.test(Hiding(), numbers(7, 3))
        return found

    for found in on_ranks(3, work):
        for (count, _), scores in found.items():
            mean = 10 + (count - 1) / 2
            expected = dict.fromkeys(("mean_epoch", "metric", "listed", "joined"), mean) | {"sum": mean * count}
            assert {name: scores[name] for name in expected} == pytest.approx(expected)


def test_a_thawed_layer_stays_equal_on_all_ranks_and_any_other_drift_stops_the_run():
    def work():
        torch.manual_seed(0)
        trainrig.attach(ddp_trainer()).fit(model := Scores(), numbers(3, 1))
        with pytest.raises(trainrig.RunFailed, match=r"weights differ at step 1: second\.bias"):
            trainrig.attach(ddp_trainer(), name="drifting").fit(Drifting(), numbers(3, 1))
        return model.first.weight.item()

    torch.manual_seed(0)
    model = Scores().requires_grad_(True)
    model.training_step(torch.arange(10.0, 13)).backward()
    model.configure_optimizers().step()
    assert on_ranks(3, work) == pytest.approx([model.first.weight.item()] * 3)
