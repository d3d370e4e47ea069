"""`engine train --from`."""

import shutil

import lightning.pytorch as pl
import pytest
import torch
from torch.nn import functional as F

import zoo as models
from resuming import interrupted
from support import LIT, PLAIN, REPO, assert_identical, checkpoint, record, series, train, weights, zoo
from trainrig import ConfigError, Engine, Run

NOISY = {"model": zoo("Net", noisy=True), "data": {"train": zoo("Augmented")}, "optimizer": {"name": "adamw"}}
BEST = {"checkpoint": {"monitor": "val/loss"}}
STAGES = {"stages": [{"name": "a", "freeze": ["backbone.*"]}, {"name": "b", "start_from": "best"}]}


def branch(parent, *sources, resume=False):
    return Engine.from_config(*sources).train(resume, parent=getattr(parent, "folder", parent))


def stopped(tmp_path, *sources, batch=7, callbacks=()):
    sources = interrupted(tmp_path, *sources, batch=batch, callbacks=callbacks)
    return Run.open("runs/t"), sources


def rates(parent, *sources):
    recorder = models.Recorder()
    added = {"callbacks": [recorder]}
    branch(parent, *sources, added) if parent else train(*sources, added)
    return [each[0] for each in recorder.rates]


def contents(folder):
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    ("sources", "callbacks", "batch"),
    [
        ((PLAIN, NOISY, BEST, {"schedulers": ["cosine_annealing"], "accumulate": 2}), ["ema"], 7),
        ((PLAIN, NOISY, BEST, STAGES), [], 5),
        ((PLAIN, NOISY, BEST, STAGES), [], 13),
        ((LIT, {"model": zoo("Lit", noisy=True, schedule="one_cycle")}), [], 3),
        (({**LIT, "model": zoo("Gan"), "data": None},), [], 7),
    ],
)
def test_with_no_change_a_branch_ends_as_its_parent_does(tmp_path, sources, callbacks, batch):
    parent, sources = stopped(tmp_path, *sources, batch=batch, callbacks=callbacks)
    before, step = contents(parent.folder), parent.record["step"]
    child = branch(parent, *sources)
    assert contents(parent.folder) == before
    assert child.record["parent"] == {
        "folder": str(parent.folder),
        "id": parent.record["id"],
        "checkpoint": str(parent.folder / "checkpoints" / "last.ckpt"),
        "step": step,
    }
    whole = train(*sources)
    assert_identical(weights(child), weights(whole))
    assert (child.history, child.best) == (whole.history, whole.best)
    if whole.best:
        assert_identical(weights(child, "best"), weights(whole, "best"))


def test_a_new_rate_and_clipping_apply_to_the_parents_momentum():
    start = [PLAIN, "data.shuffle=false", "optimizer.args.momentum=0.9"]
    parent = train(*start, "max_epochs=1")
    child = branch(parent, *start, "optimizer.args.lr=0.01", "trainer.gradient_clip_val=0.1")

    net = models.Net()
    net.load_state_dict({key.removeprefix("model."): value for key, value in weights(parent).items()})
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
    optimizer.load_state_dict(checkpoint(parent)["optimizer_states"][0])
    optimizer.param_groups[0]["lr"] = 0.01
    for x, y in torch.utils.data.DataLoader(models.points(), 8):
        optimizer.zero_grad()
        F.cross_entropy(net(x), y).backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 0.1)
        optimizer.step()
    assert_identical(child.load_model().state_dict(), net.state_dict())


@pytest.mark.parametrize(
    ("sources", "change"),
    [
        ((LIT,), "model.args.lr=0.001"),
        ((LIT, "model.args.schedule=one_cycle"), "model.args.lr=0.001"),
        ((LIT, "model.args.schedule=one_cycle"), "max_epochs=3"),
        ((LIT,), "model.args.schedule=one_cycle"),
        ((PLAIN, "schedulers=[{name: cosine_annealing, interval: step}]"), "optimizer.args.lr=0.5"),
        ((PLAIN, "schedulers=[{name: cosine_annealing, interval: step}]"), "schedulers=[]"),
        ((PLAIN,), "schedulers=[{name: cosine_annealing, interval: step}]"),
        ((PLAIN,), "optimizer={name: adam, args: {lr: 0.002}}"),
    ],
)
def test_the_rates_go_on_as_in_a_run_that_always_had_the_change(tmp_path, sources, change):
    parent, _ = stopped(tmp_path, *sources)
    assert rates(parent, *sources, change) == pytest.approx(rates(None, *sources, change)[7:])


