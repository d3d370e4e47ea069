"""Layers and optimizers that switch their weights with their mode, and the modes and widths of pretrained models."""

import lightning.pytorch as pl
import pytest
import schedulefree
import torch
import transformers
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint, ModelPruning
from torch import nn
from torch.nn import functional as F

import zoo as models
from ranks import on_ranks
from resuming import assert_resumes
from support import LIT, PLAIN, assert_identical, series, train, weights
from trainrig import ConfigError

AS_TESTED = {"data": {"test": PLAIN["data"]["val"]}, "checkpoint": {"monitor": "val/loss"}}


class Merges(nn.Linear):
    """Adds its update to its weight for evaluation, as LoRA layers do."""

    def __init__(self):
        super().__init__(6, 8)
        self.weight.requires_grad_(False)
        self.update, self.is_merged = nn.Parameter(torch.zeros(8, 6)), False

    def train(self, mode=True):
        if self.is_merged == mode:
            self.weight.data.add_(self.update.data, alpha=-1 if mode else 1)
            self.is_merged = not mode
        return super().train(mode)

    def forward(self, x):
        return F.linear(x, self.weight if self.is_merged else self.weight + self.update, self.bias)


def adapted():
    model = models.Net()
    model.backbone[0] = Merges()
    return model


class LitAdapted(models.Lit):
    def __init__(self):
        super().__init__()
        self.net = adapted()


MERGING = [PLAIN | {"model": adapted}, PLAIN | {"model": LitAdapted, "loss": None, "metrics": {}}]


@pytest.mark.parametrize("base", MERGING, ids=["plain", "lightning"])
def test_a_layer_that_merges_for_validation_goes_on_training_and_every_checkpoint_gives_its_score(base):
    users = {"callbacks": [lambda: ModelCheckpoint(monitor="val/loss", filename="own")]}
    run = train(base, AS_TESTED, users)
    torch.testing.assert_close(weights(run), weights(train(base, "data.val=null")))
    for file in ("best", run.folder / "model_checkpoints/main/own.ckpt"):
        assert run.test(checkpoint=file)["test/loss"] == pytest.approx(run.best["value"], rel=1e-6)


@pytest.mark.parametrize("average", [{"name": "ema", "args": {"decay": 0.8}}, lambda: EMAWeightAveraging(decay=0.8)])
def test_an_average_of_a_merging_layer_is_validated_and_is_in_a_file_of_weights_only(average):
    own = lambda: ModelCheckpoint(monitor="val/loss", filename="own", save_weights_only=True)  # noqa: E731
    run = train(MERGING[0], AS_TESTED, {"callbacks": [average, own]})
    for file in ("best", run.folder / "model_checkpoints/main/own.ckpt"):
        assert run.test(checkpoint=file)["test/loss"] == pytest.approx(run.best["value"], rel=1e-6)


def test_a_merging_layer_that_is_frozen_is_saved_unmerged(tmp_path):
    stages = {"stages": [{"max_epochs": 1}, {"max_epochs": 2, "freeze": ["backbone"]}]}
    run = assert_resumes(tmp_path, [MERGING[0], AS_TESTED, stages], [12])
    assert run.test(checkpoint="last")["test/loss"] == pytest.approx(series(run, "val/loss")[-1], rel=1e-6)


SCHEDULE_FREE = PLAIN | {"optimizer": {"name": "schedulefree:AdamWScheduleFree", "args": {"lr": 0.05}}}


def test_a_schedule_free_optimizer_trains_as_in_its_own_loop_whenever_it_is_saved():
    torch.manual_seed(3)
    model, (x, y) = models.Net(), models.points().tensors
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=0.05)
    for _ in range(2):
        optimizer.train()
        for batch in zip(x.split(8), y.split(8), strict=True):
            optimizer.zero_grad()
            F.cross_entropy(model(batch[0]), batch[1]).backward()
            optimizer.step()
        optimizer.eval()
    live = models.Net()
    run, often = (train(SCHEDULE_FREE, "data.shuffle=false", f"checkpoint.every_steps={n}") for n in (0, 1))
    torch.testing.assert_close(run.load_model().state_dict(), model.state_dict())
    assert_identical(weights(often), weights(run))
    run = train(SCHEDULE_FREE, {"model": live})
    torch.testing.assert_close(live.state_dict(), run.load_model().state_dict())


