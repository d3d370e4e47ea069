import math

import pytest
import torch
from torch.optim import lr_scheduler as torchs

import zoo as models
from support import LIT, PLAIN, ZOO, series, train, zoo
from trainrig import ConfigError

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
