"""Started on each rank: many runs, for the price of one start. Each part asserts, and rank 0 lists those passed."""

import contextlib
import copy
import os
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor

sys.path.insert(0, str(Path(__file__).parents[1]))
import language
import zoo as models
from language import LIT_LM, PLAIN_LM, named, timeless
from support import LIT, PLAIN, REPO, assert_identical, series, train, zoo
from trainrig import ConfigError, Engine, Interrupted, Run

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
FSDP = {"strategy": {"name": "fsdp", "args": {"build_megabytes": 0.001}}}
ADAM = {"optimizer": {"name": "adamw", "args": {"lr": 0.01, "eps": 1e-3}}, "data": {"batch_size": 2}}
NOISY = {"model": named("LM", dropout=0.2)}


def state(run, **which):
    torch.distributed.barrier()
    return run.load_model(**which).state_dict()


def assert_like_ddp(*sources, tolerance=1e-5, sharding=FSDP):
    whole, sharded = train(*sources, "strategy=ddp"), train(*sources, sharding)
    torch.testing.assert_close(state(sharded), state(whole), atol=tolerance, rtol=tolerance)
    assert timeless(sharded) == [pytest.approx(row, rel=10 * tolerance, abs=tolerance) for row in timeless(whole)]
    return whole, sharded


class HoldsOnlyItsShare(pl.Callback):
    def on_validation_start(self, trainer, module):
        if trainer.sanity_checking or not isinstance(module.model.gate, DTensor):
            return
        moments = [each["exp_avg"] for each in trainer.optimizers[0].state.values()]
        for tensors in (list(module.parameters()), moments):
            assert sum(each.to_local().numel() for each in tensors) < 1.15 * sum(map(torch.numel, tensors)) / SIZE

    def on_validation_batch_end(self, trainer, module, *_):
        assert len({type(each.up.weight) for each in module.model.blocks}) == 1
        assert isinstance(module.model.blocks[0].up.weight, DTensor) == (
            type(trainer.strategy).__name__ != "DdpStrategy"
        )


def a_plain_module_with_accumulation_clipping_and_ema_matches_ddp():
    extras = {"accumulate": 3, "trainer": {"gradient_clip_val": 0.3}, "recompute": ["blocks"]}
    _, run = assert_like_ddp(PLAIN_LM, ADAM, NOISY, extras, {"callbacks": ["ema", "grad_norm", HoldsOnlyItsShare]})
    assert min(series(run, "train/grad_norm")) > 0.3


def a_lightning_module_matches_ddp_with_unequal_calls():
    assert_like_ddp(LIT_LM, "data.batch_size=2")


def buffers_metrics_tests_and_predictions_match_ddp_when_a_rank_has_no_sample():
    few = {"val": zoo("points", n=1), "test": zoo("points", n=SIZE * 4 + 1, seed=5), "batch_size": 4}
    whole, sharded = assert_like_ddp(PLAIN, {"model": zoo("Net", noisy=True), "data": few})
    assert sharded.test() == pytest.approx(whole.test(), rel=1e-4)
    torch.testing.assert_close(sharded.predict(), whole.predict())


def tokens_weigh_the_same_on_any_number_of_ranks():
    rows = language.rows(4 * SIZE)
    torch.manual_seed(3)
    model = language.LM()
    model(**language.padded(rows))["loss"].backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    expected = model(**language.padded(language.rows(7, seed=1)))["loss"].item()
    for strategy in (FSDP, "strategy=ddp"):
        run = train(
            PLAIN_LM,
            strategy,
            {"data": {"train": named("rows", n=len(rows)), "batch_size": 2}},
            "accumulate=2",
            "max_epochs=1",
        )
        torch.testing.assert_close(state(run), model.state_dict())
        assert run.metrics["val/loss"] == pytest.approx(expected, rel=1e-5)