def test_the_command_takes_the_parents_config_and_says_what_it_kept(engine, tmp_path):
    parent, _ = stopped(tmp_path, PLAIN, BEST, callbacks=["ema"])
    done = engine("train", "--from", "runs/t", "data.batch_size=4", "callbacks=[]", "optimizer.args.lr=0.01")
    assert done.status == 0
    kept, reset = (next(line for line in done.out.splitlines() if word in line) for word in ("kept:", "reset:"))
    assert "the weights" in kept
    assert "the optimizer's state" in kept
    assert "epoch 2 begins again" in reset
    assert "Ema" in reset
    assert "0.01, where the parent had 0.1" in done.out
    child = Run.open("runs/t")
    assert (child.folder.name, child.record["step"]) == ("v1", 7 + 10)
    assert series(child, "train/loss")[:7] == series(parent, "train/loss")


PRUNING = {
    "name": "lightning.pytorch.callbacks:ModelPruning",
    "args": {"pruning_fn": "l1_unstructured", "use_lottery_ticket_hypothesis": False, "make_pruning_permanent": False},
}


@pytest.mark.parametrize("others", [[], [PRUNING]])
def test_dropping_an_average_goes_on_from_the_trained_weights(others):
    parent = train(PLAIN, {"callbacks": ["ema", *others]}, "max_epochs=1")
    without = [PLAIN, {"callbacks": others}]
    assert_identical(weights(branch(parent, *without)), weights(train(*without)))


@pytest.mark.parametrize(("batch", "how"), [(1, "raise"), (4, "SIGTERM")])
def test_a_branch_resumes_exactly_and_needs_no_parent_for_it(tmp_path, batch, how):
    parent, sources = stopped(tmp_path, PLAIN, NOISY, "schedulers=[cosine_annealing]")
    sources += ["optimizer.args.lr=0.02", "max_epochs=3"]
    whole = branch(parent, *sources)
    models.arm(tmp_path / "fuse", batch, how)
    with pytest.raises(BaseException, match=r"planned fault|SIGTERM"):
        branch(parent, *sources)
    shutil.rmtree(parent.folder)
    resumed = branch(parent, *sources, resume=True)
    assert resumed.folder.name == "v2"
    assert_identical(weights(resumed), weights(whole))
    assert resumed.history == whole.history


def test_an_earlier_checkpoint_branches_at_its_own_step():
    parent = train(
        PLAIN,
        BEST,
        "max_epochs=3",
        {"callbacks": [zoo("Scripted", values=[1, 2, 3])]},
        "checkpoint={monitor: val/scripted, mode: min}",
        "checkpoint.mode=min",
    )
    child = branch(parent.folder / "checkpoints" / "best.ckpt", parent.folder / "config.yaml")
    assert child.record["parent"]["step"] == 5
    assert child.history == parent.history
    assert_identical(weights(child), weights(parent))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (["optimizer.args.lr=0.5"], "no steps left"),
        (["model.args.hidden=5", "max_epochs=3"], "does not fit the model"),
        (["start_from=runs/t/v0", "max_epochs=3"], "Remove one of the two"),
    ],
)
def test_a_change_that_makes_no_sense_is_refused_and_leaves_no_run(changes, words):
    parent = train(PLAIN)
    with pytest.raises(ConfigError, match=words):
        branch(parent, PLAIN, *changes)
    assert [run.folder for run in Run.find()] == [parent.folder]


def test_start_from_takes_the_best_weights_of_a_run_and_stays_with_that_version(tmp_path):
    scripted = {"callbacks": [zoo("Scripted", values=[1, 2])], "checkpoint": {"monitor": "val/scripted", "mode": "min"}}
    first = train(PLAIN, scripted, "name=first")
    from_file = train(PLAIN, f"start_from={first.folder}/checkpoints/best.ckpt", "name=other")
    sources = interrupted(tmp_path, PLAIN, "start_from=runs/first", batch=1, how="raise")
    train(PLAIN, "name=first", "seed=9")
    resumed = train(*sources, resume=True)
    assert resumed.config["start_from"] == str(first.folder)
    assert_identical(weights(resumed), weights(from_file))
    assert record(resumed)["parent"] is None


