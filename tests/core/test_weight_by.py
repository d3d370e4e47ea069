"""A step, and a validation loss, are the same however the samples are cut."""

import math

import pytest
import torch
from torch.nn import functional as F

import language
import zoo as models
from language import LIT_LM, PLAIN_LM, named, timeless
from resuming import interrupted
from support import PLAIN, assert_identical, series, train, weights
from trainrig import ConfigError, Engine


def by_hand(batches):
    torch.manual_seed(3)
    model, losses = language.LM(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for batch in batches:
        optimizer.zero_grad()
        (loss := model(**language.padded(batch))["loss"]).backward()
        optimizer.step()
        losses.append(loss.item())
    return model, losses


@pytest.mark.parametrize("weight_by", ["next_tokens", named("predicted")], ids=["named", "function"])
@pytest.mark.parametrize(("size", "accumulate"), [(10, 1), (5, 2), (2, 5), (1, 10)])
def test_a_step_is_the_mean_over_its_tokens_also_in_a_short_last_window(weight_by, size, accumulate):
    rows = language.rows()
    model, losses = by_hand([rows[:10], rows[10:20], rows[20:]])
    data = {"batch_size": size, "shuffle": False}
    run = train(PLAIN_LM, {"weight_by": weight_by, "data": data, "accumulate": accumulate, "max_epochs": 1})
    torch.testing.assert_close(run.load_model().state_dict(), model.state_dict())
    assert series(run, "train/loss") == pytest.approx(losses, rel=1e-5)
    whole = model(**language.padded(language.rows(7, seed=1)))["loss"].item()
    assert run.metrics["val/loss"] == pytest.approx(whole, rel=1e-5)


def test_by_default_a_short_batch_in_a_window_counts_for_its_samples():
    whole = train(PLAIN, "data.batch_size=24", "data.shuffle=false")
    cut = train(PLAIN, "data.batch_size=12", "accumulate=2", "data.shuffle=false")  # The last window has 12 and 4.
    torch.testing.assert_close(weights(cut), weights(whole))
    assert series(cut, "train/loss") == pytest.approx(series(whole, "train/loss"), rel=1e-5)


def test_tokens_give_perplexity_and_speed_and_perplexity_can_be_monitored():
    run = train(PLAIN_LM, "checkpoint.monitor=val/perplexity")
    for split in ("train", "val"):
        assert series(run, f"{split}/perplexity") == pytest.approx([*map(math.exp, series(run, f"{split}/loss"))])
    assert len(series(run, "time/tokens_per_second")) == 6 and min(series(run, "time/tokens_per_second")) > 0
    assert run.best["mode"] == "min"
    assert "val/perplexity" not in train(PLAIN).metrics


def _half_unlabelled():
    x, y = models.points().tensors
    return torch.utils.data.TensorDataset(x, y.where(torch.arange(40) % 8 >= 5, -100))


def test_a_batch_with_no_token_counts_for_nothing_and_is_no_nan():
    data = {"train": _half_unlabelled, "val": _half_unlabelled, "shuffle": False}
    base = [PLAIN, {"weight_by": "tokens", "data": data, "metrics": {"accuracy": None}}]
    whole, cut = train(*base), train(*base, "data.batch_size=4", "accumulate=2")
    torch.testing.assert_close(weights(cut), weights(whole))
    x, y = _half_unlabelled().tensors
    assert cut.metrics["val/loss"] == pytest.approx(F.cross_entropy(cut.load_model()(x), y).item(), rel=1e-5)


def test_a_step_that_counts_for_nothing_gets_a_notice(caplog):
    train(PLAIN, {"weight_by": lambda batch: 0, "data": {"val": None}})
    assert caplog.text.count("so it learns nothing") == 1


def test_a_weighted_run_resumes_exactly(tmp_path):
    settings = [PLAIN_LM, "data.batch_size=3", "accumulate=3", "trainer.log_every_n_steps=2"]
    whole = train(*settings)
    resumed = train(*interrupted(tmp_path, *settings, batch=10), resume=True)
    assert_identical(weights(resumed), weights(whole))
    assert timeless(resumed) == timeless(whole)


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ([PLAIN, "weight_by=token"], "no count 'token'. Did you mean 'tokens'"),
        ([PLAIN, "weight_by=next_tokens"], "needs a row of labels"),
        ([PLAIN, {"weight_by": lambda batch: batch[1]}], "should give one number"),
        ([LIT_LM, "weight_by=tokens"], "a LightningModule weights its own loss"),
    ],
)
def test_mistakes_are_named(sources, message):
    with pytest.raises(ConfigError, match=message):
        Engine.from_config(*sources).check()