STAGES = [
    {"freeze": ["blocks.0", "embedding"], "checkpoint": {"monitor": "val/loss"}},
    {"start_from": "best", "keep_optimizer": True},
]


def stages_freeze_and_trained_only_match_ddp():
    whole, sharded = assert_like_ddp(
        PLAIN_LM, ADAM, {"stages": STAGES, "max_epochs": 1}, "checkpoint.trained_only=true"
    )
    name = f"stage1-step{whole.record['stages'][0]['steps']}.ckpt"
    assert "model.blocks.0.up.weight" not in torch.load(sharded.folder / "checkpoints" / name)["state_dict"]
    torch.testing.assert_close(state(sharded, checkpoint=name), state(whole, checkpoint=name), atol=1e-5, rtol=1e-5)


def bf16_and_replicas_match_ddp():
    assert_like_ddp(PLAIN_LM, ADAM, "precision=bf16-mixed", "max_epochs=1", tolerance=5e-3)
    assert_like_ddp(PLAIN_LM, ADAM, "precision=bf16-true", "max_epochs=1", tolerance=5e-2)
    assert_like_ddp(PLAIN_LM, ADAM, "max_epochs=1", sharding={"strategy": {"name": "fsdp", "args": {"replicas": 2}}})


class Stops(pl.Callback):
    batches_left = None

    def on_train_batch_end(self, *_):
        Stops.batches_left -= 1
        if Stops.batches_left == 0 and RANK == SIZE - 1:
            os.kill(os.getpid(), signal.SIGTERM)


def stopped(name, sources, batch):
    sources = [*sources, {"callbacks": ["ema", Stops], "version": f"{name}{batch}"}]
    Stops.batches_left = batch
    with pytest.raises(Interrupted):
        train(*sources)
    return sources


def a_resume_is_exact_within_an_epoch_and_between_stages():
    sources = [PLAIN_LM, FSDP, ADAM, NOISY, {"stages": STAGES, "max_epochs": 1, "accumulate": 2}]
    whole = train(*sources, {"callbacks": ["ema"]})
    batches = 12 // SIZE
    for batch in (1, batches, batches + 1):
        resumed = train(*stopped("exact", sources, batch), resume=True)
        assert_identical(state(resumed), state(whole))
        assert timeless(resumed) == timeless(whole)


def verify_passes():
    for strategy in (FSDP, "strategy=ddp"):
        Engine.from_config(LIT, strategy, {"model": zoo("Lit", noisy=True), "max_steps": 6}).verify()


def a_run_changes_strategy_on_resume_and_is_branched():
    sources = [PLAIN_LM, ADAM]
    whole = train(*sources, FSDP, {"callbacks": ["ema"]})
    for name, first, then in (("out", FSDP, "strategy=ddp"), ("in", "strategy=ddp", FSDP)):
        resumed = train(*stopped(name, [*sources, first], 3), then, resume=True)
        torch.testing.assert_close(state(resumed), state(whole))
    half = train(*sources, FSDP, {"callbacks": ["ema"], "max_epochs": 1})
    for strategy in (FSDP, "strategy=ddp"):
        branch = Engine.from_config(*sources, strategy, {"callbacks": ["ema"]}).train(parent=half)
        torch.testing.assert_close(state(branch), state(whole))


def the_fixture_of_this_format_resumes():
    Engine.from_config(PLAIN).validate()  # It brings the group up.
    if RANK == 0:
        shutil.copytree(REPO / "tests/fixtures/sharded", "fixture")
    torch.distributed.barrier()
    with contextlib.chdir("fixture"):
        old = Run.open("runs/fixture/v0")
        assert old.status == "interrupted" and old.load_model()(torch.zeros(1, 4)).shape == (1, 2)
        resumed, whole = train("config.yaml", resume=True), train("config.yaml")
        assert resumed.folder == old.folder
        torch.testing.assert_close(state(resumed), state(whole))  # Another processor may round differently.