def test_a_schedule_free_run_resumes_exactly_and_its_checkpoints_give_their_scores(tmp_path):
    users = [lambda: ModelCheckpoint(filename="own", every_n_train_steps=10)]
    run = assert_resumes(tmp_path, [SCHEDULE_FREE, AS_TESTED], [4, 5, 7], users)
    assert run.test()["test/loss"] == pytest.approx(run.best["value"], rel=1e-6)
    own = run.test(checkpoint=run.folder / "model_checkpoints/main/own.ckpt")
    assert own["test/loss"] == pytest.approx(series(run, "val/loss")[-1], rel=1e-6)


class SwitchesItself(models.Lit):
    def configure_optimizers(self):
        return schedulefree.AdamWScheduleFree(self.parameters(), lr=0.05)

    def on_train_epoch_start(self):
        super().on_train_epoch_start()
        self.trainer.optimizers[0].train()

    def on_train_epoch_end(self):
        self.trainer.optimizers[0].eval()


def test_a_module_that_switches_its_optimizer_itself_is_not_disturbed(tmp_path):
    base = PLAIN | {"model": SwitchesItself, "loss": None, "metrics": {}, "optimizer": None}
    run = assert_resumes(tmp_path, [base], [5, 8])
    assert_identical(weights(run), weights(train(base, "checkpoint.every_epochs=0")))


def test_the_best_checkpoint_has_the_weights_that_were_scored_and_not_those_that_were_then_pruned(tmp_path):
    pruning = [lambda: ModelPruning("l1_unstructured", amount=0.3, use_lottery_ticket_hypothesis=False)]
    run = assert_resumes(tmp_path, [PLAIN, AS_TESTED], [7], pruning)
    assert run.test()["test/loss"] == run.best["value"] != run.test(checkpoint="last")["test/loss"]


def test_an_average_is_pruned_and_saved_or_the_run_says_how(tmp_path):
    def pruning(permanent):
        return ModelPruning(
            "l1_unstructured", amount=0.3, use_lottery_ticket_hypothesis=False, make_pruning_permanent=permanent
        )

    run = assert_resumes(tmp_path, [PLAIN, AS_TESTED], [7], ["ema", lambda: pruning(False)])
    assert run.test()["test/loss"] == pytest.approx(run.best["value"], rel=1e-6)
    with pytest.raises(ConfigError, match="make_pruning_permanent: false"):
        train(PLAIN, {"callbacks": ["ema", pruning(True)]})


def test_a_live_average_does_not_replace_the_checkpoints_weights_in_an_evaluation():
    run = train(PLAIN, AS_TESTED, {"callbacks": [EMAWeightAveraging(decay=0.8)]}, "checkpoint.top_k=-1")
    first = run.validate(checkpoint="main-step5.ckpt")["val/loss"]
    assert first == pytest.approx(series(run, "val/loss")[0], rel=1e-6)


class Drifts(models.Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.zeros(3), persistent=False)

    def forward(self, x):
        out = super().forward(x) + self.shift
        if self.training:
            self.shift += torch.tensor([0.3, 0.0, -0.3])
        return out


def test_a_buffer_outside_the_state_dict_is_evaluated_as_it_was_averaged():
    run = train(PLAIN, AS_TESTED, {"model": Drifts, "callbacks": [lambda: EMAWeightAveraging(decay=0.8)]})
    assert run.test()["test/loss"] == pytest.approx(run.best["value"], rel=1e-6)


class CompilesInSetup(models.Lit):
    def setup(self, stage):
        if stage == "fit":
            self.net.backbone = torch.compile(self.net.backbone, backend="eager")