def test_a_run_of_the_first_release_branches(tmp_path):
    shutil.copytree(REPO / "tests/fixtures/format-1", tmp_path, dirs_exist_ok=True)
    child = branch("runs/fixture/v0", "config.yaml")
    assert_identical(weights(child), weights(train("config.yaml", "version=v0", resume=True)))


def test_two_ranks_branch_exactly():
    sources = PLAIN, NOISY, "devices=2", "checkpoint.every_steps=2", "checkpoint.top_k=-1"
    parent = train(*sources)
    child = branch(next(parent.folder.glob("checkpoints/main-*4.ckpt")), *sources)
    assert child.record["parent"]["step"] == 4
    assert_identical(weights(child), weights(parent))


@pytest.mark.parametrize("change", ["data.module.args.batch_size=20", "data.module.args.batch_size=2", "seed=5"])
def test_a_modules_own_cycle_ends_with_the_branch_also_after_a_resume(tmp_path, change):
    parent, sources = stopped(tmp_path, LIT, "model.args.schedule=one_cycle", "max_epochs=3")
    whole = branch(parent, *sources, change)
    assert checkpoint(whole)["lr_schedulers"][0]["total_steps"] == whole.record["step"]
    models.arm(tmp_path / "fuse", 2, "SIGTERM")
    with pytest.raises(BaseException, match="SIGTERM"):
        branch(parent, *sources, change)
    assert_identical(weights(branch(parent, *sources, change, resume=True)), weights(whole))


def test_a_plateau_does_not_compare_a_new_loss_with_the_old():
    sources = PLAIN, {"schedulers": [{"name": "reduce_on_plateau", "args": {"patience": 0}}]}, "optimizer.args.lr=0.01"
    parent = train(*sources)
    child = Engine.from_config(*sources, "loss.args.reduction=sum", "max_epochs=4").train(parent=parent)
    losses = series(child, "val/loss")
    assert losses[1] < losses[3] < losses[2]
    assert set(series(child, "lr")) == {0.01}


def test_a_new_argument_reaches_the_function_of_a_lambda_schedule(tmp_path):
    (tmp_path / "decaying.py").write_text(
        "import torch\nfrom zoo import Lit\n"
        "class Decaying(Lit):\n"
        "    def __init__(self, gamma):\n        super().__init__()\n        self.gamma = gamma\n"
        "    def configure_optimizers(self):\n        sgd = torch.optim.SGD(self.parameters(), 1.0)\n"
        "        return [sgd], [torch.optim.lr_scheduler.LambdaLR(sgd, lambda epoch: self.gamma**epoch)]\n"
    )
    sources = LIT, {"model": {"name": "decaying.py:Decaying", "args": {"gamma": 0.5}}}
    parent, _ = stopped(tmp_path, *sources)
    assert rates(parent, *sources, "model.args.gamma=0.25") == [0.25] * 3


def test_swa_can_join_in_the_middle_of_an_epoch(tmp_path):
    parent, _ = stopped(tmp_path, PLAIN, "max_epochs=3")
    swa = {"name": "StochasticWeightAveraging", "args": {"swa_lrs": 0.05, "swa_epoch_start": 2}}
    child = branch(parent, PLAIN, "max_epochs=3", {"callbacks": [swa]})
    assert checkpoint(child)["callbacks"]["StochasticWeightAveraging"]["n_averaged"] == 2


class Count(pl.Callback):
    def __init__(self, by):
        self.by, self.total = by, 0

    def on_train_batch_start(self, trainer, module, *_):
        self.total += self.by
        module.log(f"total{self.by}", float(self.total))


@pytest.mark.parametrize("is_live", [False, True])
def test_callbacks_of_one_class_keep_their_own_attributes_wherever_a_branch_puts_them(is_live):
    def counting(*steps):
        return {"callbacks": [Count(by) if is_live else {"name": Count, "args": {"by": by}} for by in steps]}

    parent = train(PLAIN, counting(1, 100), "max_epochs=1")
    for steps in [(100,), (100, 1), (7, 1, 100)]:
        child = branch(parent, PLAIN, counting(*steps))
        assert [series(child, f"total{by}")[-1] for by in steps] == [by * (5 if by == 7 else 10) for by in steps]
    twice = branch(parent, PLAIN, counting(1, 100, 1))  # The last one logs last.
    assert series(twice, "total1")[-1] == 5