class Intricate(nn.Module):
    """Its constructor copies layers, reads weights back, and keeps views of them."""

    most_whole = 0

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(6, 48)
        view = self.first.weight.data[40:]
        layer = nn.TransformerEncoderLayer(48, 2, 64, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 8)
        view.fill_(0.25)
        del view
        self.last = nn.Linear(48, 3)
        self.twin = nn.Parameter(self.encoder.layers[0].linear1.weight.detach().clone())
        self.apply(self._initialise)
        self.hidden = [copy.deepcopy(self.encoder.layers[1]), nn.Linear(48, 48), nn.Linear(48, 48)]
        self.encoder.layers[2].load_state_dict(self.encoder.layers[5].state_dict())

    def _initialise(self, module):
        if isinstance(module, nn.Linear) and module is not self.first:
            nn.init.orthogonal_(module.weight)
            module.weight.data /= module.weight.norm()
        whole = sum(each.numel() for each in self.parameters() if type(each) is nn.Parameter)
        Intricate.most_whole = max(Intricate.most_whole, whole / sum(each.numel() for each in self.parameters()))

    def forward(self, x):
        x = self.encoder(self.first(x)[:, None])[:, 0]
        return self.last(self.hidden[1](x) + (x @ self.twin.T)[:, :48])


def any_constructor_gives_its_own_weights_and_is_never_whole():
    run = train(PLAIN, FSDP, {"model": Intricate, "max_steps": 1}, "optimizer.args.lr=0")
    assert 0 < Intricate.most_whole < 0.25
    torch.manual_seed(3)
    assert_identical(state(run), Intricate().state_dict())


def a_model_checkpoint_of_the_users_has_whole_weights():
    saver = {"name": "lightning.pytorch.callbacks:ModelCheckpoint", "args": {"filename": "mine"}}
    run = train(LIT_LM, FSDP, {"callbacks": [saver], "max_epochs": 1})
    (file,) = (run.folder / "model_checkpoints").rglob("mine.ckpt")
    assert_identical(language.LitLM.load_from_checkpoint(file).state_dict(), state(run, checkpoint="last"))


def _one_bad_sample():
    points = models.points()
    points.tensors[0][9, 0] = torch.nan
    return points


def a_bad_step_is_skipped_on_all_ranks():
    _, run = assert_like_ddp(PLAIN, {"data": {"train": _one_bad_sample}, "on_nan": "skip"})
    assert run.metrics["train/skipped_steps"] == 2


class Scalar(models.Net):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(1.0))


class Reaches(models.Net):
    def forward(self, x):
        return self.head(x @ self.backbone[0].weight.T)


class Manual(models.Lit):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False


class KeepsAList(models.Lit):
    def __init__(self):
        super().__init__()
        self.trained = list(self.parameters())

    def configure_optimizers(self):
        return torch.optim.SGD(self.trained, lr=0.1)


