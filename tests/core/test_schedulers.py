import math

import lightning.pytorch as pl
import pytest
import torch
from torch.optim import lr_scheduler as torchs

import zoo as models
from resuming import interrupted
from support import LIT, PLAIN, ZOO, checkpoint, series, train, zoo
from trainrig import ConfigError, Interrupted

# 5 batches in windows of 2: 3 steps an epoch, 12 in all.
BASE = [PLAIN, {"accumulate": 2, "max_epochs": 4, "optimizer": {"args": {"lr": 0.1, "momentum": 0.9}}}]
HALVING = {"lr_lambda": {"ref": f"{ZOO}:halving"}}


def rates(*schedulers, **settings):
    return series(train(*BASE, {"schedulers": list(schedulers)}, settings), "lr")


def torchs_trace(make, interval):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1, 0.9)
    scheduler, trace = make(optimizer), []
    for step in range(1, 13):
        trace.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if interval == "step" or step % 3 == 0:
            scheduler.step()
    return trace


@pytest.mark.parametrize(
    ("name", "args", "interval", "make"),
    [
        ("step", {"step_size": 2}, "epoch", lambda o: torchs.StepLR(o, 2)),
        ("multi_step", {"milestones": [1, 3]}, "epoch", lambda o: torchs.MultiStepLR(o, [1, 3])),
        ("exponential", {"gamma": 0.7}, "epoch", lambda o: torchs.ExponentialLR(o, 0.7)),
        ("cosine_annealing", {}, "step", lambda o: torchs.CosineAnnealingLR(o, 12)),
        ("cosine_warm_restarts", {"T_0": 3}, "epoch", lambda o: torchs.CosineAnnealingWarmRestarts(o, 3)),
        ("cyclic", {"step_size_up": 4, "base_lr": 0.02}, "step", lambda o: torchs.CyclicLR(o, 0.02, 0.1, 4)),
        ("one_cycle", {"max_lr": 0.3}, "step", lambda o: torchs.OneCycleLR(o, 0.3, 12)),
        ("lambda", HALVING, "epoch", lambda o: torchs.LambdaLR(o, models.halving)),
        ("multiplicative", HALVING, "epoch", lambda o: torchs.MultiplicativeLR(o, models.halving)),
        ("polynomial", {"power": 2}, "step", lambda o: torchs.PolynomialLR(o, 12, 2)),
        ("constant", {"factor": 0.5, "total_iters": 2}, "epoch", lambda o: torchs.ConstantLR(o, 0.5, 2)),
        (
            "torch.optim.lr_scheduler:OneCycleLR",
            {"max_lr": 0.3},
            "step",
            lambda o: torchs.OneCycleLR(o, 0.3, 12),
        ),
    ],
)
def test_a_schedulers_trace_equals_torchs(name, args, interval, make):
    assert rates({"name": name, "args": args}) == torchs_trace(make, interval)


def test_linear_warmup_follows_its_closed_form():
    assert rates({"name": "linear_warmup", "args": {"steps": 4}}) == pytest.approx([0.025, 0.05, 0.075] + [0.1] * 9)
    found = rates({"name": "linear_warmup", "args": {"start_factor": 0}, "end": 5})
    assert found == pytest.approx([0.1 * min(step / 5, 1) for step in range(12)])


def test_warmup_then_cosine_spans_the_rest_of_the_stage():
    cosine = [0.05 * (1 + math.cos(math.pi * step / 8)) for step in range(8)]
    found = rates({"name": "linear_warmup", "end": 4}, {"name": "cosine_annealing", "begin": 4})
    assert found == pytest.approx([0.025, 0.05, 0.075, 0.1, *cosine])


def test_a_late_one_cycle_leaves_the_rate_alone_until_it_begins():
    found = rates({"name": "one_cycle", "begin": 2})
    assert found[:3] == pytest.approx([0.1, 0.1, 0.1 / 25])