def test_an_average_from_before_a_child_was_compiled_is_what_is_evaluated():
    settings = {"model": CompilesInSetup, "callbacks": [lambda: EMAWeightAveraging(decay=0.8)]}
    run = train(LIT, settings, "checkpoint.monitor=val/loss")
    assert run.validate(checkpoint="best")["val/loss"] == pytest.approx(run.best["value"], rel=1e-6)


class Modes(pl.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        self.in_eval_mode = [name for name, each in module.model.named_modules() if not each.training]


def test_only_what_freeze_covers_goes_into_eval_mode():
    def build():
        model = models.Net(noisy=True)
        model.backbone.requires_grad_(False)
        return model.eval()

    train(PLAIN, {"model": build, "callbacks": [seen := Modes()]})
    assert seen.in_eval_mode == []
    train(PLAIN, {"model": build, "callbacks": [seen], "freeze": ["backbone.1"]})
    assert seen.in_eval_mode == ["backbone.1"]


@pytest.mark.parametrize(("stored_as", "precision"), [(torch.bfloat16, "32"), (torch.float16, "bf16-mixed")])
def test_weights_that_come_in_16_bits_train_in_32(stored_as, precision):
    settings = [PLAIN, AS_TESTED, f"precision={precision}", "optimizer.args.lr=1e-3"]
    run = train(*settings, {"model": lambda: models.Net().to(stored_as)})
    assert_identical(weights(run), weights(train(*settings, {"model": lambda: models.Net().to(stored_as).float()})))
    assert run.test()["test/loss"] == run.best["value"]


class BuildsInSetup(models.Lit):
    def setup(self, stage):
        if not hasattr(self, "more"):
            self.more = nn.Linear(3, 3).bfloat16()

    def forward(self, x):
        return self.more(self.net(x))


def test_so_do_layers_that_setup_builds_and_those_that_are_sharded():
    run = train(LIT, {"model": BuildsInSetup})
    assert_identical(run.load_model().state_dict(), weights(run))

    def sharded():
        half = {
            "model": lambda: models.Net(300).bfloat16(),
            "strategy": {"name": "fsdp", "args": {"build_megabytes": 0.001}},
        }
        return [train(PLAIN, half, more).metrics["val/loss"] for more in ({}, {"strategy": "ddp"})]

    found, expected = on_ranks(2, sharded)[0]
    assert found == pytest.approx(expected, rel=1e-5)


def test_a_frozen_base_stays_in_16_bits_under_a_head_in_32():
    class Headed(models.Net):
        def __init__(self):
            super().__init__()
            self.backbone.bfloat16().requires_grad_(False)

        def forward(self, x):
            return self.head(self.backbone(x.bfloat16()).float())

    assert weights(train(PLAIN, {"model": Headed}))["model.backbone.0.weight"].dtype == torch.bfloat16


def bart():
    sizes = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
    return transformers.BartForConditionalGeneration(transformers.BartConfig(vocab_size=20, d_model=8, **sizes))


class Wraps(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = bart()

    def forward(self, input_ids, labels=None):
        return self.inner(input_ids, labels=labels)


@pytest.mark.parametrize("build", [bart, Wraps])
def test_an_encoder_decoder_predicts_for_its_targets_or_says_that_it_needs_them(build):
    words = torch.randint(3, 20, (4, 9), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row[:6], "labels": row[6:]} for row in words]
    data = {"train": rows, "predict": rows, "batch_size": 2}
    run = train({"model": build, "data": {key: _listed(x) for key, x in data.items()}, "loggers": [], "max_epochs": 1})
    torch.testing.assert_close(run.predict(), run.load_model()(words[:, :6], labels=words[:, 6:].clone()).logits)
    with pytest.raises(ConfigError, match="needs labels or decoder_input_ids"):
        run.predict({"data": {"predict": _listed([{"input_ids": row[:6]} for row in words])}})


def _listed(value):
    return torch.utils.data.Subset(value, range(len(value))) if isinstance(value, list) else value