class Clamped(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


class WritesWeights(nn.Module):
    """In a unit, and outside any."""

    def __init__(self, rebinds=False):
        super().__init__()
        self.blocks, self.head, self.rebinds = nn.Sequential(Clamped(6, 9), nn.Tanh()), nn.Linear(9, 3), rebinds

    def forward(self, x):
        with torch.no_grad():
            self.head.weight.copy_(nn.functional.normalize(self.head.weight))
        if self.rebinds:
            self.head.bias.data = self.head.bias.data / 2
        return self.head(self.blocks(x))


class Decays(pl.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        for weight in module.parameters():
            weight.data -= weight.data / 10
        head = module.model.head
        module.log_dict({"norm": head.weight.norm().item(), "sum": float(head.weight.detach().sum())})
        module.log_dict({"largest": head.weight.grad.abs().max().item(), "tensor": head.weight.detach().norm()})


class ReadsAlone(pl.Callback):
    def on_train_start(self, trainer, module):
        if RANK == 0:
            with pytest.raises(ConfigError, match=r"Call .item\(\) or .full_tensor\(\) on every rank"):
                module.model.head.weight.square().sum().item()


class Rebinds(pl.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        for weight in module.parameters():
            weight.data = weight.data / 2


class Penalised(models.Lit):
    def training_step(self, batch, batch_idx):
        return self.net(batch[0]).mean() + sum(each.square().sum() for each in self.parameters())


def weights_that_are_written_by_hand_match_ddp():
    _, run = assert_like_ddp(PLAIN, {"model": WritesWeights, "callbacks": [Decays]})
    assert {"norm", "sum", "largest", "tensor"} <= run.metrics.keys()
    assert not {"data", "item"} & vars(DTensor).keys()


def a_sum_that_one_rank_reads_alone_is_an_error_and_no_hang():
    with mock.patch("trainrig_fsdp.writes._LONGEST_WAIT", 0.1):
        train(PLAIN, FSDP, {"callbacks": [ReadsAlone], "max_steps": 1})


def what_cannot_work_is_refused_before_training():
    swa = {"name": "lightning.pytorch.callbacks:StochasticWeightAveraging", "args": {"swa_lrs": 0.1}}
    for message, *sources in (
        ("a scalar cannot be sharded, as temperature is", PLAIN, {"model": Scalar}),
        ("uses them otherwise.* strategy.args.units", PLAIN, {"model": Reaches}),
        ("uses them otherwise.* strategy.args.units", LIT, {"model": Penalised}),
        ("would be lost. Write in place", PLAIN, {"model": WritesWeights(rebinds=True)}),
        ("would be lost. Write in place", PLAIN, {"callbacks": [Rebinds]}),
        ("Use automatic optimization", LIT, {"model": Manual}),
        ("would never train", LIT, {"model": KeepsAList}),
        ("StochasticWeightAveraging cannot work", PLAIN, {"callbacks": [swa]}),
        ("LBFGS needs them whole", PLAIN, "optimizer.name=torch.optim:LBFGS"),
        ("no submodule with weights matches 'layers'", PLAIN, "strategy.args.units=[layers]"),
        ("cannot form 5 equal groups", PLAIN, "strategy.args.replicas=5"),
    ):
        with pytest.raises(ConfigError, match=message):
            Engine.from_config(sources[0], FSDP, *sources[1:]).check()
    Engine.from_config(PLAIN, FSDP, {"model": Reaches}, "strategy.args.units=[]").check()


ON_ANY = [
    a_plain_module_with_accumulation_clipping_and_ema_matches_ddp,
    a_lightning_module_matches_ddp_with_unequal_calls,
    buffers_metrics_tests_and_predictions_match_ddp_when_a_rank_has_no_sample,
    tokens_weigh_the_same_on_any_number_of_ranks,
    a_resume_is_exact_within_an_epoch_and_between_stages,
    any_constructor_gives_its_own_weights_and_is_never_whole,
]
ON_TWO = [
    stages_freeze_and_trained_only_match_ddp,
    bf16_and_replicas_match_ddp,
    verify_passes,
    weights_that_are_written_by_hand_match_ddp,
    a_run_changes_strategy_on_resume_and_is_branched,
    a_model_checkpoint_of_the_users_has_whole_weights,
    a_bad_step_is_skipped_on_all_ranks,
    the_fixture_of_this_format_resumes,
    what_cannot_work_is_refused_before_training,
    a_sum_that_one_rank_reads_alone_is_an_error_and_no_hang,  # Last, as it spoils the group in which ranks meet.
]

if __name__ == "__main__":
    for part in ON_ANY + (ON_TWO if SIZE == 2 else []):
        if not sys.argv[1:] or any(word in part.__name__ for word in sys.argv[1:]):
            part()
            if RANK == 0:
                with open("passed", "a") as file:
                    print(part.__name__, file=file)