def test_interval_frequency_and_end():
    found = rates({"name": "exponential", "args": {"gamma": 0.5}, "interval": "step", "frequency": 2, "end": 6})
    assert found == pytest.approx([0.1 * 0.5 ** min(step // 2, 3) for step in range(12)])


def test_total_steps_follow_max_steps():
    assert rates("polynomial", max_steps=5) == pytest.approx([0.1 * (1 - step / 5) for step in range(5)])


@pytest.mark.parametrize(
    ("trainer", "validated_at"),
    [
        ({}, [3, 6, 9]),
        ({"check_val_every_n_epoch": 2}, [6]),
        ({"val_check_interval": 2}, [1, 2, 4, 5, 7, 8, 10, 11]),
    ],
)
def test_plateau_steps_once_for_each_validation_and_chains_with_warmup(trainer, validated_at):
    plateau = {"name": "reduce_on_plateau", "monitor": "val/scripted", "args": {"patience": 0, "factor": 0.5}}
    plateau["args"]["mode"] = "min"
    warmup = {"name": "linear_warmup", "args": {"steps": 2}}
    found = rates(warmup, plateau, trainer=trainer, callbacks=[zoo("Scripted", values=[1])])
    halvings = [max(sum(at < step for at in validated_at) - 1, 0) for step in range(1, 13)]
    assert found == pytest.approx([0.1 * min(step / 2, 1) * 0.5**n for step, n in enumerate(halvings, 1)])


def test_plateau_maximises_a_metric_named_like_a_score():
    plateau = {"name": "reduce_on_plateau", "monitor": "val/f1", "args": {"patience": 0}}
    assert set(rates(plateau, callbacks=[zoo("Scripted", values=[1, 2, 3, 4], name="val/f1")])) == {0.1}


def test_absolute_rates_keep_the_groups_multipliers():
    groups = {"optimizer": {"groups": [{"match": "head", "lr_mult": 0.5}]}}
    run = train(*BASE, groups, "schedulers=[{name: one_cycle, args: {max_lr: 1}}]")
    assert series(run, "lr/head") == pytest.approx([rate / 2 for rate in series(run, "lr/default")])


class FindsItsOwnRate(torch.optim.Optimizer):
    """As transformers' Adafactor does by default."""

    def __init__(self, params, lr=None, weight_decay=0.5):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    def step(self, closure):
        return closure()


def test_an_optimizer_without_a_rate_takes_groups_and_refuses_a_multiplier_for_it():
    def grouped(**rule):
        optimizer = {"name": FindsItsOwnRate, "groups": [{"match": "head", **rule}]}
        return train(PLAIN | {"optimizer": optimizer, "max_epochs": 1})

    groups = checkpoint(grouped(weight_decay_mult=0))["optimizer_states"][0]["param_groups"]
    assert [(each["name"], each["weight_decay"]) for each in groups] == [("default", 0.5), ("head", 0)]
    with pytest.raises(ConfigError, match=r"groups\[0\]: .* has no learning rate"):
        grouped(lr_mult=0.5)


def test_the_configs_schedulers_drive_a_lightning_modules_own_optimizer():
    assert series(train(LIT, "schedulers=[polynomial]"), "lr") == pytest.approx([0.05 - 0.005 * i for i in range(10)])


def test_a_scheduler_that_needs_a_length_says_so_for_a_stream():
    with pytest.raises(ConfigError, match="Set max_steps"):
        rates("cosine_annealing", data={"train": zoo("Stream")})


def _in_shares(end):
    return {"schedulers": [{"name": "linear_warmup", "end": end}, {"name": "cosine_annealing", "begin": end}]}


def test_begin_and_end_may_be_shares_of_the_stage_which_follow_its_length(tmp_path):
    steps = {"schedulers": [{**each, "interval": "step"} for each in _in_shares("12.5%")["schedulers"]]}
    counted = {"schedulers": [{**each, "interval": "step"} for each in _in_shares(3)["schedulers"]]}
    expected = series(train(PLAIN, counted, "max_epochs=4"), "lr")
    assert series(train(PLAIN, steps, "max_epochs=4"), "lr") == expected  # 2.5 of 20 steps.
    train(PLAIN, steps, "max_epochs=1")
    assert series(train(PLAIN, steps, "max_epochs=4", resume=True), "lr")[5:] == pytest.approx(expected[5:])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (_in_shares("110%"), "up to 100%"),
        (_in_shares(0.1), "such as 10%"),
        ({"schedulers": [{"name": "linear_warmup", "begin": "50%", "end": 4}]}, "this is step 4, and begin is step 5"),
        (_in_shares("10%") | {"data": {"train": zoo("Stream")}}, "needs the stage's length in steps. Set max_steps"),
    ],
)
def test_a_share_that_cannot_hold_is_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        train(PLAIN, settings)


def up_in_steps(optimizer, num_warmup_steps):
    return torchs.LambdaLR(optimizer, lambda count: min(count / num_warmup_steps, 1))


def up_in_epochs(optimizer, warmup_epochs, total_steps):
    return torchs.LambdaLR(optimizer, lambda count: min(count / warmup_epochs, 1))


def up_over_all(optimizer, total_steps):
    return torchs.LambdaLR(optimizer, lambda count: count / total_steps)


def up_in_converted_epochs(optimizer, warmup_epochs, steps_per_epoch):
    return up_in_steps(optimizer, warmup_epochs * steps_per_epoch)


@pytest.mark.parametrize(
    ("scheduler", "factor"),
    [
        ({"name": up_in_steps, "args": {"num_warmup_steps": 4}}, lambda step: step / 4),
        ({"name": up_in_steps, "args": {"num_warmup_steps": 4}, "interval": "epoch"}, lambda step: step // 3 / 4),
        ({"name": up_in_epochs, "args": {"warmup_epochs": 2}}, lambda step: step // 3 / 2),
        ({"name": up_over_all}, lambda step: step / 12),
        ({"name": up_in_converted_epochs, "args": {"warmup_epochs": 2}}, lambda step: step / 6),
        ({"name": torchs.LinearLR, "args": {"start_factor": 0.5, "total_iters": 2}}, lambda step: 0.5 + step // 3 / 4),
    ],
)
def test_a_scheduler_by_import_path_is_stepped_in_the_unit_of_its_arguments(scheduler, factor):
    assert rates(scheduler) == pytest.approx([0.1 * min(factor(step), 1) for step in range(12)])


@pytest.mark.parametrize(
    "scheduler",
    [
        {"name": lambda optimizer, warmup=2: up_in_steps(optimizer, warmup)},
        {"name": lambda optimizer, warmup_steps=2, max_epochs=4: torchs.StepLR(optimizer, 1)},
        {"name": "cosine_annealing", "args": {"T_max": 4}},
    ],
)
def test_an_interval_that_cannot_be_known_is_asked_for(scheduler):
    with pytest.raises(ConfigError, match="set interval: step or interval: epoch"):
        rates(scheduler)
    assert len(rates(scheduler | {"interval": "epoch"})) == 12


def test_a_cosine_stays_at_its_lowest_after_t_max():
    expected = [0.01 + 0.045 * (1 + math.cos(math.pi * min(step, 6) / 6)) for step in range(12)]
    assert rates({"name": "cosine_annealing", "args": {"T_max": 6, "eta_min": 0.01}}) == pytest.approx(expected)


class Floored(torchs.LRScheduler):
    def get_lr(self):
        return [max(base * 0.5**self.last_epoch, 0.03) for base in self.base_lrs]


DOUBLING = """
API_VERSION = 1
def double(options, stage):
    return StageChanges(lr_scale=2)
@hookimpl
def trainrig_callbacks():
    return [Component("doubling", "lightning.pytorch:Callback", prepare="plugin_doubling:double")]
"""


@pytest.mark.parametrize(
    "schedulers",
    [
        [{"name": "cosine_annealing", "args": {"eta_min": 0.02}}],
        [{"name": "linear_warmup", "end": 2}, {"name": "cosine_warm_restarts", "args": {"T_0": 3, "eta_min": 0.02}}],
        [{"name": "reduce_on_plateau", "args": {"min_lr": 0.04, "patience": 0, "threshold": 0.9}}],
        [{"name": "torch.optim.lr_scheduler:CyclicLR", "args": {"base_lr": 0.01, "max_lr": 0.2, "step_size_up": 3}}],
        [{"name": Floored}],
    ],
)
def test_every_absolute_rate_follows_lr_mult_and_lr_scale_also_after_a_resume(tmp_path, install, schedulers):
    install("doubling", DOUBLING)
    expected = rates(*schedulers)
    groups = {"optimizer": {"groups": [{"match": "head", "lr_mult": 0.01}]}}
    sources = [*BASE, groups, {"schedulers": schedulers, "callbacks": ["doubling", zoo("Fault", fuse="fuse")]}]
    models.arm(tmp_path / "fuse", 7, "SIGTERM")
    with pytest.raises(Interrupted):
        train(*sources)
    run = train(*sources, resume=True)
    assert series(run, "lr/default") == pytest.approx([2 * rate for rate in expected])
    assert series(run, "lr/head") == pytest.approx([0.02 * rate for rate in expected])


def test_rates_that_are_given_for_each_group_are_not_multiplied_again():
    groups = {"optimizer": {"groups": [{"match": "head", "lr_mult": 0.5}]}}
    cycle = {"name": torchs.OneCycleLR, "args": {"max_lr": [0.4, 0.1]}}
    run = train(*BASE, groups, {"schedulers": [cycle]})
    assert series(run, "lr/head") == pytest.approx([rate / 4 for rate in series(run, "lr/default")])


class Told:
    """As timm's schedulers, it is told where training stands."""

    def __init__(self, optimizer, length):
        self.optimizer, self.length = optimizer, length

    def state_dict(self):
        return {key: value for key, value in vars(self).items() if key != "optimizer"}

    def load_state_dict(self, state):
        vars(self).update(state)

    def step(self, count):
        self.optimizer.param_groups[0]["lr"] = 0.1 * (1 - count / self.length)


class Counting(Told):
    count = 0

    def step(self):
        self.count += 1
        super().step(self.count)


class OwnSchedule(models.Lit):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.net.head.parameters(), lr=0.1)
        kind = {"told": Told, "counting": Counting, "thawing": torchs.CosineAnnealingLR}[self.hparams.schedule]
        return [optimizer], [
            {"scheduler": kind(optimizer, self.trainer.estimated_stepping_batches), "interval": "step"}
        ]

    def lr_scheduler_step(self, scheduler, metric):
        scheduler.step(*[self.global_step] * (type(scheduler) is Told))


class Thawing(pl.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net.backbone)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net.backbone, optimizer)


def lengthened(schedule, *callbacks):
    sources = [LIT, {"model": {"name": OwnSchedule, "args": {"schedule": schedule}}, "callbacks": list(callbacks)}]
    train(*sources, f"name={schedule}")
    train(*sources, f"name={schedule}", "max_epochs=4", resume=True)


def test_a_modules_scheduler_never_goes_on_with_the_old_length():
    seen = models.Recorder()
    lengthened("told", seen)
    assert [each[0] for each in seen.rates[11:]] == pytest.approx([0.1 * (1 - step / 20) for step in range(11, 20)])
    seen = models.Recorder()
    lengthened("thawing", seen, Thawing)
    cosine = [0.05 * (1 + math.cos(math.pi * step / 20)) for step in range(10, 20)]
    assert [each[0] for each in seen.rates[10:]] == pytest.approx(cosine)
    # The second group began at 0.005, and the first at 0.1.
    assert [each[1] for each in seen.rates[10:]] == pytest.approx([rate / 20 for rate in cosine])
    with pytest.raises(ConfigError, match=r"old length \(length: 10 -> 20\)"):
        lengthened("counting")


class OwnCosine(models.Lit):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        return [optimizer], [{"scheduler": torchs.CosineAnnealingLR(optimizer, 10, 0.02), "interval": "step"}]


def test_lr_scale_reaches_the_lowest_rate_of_a_modules_own_scheduler(install):
    install("doubling", DOUBLING)
    run = train(LIT, {"model": OwnCosine, "callbacks": ["doubling"]})
    assert series(run, "lr") == pytest.approx([0.04 + 0.08 * (1 + math.cos(math.pi * i / 10)) for i in range(10)])


class WithRate(models.Lit):
    """torch recommends a tensor as the rate of a compiled optimizer, and its schedulers change that in place."""

    def __init__(self, as_tensor, own_schedule=False):
        super().__init__()
        self.as_tensor, self.own_schedule = as_tensor, own_schedule

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), torch.tensor(0.1) if self.as_tensor else 0.1)
        if not self.own_schedule:
            return optimizer
        return [optimizer], [{"scheduler": torchs.ExponentialLR(optimizer, 0.5), "interval": "step"}]

    def on_train_batch_start(self, *_):
        assert isinstance(self.trainer.optimizers[0].param_groups[0]["lr"], torch.Tensor) == self.as_tensor


