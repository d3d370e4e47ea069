"""A NaN's error says where it began and in which samples."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import zoo as models
from resuming import assert_resumes
from support import LIT, PLAIN, assert_identical, series, train, weights, zoo
from trainrig import RunFailed


def marked(value, index=19):
    """Sample 19 is in batch 2."""
    x, y = models.points().tensors
    x[index, 0] = value
    return {"data": {"train": lambda: DataLoader(TensorDataset(x, y), 8), "batch_size": None}}


def failure(*sources):
    with pytest.raises(RunFailed) as error:
        train(*sources)
    return str(error.value)


BATCH_2 = "batch 2 of epoch 0 (samples 16, 17, 18, 19, 20, 21, 22, 23)"


def test_a_bad_input_is_named_by_its_sample():
    assert f"The input went first: batch[0] is not finite for sample 19, in {BATCH_2}" in failure(
        PLAIN, marked(float("nan"))
    )


def test_the_sample_is_named_by_its_index_in_a_shuffled_data_set():
    data = models.points()
    data.tensors[0][33, 2] = float("nan")
    assert "for sample 33," in failure(PLAIN, {"data": {"train": data}})


class Logarithm(models.Net):
    def forward(self, x):
        return super().forward(x) * (x[:, :1] + 50).log()


def test_a_bad_output_is_told_from_a_bad_input():
    text = failure(PLAIN, marked(-99), {"model": Logarithm})
    assert "The output went first" in text
    assert BATCH_2 in text


class Root(models.Net):
    """The root of zero is finite, and its gradient is not."""

    def forward(self, x):
        return super().forward(x) + (self.head.bias * x[:, :1]).abs().sqrt()


@pytest.mark.parametrize("saves", [0, 1], ids=["at the next loss", "at the next save"])
def test_a_bad_gradient_is_blamed_on_the_batch_before(saves):
    text = failure(PLAIN, marked(0), {"model": Root}, f"checkpoint.every_steps={saves}")
    assert "A gradient went first" in text
    assert "head.bias" in text
    assert BATCH_2 in text


def test_the_batch_before_may_be_in_the_epoch_before():
    text = failure(PLAIN, marked(0, 39), {"model": Root}, "checkpoint.every_epochs=0", "trainer.limit_val_batches=0")
    assert "on batch 4 of epoch 0 (samples 32," in text


class BadGan(models.Gan):
    def training_step(self, batch):
        super().training_step(batch)
        return torch.tensor(float("nan"))


def test_manual_optimization_gets_no_advice_that_it_cannot_take():
    text = failure(LIT, {"model": BadGan, "data": None})
    assert "The input is finite" in text
    assert "on_nan: skip" not in text


class KeepsItsLoss(models.Lit):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(self(batch[0]).mean())
        self.optimizers().step()

    validation_step = None


def test_no_batch_is_blamed_where_no_loss_was_returned():
    text = failure(LIT, {"model": KeepsItsLoss, "data": None}, marked(float("nan")))
    assert "return the loss from training_step" in text
    assert ("went first" in text, "on_nan: skip" in text) == (False, False)


def test_grad_norm_has_no_value_for_a_dropped_step():
    run = train(PLAIN, marked(float("nan")), "on_nan=skip", "callbacks=[grad_norm]", "max_epochs=1")
    assert [row["step"] for row in run.history if not (row["train/grad_norm"] or 0) > 0] == [3]


def test_dropped_steps_are_counted_and_resume_exactly(tmp_path):
    sources = [PLAIN, marked(float("nan")), {"model": zoo("Net", noisy=True)}, "on_nan=skip", "optimizer=adamw"]
    whole = assert_resumes(tmp_path, sources, [2, 3, 4, 8])
    assert series(whole, "train/skipped_steps")[-1] == 2
    assert all(each.isfinite().all() for each in weights(whole).values())


class Scores(models.pl.Callback):
    def __init__(self):
        self.seen = []

    def on_validation_end(self, trainer, module):
        self.seen.append(trainer.callback_metrics["val/loss"].item())


def test_a_validation_within_a_spoilt_window_sees_sound_buffers_and_changes_no_weight():
    sources = [PLAIN, marked(float("nan"), 0), {"model": zoo("Net", noisy=True)}, "on_nan=skip", "accumulate=3"]
    often = train(*sources, "trainer.val_check_interval=1", {"callbacks": [scores := Scores()]})
    assert torch.tensor(scores.seen).isfinite().sum() == len(scores.seen) >= 10
    assert_identical(weights(often), weights(train(*sources)))


class StopsEarly(models.pl.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        trainer.should_stop = index == 2


@pytest.mark.parametrize("data", [{}, {"val": None}])
def test_a_run_that_stops_within_a_spoilt_window_saves_sound_buffers(data):
    settings = {"model": zoo("Net", noisy=True), "data": data, "callbacks": [StopsEarly]}
    run = train(PLAIN, marked(float("nan")), settings, "on_nan=skip", "accumulate=2")
    assert all(each.isfinite().all() for each in weights(run).values())


class Norms(models.pl.Callback):
    def __init__(self):
        self.seen = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.seen.append(torch.cat([each.grad.flatten() for each in module.parameters()]).norm().item())


def test_grad_norm_logs_the_whole_gradient_before_clipping():
    norms = Norms()
    run = train(PLAIN, {"callbacks": ["grad_norm", norms]}, "accumulate=2", "trainer.gradient_clip_val=0.01")
    assert series(run, "train/grad_norm") == pytest.approx(norms.seen)
    assert min(norms.seen) > 0.01


@pytest.mark.parametrize("fused", [False, True])
def test_grad_norm_is_unscaled(fused):
    def logged(*plugins):
        optimizer = {"name": "torch.optim:Adam", "args": {"fused": fused}}
        run = train(PLAIN, {"callbacks": ["grad_norm"], "optimizer": optimizer, "trainer": {"plugins": list(plugins)}})
        return series(run, "train/grad_norm")

    scaled = models.pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))
    assert logged(scaled) == pytest.approx(logged(), rel=0.05)


def test_grad_norm_names_each_of_several_optimizers():
    run = train(LIT, {"model": zoo("Gan"), "data": None, "callbacks": ["grad_norm"]})
    assert len(series(run, "train/grad_norm/optimizer0")) == len(series(run, "train/grad_norm/optimizer1")) == 10


def test_a_lazy_norm_layer_keeps_nothing_of_a_first_step_that_is_dropped():
    def model():
        return torch.nn.Sequential(torch.nn.LazyBatchNorm1d(), torch.nn.Linear(6, 3))

    settings = {"model": model, "on_nan": "skip", "max_epochs": 1, "trainer": {"num_sanity_val_steps": 0}}
    found = weights(train(PLAIN, marked(float("nan"), 0), settings))
    expected = torch.nn.BatchNorm1d(6)
    for batch in models.points().tensors[0][8:].split(8):
        expected(batch)
    for name in ("running_mean", "running_var"):
        torch.testing.assert_close(found[f"model.0.{name}"], getattr(expected, name))
