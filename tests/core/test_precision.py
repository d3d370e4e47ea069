"""16-bit training, with the CPU's gradient scaler where a GPU would have its own."""

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

import zoo as models
from resuming import assert_resumes, interrupted
from support import PLAIN, assert_identical, checkpoint, series, train, weights
from trainrig import Engine, RunFailed
from trainrig._build.optimizer import build_optimizer
from trainrig._build.trainer import mention_tensor_cores

ADAM = {"optimizer": "adam"}


def scaled():
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024))


SCALED = {"trainer": {"plugins": [{"class_path": f"{__file__}:scaled"}]}}


def test_a_hook_sees_the_true_gradient_before_the_step():
    class Norms(pl.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            seen.append(float(torch.nn.utils.get_total_norm([each.grad for each in module.parameters()])))

    seen = []
    for precision in ({}, SCALED):
        train(PLAIN, ADAM, precision, {"callbacks": [Norms], "max_steps": 1})
    assert seen[1] == pytest.approx(seen[0], rel=0.01)


def overflowing(*rows):
    data = models.points()
    data.tensors[0][list(rows)] = torch.tensor([1e6, -1e6]).repeat(3)
    return {"data": {"train": data, "shuffle": False}}


def test_an_overflow_is_left_to_the_scaler_and_the_run_resumes_exactly(tmp_path, caplog):
    run = assert_resumes(tmp_path, [PLAIN, ADAM, SCALED, overflowing(9)], [2, 5])
    assert checkpoint(run)["MixedPrecision"]["scale"] == 1024 / 4
    assert all(each.isfinite().all() for each in weights(run).values())
    assert "not finite at step 2" in caplog.text


def test_a_loss_that_stays_nan_under_the_scaler_ends_the_run():
    with pytest.raises(RunFailed, match="NaN at step 10, and has not been finite since step 1"):
        train(PLAIN, SCALED, overflowing(*range(40)), "max_epochs=5")


def test_a_run_that_began_with_a_fused_optimizer_under_the_scaler_goes_on_to_the_same_weights(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("trainrig._build.setup.build_optimizer", lambda *args: build_optimizer(*args[:-1], True))
        whole, sources = train(PLAIN, ADAM, SCALED), interrupted(tmp_path, PLAIN, ADAM, SCALED)
    assert checkpoint(whole)["optimizer_states"][0]["param_groups"][0]["fused"]
    assert_identical(weights(train(*sources, resume=True)), weights(whole))


def test_ema_keeps_moving_in_true_bf16_and_resumes_exactly(tmp_path):
    class Reference(pl.Callback):
        average = None

        def on_train_batch_end(self, trainer, module, *_):
            weight = module.model.head.weight.detach().double()
            Reference.average = weight if Reference.average is None else Reference.average.lerp(weight, 0.001)

    ema = {"name": "ema", "args": {"decay": 0.999, "warmup": False}}
    run = train(PLAIN, "precision=bf16-true", {"callbacks": [ema, Reference]})
    torch.testing.assert_close(weights(run)["model.head.weight"].double(), Reference.average, rtol=0, atol=1e-6)
    assert run.load_model().head.weight.equal(Reference.average.bfloat16())
    assert_resumes(tmp_path, [PLAIN, "precision=bf16-true"], [3, 8], callbacks=[ema])


def test_matmul_precision_holds_for_the_run_alone_and_may_change_on_resume():
    class Looks(pl.Callback):
        def on_train_batch_start(self, trainer, module, *_):
            module.log("is_high", float(torch.get_float32_matmul_precision() == "high"))

    train(PLAIN, {"callbacks": [Looks]}, "max_epochs=1")
    run = train(PLAIN, {"callbacks": [Looks]}, "matmul_precision=high", resume=True)
    assert (series(run, "is_high"), torch.get_float32_matmul_precision()) == ([0] * 5 + [1] * 5, "highest")


@pytest.mark.parametrize("setting", ["seed=1", "matmul_precision=highest", "precision=bf16"])
def test_idle_tensor_cores_are_mentioned_unless_the_config_has_chosen(caplog, setting):
    gpu = type("Gpu", (), {"name": "cuda", "has_native_bf16": lambda index: True})
    mention_tensor_cores(Engine.from_config(PLAIN, setting)._plan, type("Hardware", (), {"device": gpu, "index": 0}))
    assert ("matmul_precision: high" in caplog.text) == (setting == "seed=1")