WARM_UP = {"name": "linear_warmup", "args": {"steps": 4}}


@pytest.mark.parametrize(
    "schedulers", [[], [WARM_UP], [WARM_UP, "cosine_annealing"], [{"name": "one_cycle", "begin": 2}]], ids=str
)
def test_a_rate_that_is_a_tensor_is_scheduled_and_logged_as_a_number_is(tmp_path, schedulers):
    def sources(as_tensor):
        model = {"name": WithRate, "args": {"as_tensor": as_tensor, "own_schedule": not schedulers}}
        return LIT | {"model": model, "schedulers": schedulers}

    resumed = train(*interrupted(tmp_path, sources(True), batch=3), "max_epochs=3", resume=True)
    expected = train(*interrupted(tmp_path, sources(False), batch=3), "max_epochs=3", resume=True)
    assert series(resumed, "lr") == pytest.approx(series(expected, "lr"), rel=1e-4)


def test_an_optimizer_that_has_no_rate_trains_and_logs_none():
    class Relative(models.Lit):
        def configure_optimizers(self):
            return transformers.Adafactor(self.parameters(), lr=None)

    transformers = pytest.importorskip("transformers")
    run = train(LIT | {"model": Relative})
    assert run.status == "finished" and not series(run, "lr")
    with pytest.raises(ConfigError, match="no learning rate to schedule"):
        train(LIT | {"model": Relative, "schedulers": [WARM_UP]})
