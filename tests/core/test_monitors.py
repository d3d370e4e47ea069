import json

import pytest
import torch
import torchmetrics

import zoo as models
from support import LIT, PLAIN, record, series, train, weights, zoo
from trainrig import ConfigError, Interrupted, Monitor


class Rises(torchmetrics.Metric):
    """Better at each validation, under a name that says nothing or misleads."""

    higher_is_better = True

    def __init__(self):
        super().__init__()
        self.add_state("epoch", torch.tensor(0.0))

    def update(self, epoch):
        self.epoch = torch.tensor(float(epoch))

    def compute(self):
        return self.epoch


class LogsRising(models.Lit):
    def __init__(self, computed=False):
        super().__init__()
        self.val_error, self.computed = Rises(), computed

    def validation_step(self, batch, batch_idx):
        self.val_error.update(self.current_epoch)
        self.log(
            "val_error" if self.computed else "val/odd", self.val_error.compute() if self.computed else self.val_error
        )


def watching(name):
    return {
        "checkpoint": {"monitor": name},
        "callbacks": [{"name": "early_stopping", "args": {"monitor": name, "patience": 1}}, zoo("Fault", fuse="fuse")],
        "schedulers": [{"name": "reduce_on_plateau", "monitor": name, "args": {"patience": 0}}],
        "max_epochs": 4,
    }


@pytest.mark.parametrize(
    ("name", "settings", "shows_late"),
    [
        ("val/odd", {}, False),
        ("val/odd", {"trainer": {"num_sanity_val_steps": 0}}, True),
        ("val_error", {"model": {"args": {"computed": True}}}, False),
    ],
)
def test_the_direction_comes_from_the_metric_for_every_watcher_and_holds_on_resume(
    tmp_path, capsys, name, settings, shows_late
):
    sources = [LIT, {"model": LogsRising}, watching(name), settings]
    whole = train(*sources)
    assert (record(whole)["best"]["mode"], record(whole)["best"]["step"], set(series(whole, "lr"))) == (
        "max",
        20,
        {0.05},
    )
    out = capsys.readouterr().out
    assert (out.count("by its name"), out.count("says itself that its mode is max")) == (0, 3 * shows_late)
    models.arm(tmp_path / "fuse", 12, "SIGTERM")
    with pytest.raises(Interrupted):
        train(*sources)
    resumed = train(*sources, resume=True)
    assert (resumed.history, record(resumed)["best"]) == (whole.history, record(whole)["best"])
    assert weights(resumed).keys() == weights(whole).keys()


def accuracy(**more):
    return {"class_path": "torchmetrics.classification.MulticlassAccuracy", "init_args": {"num_classes": 3, **more}}


@pytest.mark.parametrize(
    ("name", "metric", "mode"),
    [
        (
            "val/m/x_MulticlassAccuracy",
            {"name": "torchmetrics:MetricCollection", "args": {"metrics": [accuracy()], "prefix": "x_"}},
            "max",
        ),
        ("val/m/1", accuracy(average=None), "max"),
        (
            "val/m/multiclassaccuracy_1",
            {"name": "torchmetrics:ClasswiseWrapper", "args": {"metric": accuracy(average=None)}},
            "max",
        ),
        ("val/accuracy", None, "min"),
        ("val/loss", None, "min"),
    ],
)
def test_a_plain_modules_metrics_are_asked_and_nothing_is_guessed(capsys, name, metric, mode):
    hamming = {"name": "torchmetrics.classification:MulticlassHammingDistance", "args": {"num_classes": 3}}
    run = train(PLAIN, {"metrics": {"m": metric, "accuracy": hamming}, "checkpoint": {"monitor": name}})
    assert record(run)["best"]["mode"] == mode
    assert "by its name" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "word"),
    [
        *((name, "Higher") for name in ("valAcc", "val/mAP50", "val_MeanIoU", "val/R2Score", "val/BinaryAUROC")),
        *((name, "Lower") for name in ("val/MAPE", "valAccLoss", "val/top5_error", "val/depth_map_mse")),
    ],
)
def test_a_guess_from_the_name_is_printed_before_training(capsys, name, word):
    run = train(PLAIN, {"callbacks": [zoo("Scripted", values=[1, 2], name=name)], "checkpoint": {"monitor": name}})
    assert record(run)["best"]["step"] == {"Higher": 10, "Lower": 5}[word]
    assert f"{word} {name} counts as better" in capsys.readouterr().out.partition("main: step")[0]


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        ("max", "val/score val_spearman valPearsonR val/kendall_tau val/log_likelihood val/loglik val/ELBO val/r2"),
        ("min", "val/neg_log_likelihood val/nll val/negative_elbo val/brier_score val/fid_score val/score_loss"),
        ("min", "valloss val/dice_loss val/cross_entropy val_RMSE val/edit_distance val/kl_div time/step val/bpc"),
        ("max", "val/exact_match val/top5 val/map_at_r val/AP50 in_dist_accuracy time/samples_per_second"),
        (None, "val/hit_rate val/accumulated val/neg_mse val/acc_drop val/loss_to_accuracy val/recall_at_error lr"),
    ],
)
def test_the_guess_knows_the_common_names(mode, names):
    found = {each.name: each.mode if each.has_direction else None for each in map(Monitor, names.split())}
    assert found == dict.fromkeys(names.split(), mode)


