"""`engine control` and `Run.request`. The expected values are those of the same run, left alone."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, Dataset, IterableDataset

import trainrig
import zoo as models
from ranks import on_ranks
from support import ENGINE, LIT, PLAIN, assert_identical, checkpoint, record, train, wait_until, weights, zoo
from trainrig import ConfigError, Interrupted, Run, RunFailed
from trainrig._folder import requests

pytestmark = pytest.mark.filterwarnings("ignore")
PLAN = {}
"""By step, the words of each request. They are not in the callback, whose state a run would save."""
ANSWERS = []


@pytest.fixture(autouse=True)
def _quick_and_afresh(monkeypatch):
    monkeypatch.setattr(requests, "_POLL_SECONDS", 0.01)
    PLAN.clear()
    ANSWERS.clear()


class Asking(Callback):
    """Asks from other threads, and holds the step up until the run has taken the requests from its folder."""

    def on_train_batch_end(self, trainer, *_):
        for action, *steps in map(str.split, PLAN.pop(trainer.global_step, ()) if trainer.is_global_zero else ()):
            (run,) = (each for each in Run.find("runs") if each.status == "running")
            folder, pool = run.folder / "requests", ThreadPoolExecutor(1)
            os.utime(folder, ns=(0, 0))
            ANSWERS.append(pool.submit(run.request, action, steps=int(steps[0]) if steps else None, timeout=100))
            pool.shutdown(wait=False)
            wait_until(lambda folder=folder: folder.stat().st_mtime_ns and not any(folder.iterdir()))


def answers():
    return [each.result() for each in ANSWERS]


class Drifting(Dataset):
    """Each sample depends on how many have been loaded before it, here or in this worker."""

    def __init__(self, n=12):
        self.inner, self.count = models.Augmented(n, 1), 0
        self.inner.own = np.random.default_rng(0)

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        self.count += 1
        x, y = self.inner[index]
        return x + self.count / 100, y


class Touchy(models.Lit):
    """Its validation changes all that a module can reach, and its training depends on that."""

    def __init__(self, schedule="plateau"):
        super().__init__(noisy=True, schedule=schedule)
        self.seen, self.own = [], torch.Generator().manual_seed(1)

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (1 + len(self.seen) / 100 + torch.rand((), generator=self.own))

    def validation_step(self, batch, batch_idx):
        self.seen.append(torch.rand((), generator=self.own).item() + torch.rand(()).item())
        self.train_accuracy.update(self(batch[0]), batch[1])
        super().validation_step(batch, batch_idx)

    def on_validation_epoch_end(self):
        self.epochs_seen += 10
        self.net.head.weight.data.mul_(0.99)
        for optimizer in self.trainer.optimizers:
            optimizer.param_groups[0]["lr"] *= 0.9


def train_touchy(name, settings):
    seed_everything(0)
    callbacks = [Asking(), zoo("Scripted", values=[3, 2, 4, 1, 5, 6, 7]), "ema", ModelCheckpoint(monitor="val/loss")]
    callbacks += [{"name": "early_stopping", "args": {"monitor": "val/scripted", "mode": "min", "patience": 2}}]
    data = {"train": zoo("points"), "val": Drifting(), "batch_size": 8}
    model = Touchy("none" if "trainer" in settings else "plateau")
    return train(LIT | {"model": model, "data": data, "callbacks": callbacks, "max_epochs": 8}, settings, name)


def outcome(run):
    files = sorted(each.name for each in run.folder.rglob("*.ckpt") if not each.name.startswith("requested"))
    states = [x for key, x in checkpoint(run)["callbacks"].items() if key.startswith(("Early", "Scripted"))]
    return run.history, run.best, files, repr(states), repr(checkpoint(run)["lr_schedulers"])


@pytest.mark.parametrize(
    "settings",
    [
        {"checkpoint": {"monitor": "val/loss", "top_k": 2}},
        {"checkpoint": {"top_k": -1}, "trainer": {"check_val_every_n_epoch": 2, "num_sanity_val_steps": 0}},
    ],
    ids=["by score", "by step and before any validation"],
)
def test_a_config_trains_on_as_if_nothing_had_been_asked(settings):
    alone = train_touchy("name=alone", settings)
    PLAN.update({2: ["validate", "save", "profile 4"], 5: ["validate", "save"], 8: ["validate", "validate"]})
    asked = train_touchy("name=asked", settings)

    assert_identical(weights(asked), weights(alone))
    assert outcome(asked) == outcome(alone)
    validated, saved, profiled, _, _, one, other = answers()
    assert [each["step"] for each in answers()] == [2, 2, 6, 5, 5, 8, 8]
    assert (set(validated["metrics"]), validated["callbacks_left_out"]) == ({"val/loss", "val/accuracy"}, ["Scripted"])
    assert one == other
    assert torch.load(saved["file"])["trainrig"]["step"] == 2
    assert profiled["steps"] == 4
    assert {"data", "forward", "backward", "optimizer"} <= profiled["seconds"].keys()
    assert not (asked.folder / "requests").exists()


def test_the_metrics_are_those_that_the_saved_file_gives_and_a_branch_can_start_from_it():
    PLAN[3] = ["save", "validate"]
    run = train(PLAIN, {"callbacks": [Asking(), {"name": "ema"}]})
    saved, validated = answers()
    assert validated["metrics"] == pytest.approx(
        train(PLAIN, "name=b", "max_steps=3", {"callbacks": ["ema"]}).validate()
    )
    assert validated["metrics"] == pytest.approx(run.validate(checkpoint=saved["file"]))
    branch = trainrig.Engine.from_config(PLAIN, {"callbacks": [Asking(), {"name": "ema"}]}).train(parent=saved["file"])
    assert_identical(weights(branch), weights(run))


def script(name, workers=0, devices=1, resume=False):
    seed_everything(0)
    callbacks = [Asking(), models.Scripted([3, 2, 4, 1, 5, 6, 7]), EarlyStopping("val/scripted", patience=2)]
    callbacks += [ModelCheckpoint(f"{name}-files", monitor="val/loss", save_top_k=2)]
    trainer = Trainer(
        accelerator="cpu",
        devices=devices,
        max_epochs=4,
        callbacks=callbacks,
        logger=CSVLogger(f"{name}-logs", version=0),
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    if name != "stock":
        trainrig.attach(trainer, name=name, resume=resume)
    val = DataLoader(Drifting(), 8, shuffle=True, num_workers=workers, persistent_workers=bool(workers))
    trainer.fit(
        model := Touchy("plateau" if devices == 1 else "none"), DataLoader(models.points(), 8, shuffle=True), val
    )
    rows = Path(f"{name}-logs/lightning_logs/version_0/metrics.csv").read_text() if trainer.is_global_zero else ""
    trainer.strategy.barrier()
    state = {key: each.tolist() for key, each in model.state_dict().items()}
    return state, model.seen, rows, sorted(os.listdir(f"{name}-files")), torch.rand(()).item()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_script_stays_the_stock_trainers_through_requests_and_a_stop(workers):
    PLAN.update({2: ["validate", "save", "profile 2"], 5: ["validate"], 7: ["profile 9"], 8: ["validate"], 9: ["stop"]})
    with pytest.raises(SystemExit) as stop:
        script("ours", workers)
    run = Run.open("runs/ours")
    assert (stop.value.code, run.status, run.record["saved_step"]) == (0, "interrupted", 9)
    assert [each["step"] for each in answers()] == [2, 2, 4, 5, 9, 8, 9]
    assert (answers()[4]["steps"], set(answers()[0]["metrics"])) == (2, {"val/loss", "val/accuracy"})
    assert script("ours", workers, resume=True) == script("stock", workers)
    assert run.record["requested_stop"] is None


def on_each_rank(kind):
    def once(name, resume=False):
        if kind == "script":
            return script(name, devices=2, resume=resume)
        model = {"model": zoo("Net", noisy=kind != "fsdp"), "data": {"val": Drifting(13)}, "callbacks": [Asking()]}
        model |= {"accumulate": 2} if kind == "elastic" else {}
        run = train(PLAIN, model, f"name={name}", f"strategy={kind}", "devices=2", "max_epochs=4", resume=resume)
        return run.history, run.status == "finished" and run.validate(checkpoint="last")

    alone = once("alone")
    PLAN.update({1: ["validate", "save"], 2: ["profile"], 4: ["validate"], 5: ["stop"]})
    try:
        once("asked")
    except Interrupted as stop:
        assert stop.code == 0
    found = answers()
    torch.distributed.barrier()
    return found, alone, once("asked", resume=True)


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "elastic", "script"])
def test_all_ranks_act_together_and_end_as_if_left_alone(kind):
    (found, *of_first), (_, *of_second) = on_ranks(2, on_each_rank, kind)
    assert [each["action"] for each in found] == ["validate", "save", "profile", "validate", "stop"]
    assert found[0]["metrics"]["val/loss"] != found[3]["metrics"]["val/loss"]
    assert found[2]["step"] == found[4]["step"] == found[4]["saved_step"]
    assert of_first[0] == of_first[1]
    assert of_second[0] == of_second[1]


def test_the_command_stops_a_run_with_status_0_and_imports_no_torch(engine, config_file):
    words = ["train", config_file, "max_epochs=100000", "--profile"]
    with subprocess.Popen([*ENGINE, *words], stdout=subprocess.PIPE, text=True) as process:
        try:
            wait_until(Path("runs/t/v0/checkpoints/last.ckpt").exists)
            assert "val/accuracy" in engine("control", "runs/t", "validate").out
            assert "forward" in engine("control", "runs/t", "profile", "--steps", 2).out
            assert Path(json.loads(engine("control", "runs/t", "save", "--json").out)["file"]).is_file()
            code = "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules))\n"
            code += "from trainrig._cli.main import main; main()"
            command = [sys.executable, "-I", "-c", code, "control", "runs/t", "stop"]
            said = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
            assert (Run.open("runs/t").status, said.split()[-1]) == ("interrupted", "False")
            assert f"Stopped at step {record(Run.open('runs/t'))['saved_step']}." in said
            assert "Where the time of stage" in process.communicate()[0]
            assert process.returncode == 0
        finally:
            process.kill()
    refused = engine("control", "runs/t", "save")
    assert (refused.status, "is not training" in refused.err) == (2, True)


@pytest.mark.parametrize("kind", ["config", "script"])
def test_a_requeue_leaves_a_stopped_run_alone_and_another_job_resumes_it(monkeypatch, kind):
    def turn(job, restarts):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)
        try:
            train(PLAIN, {"callbacks": [Asking()]}, resume=True) if kind == "config" else script("t", resume=True)
        except Interrupted as stop:
            assert stop.code == 0
        return Run.open("runs/t").status, Run.open("runs/t").record["step"]

    PLAN[3] = ["stop"]
    assert turn("7", "0") == turn("7", "1") == ("interrupted", 3)
    assert turn("8", "1")[0] == "finished"


def test_a_script_that_catches_a_stop_begins_no_further_fit():
    PLAN[3], stops = ["stop"], []
    with trainrig.enable(name="t"):
        for _ in range(2):
            trainer = Trainer(accelerator="cpu", max_epochs=1, callbacks=[Asking()], logger=False)
            try:
                trainer.fit(models.Lit(), DataLoader(models.points(), 4))
            except BaseException as error:
                stops.append((error.code, trainer.global_step))
    run = Run.open("runs/t")
    assert (stops, run.status, run.record["saved_step"]) == ([(0, 3), (0, 0)], "interrupted", 3)


class Counter:
    calls = 0

    def scale(self, module, inputs, output):
        self.calls += 1
        return output * (1 + self.calls / 100)


def test_a_validation_leaves_no_trace_in_what_forward_hooks_hold():
    def hooked(name):
        calls, seen = 0, []

        def hook(module, inputs, output):
            nonlocal calls
            calls += 1
            seen.append(calls)
            return output * (1 + calls / 100 + len(seen) / 50)

        seed_everything(0)
        model = models.Lit()
        for each in (hook, Counter().scale, partial(Counter.scale, Counter())):
            model.net.head.register_forward_hook(each)
        trainer = Trainer(accelerator="cpu", max_epochs=1, callbacks=[Asking()], logger=False)
        trainrig.attach(trainer, name=name).fit(model, DataLoader(models.points(), 4), DataLoader(models.points(), 8))
        return model.state_dict()

    alone = hooked("alone")
    PLAN[2] = ["validate"]
    assert_identical(hooked("asked"), alone)
    assert answers()[0]["metrics"]


def test_a_request_that_finds_no_fit_does_not_say_that_the_run_failed(engine, monkeypatch):
    run = train(PLAIN)
    with run.locked():
        late = engine("control", "runs/t", "save", "--timeout", 0)
    assert (late.status, "outside a fit" in late.err, "failed" in late.err) == (1, True, False)
    is_live = iter([True, False])
    monkeypatch.setattr(requests, "is_locked", lambda folder: next(is_live))
    with pytest.raises(RunFailed, match="ended before it could stop"):
        run.request("stop")


def test_a_stop_wins_over_a_signal_at_the_same_step():
    PLAN[3] = ["stop"]
    models.arm(Path("fuse"), 3, "SIGUSR1")
    assert train(PLAIN, {"callbacks": [Asking(), zoo("Fault", fuse="fuse")]}).record["requested_stop"]
    assert answers()[0]["saved_step"] == 3


def test_a_request_to_an_attempt_that_dies_is_void(tmp_path):
    sources = [PLAIN, {"callbacks": [Asking(), zoo("Fault", fuse="fuse")]}]
    PLAN[7] = ["stop"]
    models.arm(tmp_path / "fuse", 7, "raise")
    with pytest.raises(ArithmeticError):
        train(*sources)
    with pytest.raises(RunFailed, match="ended before it could stop"):
        ANSWERS.pop().result()

    folder = Run.open("runs/t").folder  # As after a kill, with a request that was never read.
    (folder / "requests").mkdir()
    (folder / ".listening").write_text("dead")
    (folder / "requests" / "a.json").write_text(json.dumps({"id": "a", "attempt": "dead", "action": "stop"}))
    PLAN[6] = ["save"]
    assert train(*sources, resume=True).status == "finished"
    assert [each["step"] for each in answers()] == [6]


class Failing(models.Lit):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        if self.global_step == 2:
            raise KeyError("boom")


class Endless(IterableDataset):
    def __init__(self):
        self.rows = (row for _ in range(99) for row in models.points())

    def __iter__(self):
        return (next(self.rows) for _ in range(8))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: LIT | {"model": Failing(noisy=True)}, "boom"),
        (lambda: PLAIN | {"data": {"train": zoo("points"), "batch_size": 8}}, "no validation data"),
        (lambda: PLAIN | {"data": PLAIN["data"] | {"val": Endless()}}, "cannot be put back"),
    ],
)
def test_a_validation_that_cannot_be_done_is_refused_and_harms_nothing(make, reason):
    runs = []
    for plan in ({}, {2: ["validate"]}):
        PLAN.update(plan)
        seed_everything(0)
        runs.append(train(make(), {"callbacks": [Asking()]}))
    with pytest.raises(RunFailed, match=reason):
        answers()
    assert runs[0].history == runs[1].history


class FailingInHook(models.Lit):
    def __init__(self, hook: str, ranks: list):
        super().__init__(noisy=True)
        self.hook, self.ranks = hook, ranks

    def fail(self, hook):
        if hook == self.hook and self.global_rank in self.ranks and not self.trainer.sanity_checking:
            assert self.trainer.is_last_batch, "boom"

    def on_validation_start(self):
        self.fail("start")

    def on_validation_end(self):
        self.fail("end")


def failing_on_ranks():
    found = []
    for hook, ranks in [("never", []), ("start", [0, 1]), ("end", [1])]:
        PLAN.update({1: ["validate"]} if ranks else {})
        model = {"model": {"name": f"{__file__}:FailingInHook", "args": {"hook": hook, "ranks": ranks}}}
        found.append(train(LIT | model, {"callbacks": [Asking()]}, "devices=2").history)
    return found, [str(each.exception()) for each in ANSWERS]


def test_ranks_that_are_still_in_step_after_a_failed_validation_train_on():
    ((alone, *asked), errors), _ = on_ranks(2, failing_on_ranks)
    assert asked == [alone, alone]
    assert ["boom" in each for each in errors] == [True, True]


def test_a_fit_that_is_not_ours_to_save_says_so():
    PLAN[1] = ["save"]
    trainer = Trainer(accelerator="cpu", max_steps=2, callbacks=[Asking()], logger=False, enable_checkpointing=False)
    trainer.callbacks.append(waiting := Callback())
    waiting.on_train_end = lambda *_: ANSWERS[0].exception()
    trainrig.attach(trainer).fit(models.Lit(), DataLoader(models.points(), 8, num_workers=1, in_order=False))
    with pytest.raises(RunFailed, match="in_order"):
        answers()


def test_requests_that_make_no_sense_are_errors():
    class Own(Callback):
        def on_train_start(self, *_):
            assert threading.current_thread() is threading.main_thread()
            with pytest.raises(ConfigError, match="would wait for itself"):
                Run.open("runs/t").request("save")
            with ThreadPoolExecutor() as pool, pytest.raises(RunFailed, match="has not answered within"):
                pool.submit(Run.open("runs/t").request, "profile", timeout=0).result()

    run = train(PLAIN, {"callbacks": [Own()]})
    for action, steps, message in [("safe", None, "'save'"), ("save", 3, "only there"), ("stop", None, "not training")]:
        with pytest.raises(ConfigError, match=message):
            run.request(action, steps=steps)


class Slow(Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        time.sleep(0.02)
        return torch.ones(6), 0


def test_the_profile_of_a_run_that_a_signal_stops_is_shown(capsys):
    models.arm(Path("fuse"), 3, signal.SIGTERM.name)
    sources = [PLAIN, {"data": {"train": Slow()}, "callbacks": [zoo("Fault", fuse="fuse")]}]
    with pytest.raises(Interrupted):
        trainrig.Engine.from_config(*sources).train(profile=True)
    assert "over 3 steps" in (out := capsys.readouterr().out)
    assert "\ndata " in out
