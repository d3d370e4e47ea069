import pytest
import torch
import torchmetrics

import zoo as models
from support import LIT, PLAIN, record, series, train, weights, zoo
from trainrig import Interrupted, Monitor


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
    ("name", "settings", "is_guessed_first"),
    [
        ("val/odd", {}, False),
        ("val/odd", {"trainer": {"num_sanity_val_steps": 0}}, True),
        ("val_error", {"model": {"args": {"computed": True}}}, False),
    ],
)
def test_the_direction_comes_from_the_metric_for_every_watcher_and_holds_on_resume(
    tmp_path, capsys, name, settings, is_guessed_first
):
    sources = [LIT, {"model": LogsRising}, watching(name), settings]
    whole = train(*sources)
    assert (record(whole)["best"]["mode"], record(whole)["best"]["step"], set(series(whole, "lr"))) == (
        "max",
        20,
        {0.05},
    )
    out = capsys.readouterr().out
    assert (out.count("by its name"), out.count("says itself that its mode is max")) == (3 * is_guessed_first,) * 2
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
        *((name, "Lower") for name in ("val/MAPE", "valAccLoss", "val/top5_error", "val/accumulated")),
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
    ],
)
def test_the_guess_knows_the_common_names(mode, names):
    assert {name: Monitor(name).mode for name in names.split()} == dict.fromkeys(names.split(), mode)


@pytest.mark.parametrize(
    "settings",
    [
        {"checkpoint": {"monitor": "val/accuracy", "mode": "min"}},
        {"callbacks": [{"name": "early_stopping", "args": {"monitor": "val/accuracy", "mode": "min"}}]},
        {
            "checkpoint": {"monitor": "val/loss", "mode": "min"},
            "stages": [{}, {"checkpoint": {"monitor": "val/accuracy"}}],
        },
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
