import csv
import time
from types import SimpleNamespace

import lightning.pytorch as pl
import matplotlib.figure
import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from sklearn.metrics import confusion_matrix

import zoo as models
from support import LIT, PLAIN, record, series, train, weights, zoo
from trainrig import ConfigError, Engine, Interrupted, log_image
from trainrig._builtin.confusion_matrix import ConfusionMatrix


def stopping(**args):
    return {"name": "early_stopping", "args": {"monitor": "val/scripted", "mode": "min", "patience": 2, **args}}


@pytest.mark.parametrize(("args", "epochs"), [({}, 3), ({"warmup_epochs": 3}, 6), ({"warmup_steps": 10}, 5)])
def test_early_stopping_counts_only_after_its_warmup(args, epochs):
    run = train(PLAIN, "max_epochs=20", {"callbacks": [stopping(**args), zoo("Scripted", values=[1])]})
    assert record(run)["stages"][0]["epochs"] == epochs


class AsksOnce(pl.Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 2:
            trainer.should_stop = True


LATE = [5, 6, 7, 4, 3, 2, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("least", "values", "others", "steps"),
    [
        ({"min_epochs": 5}, LATE, [], 45),
        ({"min_steps": 20}, LATE, [], 45),
        ({"min_epochs": 5}, [1], [], 25),
        ({"min_steps": 22}, [1], [], 22),
        ({"min_epochs": 5}, LATE, [AsksOnce], 25),
    ],
)
def test_an_early_stop_that_waits_for_the_least_length_lapses_once_the_metric_improves(
    tmp_path, least, values, others, steps
):
    callbacks = [stopping(), zoo("Scripted", values=values), zoo("Fault", fuse="fuse"), *others]
    sources = [PLAIN, {"max_epochs": 12, "trainer": least, "callbacks": callbacks}]
    models.arm(tmp_path / "fuse", 17, "SIGTERM")  # Its patience has run out by then.
    with pytest.raises(Interrupted):
        train(*sources)
    assert record(train(*sources, resume=True))["step"] == steps


def test_early_stopping_ends_its_own_stage_only():
    stages = [{"callbacks": [stopping(), zoo("Scripted", values=[1])], "max_epochs": 9}, {"max_epochs": 4}]
    assert [stage["epochs"] for stage in record(train(PLAIN, {"stages": stages}))["stages"]] == [3, 4]


def test_early_stopping_can_watch_a_training_metric_without_validation():
    run = train(PLAIN, "max_epochs=9", "data.val=null", {"callbacks": [stopping(monitor="train/loss", min_delta=9)]})
    assert record(run)["stages"][0]["epochs"] == 3


def test_adaptive_validation_validates_less_and_scales_patience():
    seen = models.Recorder()
    callbacks = [stopping(patience=6), zoo("Scripted", values=[1]), seen]
    adaptive = {"name": "adaptive_validation", "args": {"min_steps": 15}}
    plateau = {"name": "reduce_on_plateau", "monitor": "val/scripted", "args": {"patience": 3}}
    run = train(PLAIN, "max_epochs=30", {"callbacks": [*callbacks, adaptive], "schedulers": [plateau]})
    assert seen.validations == [2, 5, 8]
    assert (
        torch.load(run.folder / "checkpoints/last.ckpt")["trainrig"]["schedules"]["links"][0]["scheduler"]["patience"]
        == 1
    )


def test_adaptive_validation_has_lightnings_early_stopping_count_validations():
    seen = models.Recorder()
    stock = {"name": "lightning.pytorch.callbacks:EarlyStopping", "args": {"monitor": "val/scripted", "patience": 6}}
    adaptive = {"name": "adaptive_validation", "args": {"min_steps": 15}}
    train(PLAIN, "max_epochs=30", {"callbacks": [stock, zoo("Scripted", values=[1]), seen, adaptive]})
    assert seen.validations == [2, 5, 8]


def test_a_stage_always_ends_with_a_validation():
    seen = models.Recorder()
    train(
        PLAIN,
        "stages=[{max_steps: 2}, {max_epochs: 3}]",
        "trainer.check_val_every_n_epoch=2",
        {"callbacks": [seen]},
    )
    assert seen.validations == [0, 1, 2]


def test_ema_equals_torchs_averaged_model_and_is_what_gets_validated():
    class Reference(pl.Callback):
        def on_train_start(self, trainer, module):
            average = torch.optim.swa_utils.get_ema_multi_avg_fn(0.8)
            self.model = torch.optim.swa_utils.AveragedModel(module.model, multi_avg_fn=average)

        def on_train_batch_end(self, trainer, module, *_):
            self.model.update_parameters(module.model)

    reference = Reference()
    run = train(PLAIN, {"callbacks": [{"name": "ema", "args": {"decay": 0.8}}, reference]})
    torch.testing.assert_close(run.load_model().state_dict(), reference.model.module.state_dict())
    x, y = models.points(13, 1).tensors
    assert run.metrics["val/loss"] == pytest.approx(torch.nn.functional.cross_entropy(reference.model(x), y).item())
    assert series(run, "train/loss") == series(train(PLAIN), "train/loss")


def test_timer_tells_data_time_from_step_time(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def spend(seconds):
        clock[0] += seconds

    def collate(samples):
        spend(1)
        return torch.utils.data.default_collate(samples)

    model = models.Net()
    model.register_forward_hook(lambda *_: spend(3))
    run = train(PLAIN, {"model": model, "data": {"collate": collate}, "callbacks": ["timer"]})
    assert [set(series(run, f"time/{name}")) for name in ("data", "step", "samples_per_second")] == [
        {1},
        {4},
        {2},
    ]


def test_device_memory_logs_this_process():
    metrics = train(PLAIN, "callbacks=[device_memory]").metrics
    assert metrics["memory/in_use_mib"] == pytest.approx(psutil.Process().memory_info().rss / 2**20, rel=0.1)
    assert metrics["memory/peak_mib"] >= metrics["memory/in_use_mib"] * 0.99


def test_callbacks_run_in_the_documented_order():
    class Mine(pl.Callback):
        def on_train_start(self, trainer, module):
            self.order = [type(each).__name__ for each in trainer.callbacks]

    mine = Mine()
    train(PLAIN, {"callbacks": ["early_stopping", models.Recorder, "ema", mine, "timer"]})
    assert mine.order == ["Timer", "Ema", "Recorder", "Mine", "EarlyStopping"]


@pytest.mark.parametrize("base", [PLAIN, LIT], ids=["plain", "lightning"])
def test_the_confusion_matrix_equals_scikit_learns(base):
    matrix = ConfusionMatrix(["cat", "$dog", "[b]ird"], normalize=False)
    data = {"module": None, "train": zoo("points"), "val": zoo("points", n=40, seed=1), "batch_size": 8}
    run = train(base, {"callbacks": [matrix], "data": data})
    x, y = models.points(seed=1).tensors
    assert matrix.counts.tolist() == confusion_matrix(y, run.load_model()(x).argmax(1)).tolist()
    assert sorted(file.name for file in run.folder.glob("images/*")) == [
        f"val_confusion_matrix-step{n}.png" for n in (10, 5)
    ]


@pytest.mark.parametrize(
    ("scores", "expected"), [([0.3, -2.0, 0.9, 0.1], [[1, 1], [0, 2]]), ([0.3, 0.2, 0.9, 0.1], [[2, 0], [1, 1]])]
)
def test_whether_binary_scores_are_logits_is_decided_over_all_batches(scores, expected, monkeypatch):
    monkeypatch.setattr("trainrig._builtin.confusion_matrix.log_image", lambda *_: None)
    matrix, trainer = ConfusionMatrix(None, normalize=False), SimpleNamespace(world_size=1)
    matrix.on_validation_start(trainer, None)
    for index, (score, target) in enumerate(zip(scores, [1, 0, 1, 0], strict=True)):
        outputs = {"output": torch.tensor([score]), "target": torch.tensor([target])}
        matrix.on_validation_batch_end(trainer, None, outputs, None, index)
    matrix.on_validation_epoch_end(trainer, None)
    assert matrix.counts.tolist() == expected


def test_the_confusion_matrix_leaves_out_positions_that_are_marked_to_be_ignored(monkeypatch):
    monkeypatch.setattr("trainrig._builtin.confusion_matrix.log_image", lambda *_: None)
    matrix, trainer = ConfusionMatrix(None, normalize=False), SimpleNamespace(world_size=1)
    outputs = {"output": torch.eye(2)[[0, 1, 1, 0]], "target": torch.tensor([0, 255, 1, -100])}
    matrix.on_validation_batch_end(trainer, None, outputs, None, 0)
    matrix.on_validation_epoch_end(trainer, None)
    assert matrix.counts.tolist() == [[1, 0], [0, 1]]


def test_too_few_class_names_are_refused():
    with pytest.raises(ConfigError, match="2 names for 3 classes"):
        train(PLAIN, "callbacks=[{name: confusion_matrix, args: {class_names: [a, b]}}]")


def test_log_image_takes_tensors_arrays_and_figures():
    red = np.zeros((5, 6, 3), np.uint8) + np.uint8([255, 0, 0])
    forms = {
        "chw": torch.tensor(red).permute(2, 0, 1) / 255,
        "hwc": red,
        "../figure": matplotlib.figure.Figure((1, 1), facecolor="red"),
    }

    class Painter(pl.Callback):
        def on_train_end(self, trainer, module):
            for name, image in forms.items():
                log_image(trainer, name, image)

    files = list(train(PLAIN, {"callbacks": [Painter]}).folder.glob("images/*-step10.png"))
    assert [Image.open(file).getpixel((2, 2)) for file in files] == [(255, 0, 0)] * 3


def test_csv_has_one_row_for_each_step_and_no_formula():
    run = train(PLAIN, {"loggers": ["csv"], "callbacks": [zoo("Scripted", values=[7], name='=cmd,"x"')]})
    with (run.folder / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [float(row["train/loss"]) for row in rows] == series(run, "train/loss")
    assert [row["step"] for row in rows if row['\'=cmd,"x"']] == ["5", "10"]


def test_a_logger_that_fails_in_mid_run_is_reported_once_and_ends_nothing(caplog):
    class Flaky(pl.loggers.logger.DummyLogger):
        def log_metrics(self, metrics, step=None):
            if step > 3:
                raise ConnectionError("the server went away")

    run = train(PLAIN, {"loggers": [Flaky, "csv"]})
    assert (run.status, caplog.text.count("the server went away")) == ("finished", 1)
    assert len((run.folder / "metrics.csv").read_text().splitlines()) == 11


def test_profile_names_the_slow_part(capsys, monkeypatch):
    clock = [0.0]

    def tick(seconds=1e-6):
        clock[0] += seconds
        return clock[0]

    def collate(samples):
        tick(1)
        return torch.utils.data.default_collate(samples)

    monkeypatch.setattr(time, "perf_counter", tick)
    settings = {"data": {"collate": collate}, "callbacks": ["ema"], "loggers": ["csv"]}
    profiled = Engine.from_config(PLAIN, settings).train(profile=True)
    report = capsys.readouterr().out.partition("ms a step")[2].splitlines()
    assert report[1].split()[0] == "data"
    assert float(report[1].split()[1]) == pytest.approx(1000, rel=0.01)
    for part in (
        "forward",
        "backward",
        "optimizer",
        "callback Ema",
        "logger CsvLogger",
        "checkpoints",
        "Loading data",
    ):
        assert any(line.startswith(part) for line in report), part
    torch.testing.assert_close(weights(profiled), weights(train(PLAIN, settings)))