@pytest.mark.parametrize(
    "settings",
    [
        {"checkpoint": {"monitor": "val/accuracy", "mode": "min"}},
        {"callbacks": [{"name": "early_stopping", "args": {"monitor": "val/accuracy", "mode": "min"}}]},
        {"checkpoint": {"monitor": "val/accuracy", "mode": "min"}, "trainer": {"num_sanity_val_steps": 0}},
    ],
)
@pytest.mark.parametrize("base", [PLAIN, LIT], ids=["plain", "lit"])
def test_a_mode_that_contradicts_the_metric_gets_one_notice(caplog, base, settings):
    train(base, settings)
    assert caplog.text.count("says that higher is better") == caplog.text.count("says that") == 1


@pytest.mark.parametrize("stated_by", ["checkpoint.mode", "callbacks.0.args.mode", "schedulers.0.args.mode"])
def test_a_mode_that_one_watcher_is_given_spares_the_others_their_guess(capsys, stated_by):
    config = watching("val/scripted")
    config["callbacks"][1] = zoo("Scripted", values=[1, 2, 3, 4])
    run = train(PLAIN, config, f"{stated_by}=max")
    assert (record(run)["best"]["step"], set(series(run, "lr"))) == (20, {0.1})
    assert "by its name" not in capsys.readouterr().out


def hits(output, target):
    return (output.argmax(1) == target).float().mean()


def mean_error(output, target):
    return 1 - hits(output, target)


@pytest.mark.parametrize("is_later", [False, True])
@pytest.mark.parametrize("watcher", ["checkpoint", "callbacks", "schedulers"])
def test_a_direction_that_nothing_tells_is_asked_for_before_any_step(tmp_path, watcher, is_later):
    seen, settings = models.Recorder(), {watcher: watching("val/hits")[watcher]}
    with pytest.raises(ConfigError, match="higher or a lower val/hits is better"):
        stages = [{}, settings] if is_later else [settings]
        train(PLAIN, {"metrics": {"hits": hits}, "callbacks": [seen], "stages": stages})
    assert not seen.batches and not (tmp_path / "runs").exists()


def test_where_a_metric_might_have_shown_itself_the_first_value_asks_and_the_run_then_resumes():
    sources = [LIT, {"callbacks": [zoo("Scripted", values=[1, 2])], "trainer": {"num_sanity_val_steps": 0}}]
    sources += ["checkpoint={monitor: val/scripted, every_steps: 2}"]
    with pytest.raises(ConfigError, match="Set mode"):
        train(*sources)
    assert train(*sources, "checkpoint.mode=max", resume=True).best["value"] == 2


@pytest.mark.parametrize(
    ("metric", "mode"),
    [
        ({"name": "torchmetrics.functional:accuracy", "args": {"task": "multiclass", "num_classes": 3}}, "max"),
        ({"name": "torchmetrics.functional:hamming_distance", "args": {"task": "multiclass", "num_classes": 3}}, "min"),
        ("torch.nn:MultiMarginLoss", "min"),
        (mean_error, "min"),
    ],
)
def test_a_function_is_asked_through_its_class_or_its_own_name(metric, mode):
    assert train(PLAIN, {"metrics": {"m": metric}, "checkpoint": {"monitor": "val/m"}}).best["mode"] == mode


@pytest.mark.parametrize("name", ["val/accuracy", "val/hits"])
def test_a_stage_with_another_monitor_inherits_the_mode_only_if_nothing_tells_its_own(name):
    stages = [{}, {"checkpoint": {"monitor": name}}]
    run = train(PLAIN, {"metrics": {"hits": hits}, "stages": stages}, "checkpoint={monitor: val/loss, mode: min}")
    assert run.best["mode"] == {"val/accuracy": "max", "val/hits": "min"}[name]


def test_runs_are_sorted_by_what_the_metric_says_or_else_by_a_mode_that_is_asked_for(engine):
    metrics = {"metrics": {"hits": hits, "odd": PLAIN["metrics"]["accuracy"]}}
    values = [train(PLAIN, metrics, f"optimizer.args.lr={rate}").metrics["val/hits"] for rate in (0, 0.5)]
    assert values[0] < values[1]
    for word, expected in [("val/odd", values[::-1]), ("val/hits:max", values[::-1]), ("val/odd:min", values)]:
        listed = json.loads(engine("runs", "--sort", word, "--json").out)
        assert [each["metrics"]["val/hits"] for each in listed] == expected
    refused = engine("runs", "--sort", "val/hits")
    assert refused.status == 2 and "val/hits:max" in refused.err


def test_a_name_that_the_sanity_check_logs_as_a_plain_value_asks_for_its_mode_before_any_step():
    seen = models.Recorder()
    with pytest.raises(ConfigError, match="Set mode"):
        train(LIT, {"callbacks": [zoo("Scripted", values=[1]), seen]}, "checkpoint.monitor=val/scripted")
    assert not seen.batches
