import copy
import logging
import math
import os
import pickle
import random
import shutil
import sys
import warnings

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning.pytorch.cli import OptimizerCallable
from sklearn.metrics import accuracy_score, log_loss
from torch import nn
from torch.utils.data import DataLoader, Subset

import zoo as models
from support import LIT, PLAIN, assert_identical, checkpoint, record, train, weights, zoo
from trainrig import ConfigError, Engine, Run, RunFailed


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize(
    ("slot", "make"),
    [
        ({"name": "sgd", "args": {"lr": 0.1, "momentum": 0.9}}, lambda p: torch.optim.SGD(p, 0.1, 0.9)),
        ({"name": "adamw", "args": {"fused": False}}, torch.optim.AdamW),
        ("adamw", lambda p: torch.optim.AdamW(p, fused=True)),
        ("rmsprop", torch.optim.RMSprop),
    ],
)
def test_weights_equal_those_of_a_hand_written_loop(slot, make, accumulate):
    seen = models.Recorder()
    settings = {
        "model": zoo("Net", noisy=True),
        "optimizer": slot,
        "accumulate": accumulate,
        "callbacks": [seen],
    }
    run = train(PLAIN | {"optimizer": None}, settings)

    torch.manual_seed(3)
    net = models.Net(noisy=True)
    optimizer = make(net.parameters())
    torch.manual_seed(3)
    for index, (x, y) in enumerate(seen.batches):
        batches_in_step = 1 if index % 5 == 4 else accumulate
        (nn.functional.cross_entropy(net(x), y) / batches_in_step).backward()
        if (index % 5 + 1) % accumulate == 0 or index % 5 == 4:
            optimizer.step()
            optimizer.zero_grad()
    assert_identical(run.load_model().state_dict(), net.state_dict())


def test_a_lightning_module_trains_as_under_the_stock_trainer():
    loader = DataLoader(models.points(), 8)
    run = train(LIT, {"model": zoo("Lit", schedule="one_cycle"), "data": {"module": None, "train": loader}})
    torch.manual_seed(3)
    module = models.Lit(schedule="one_cycle")
    pl.Trainer(max_epochs=2, accelerator="cpu", logger=False, enable_checkpointing=False).fit(module, loader)
    assert_identical(weights(run), module.state_dict())
    stock = pl.Trainer(accelerator="cpu", logger=False)
    assert (
        stock.test(models.Lit(), loader, ckpt_path=run.folder / "checkpoints" / "last.ckpt")[0]["test/accuracy"] > 0.5
    )
    loaded = models.Lit.load_from_checkpoint(run.folder / "checkpoints" / "last.ckpt")
    assert_identical(loaded.state_dict(), module.state_dict())


def test_each_epoch_has_every_sample_once_in_a_new_order():
    seen = models.Recorder()
    train(PLAIN, {"callbacks": [seen], "data": {"train": Subset(models.points(), range(1, 38))}})
    epochs = [torch.cat([x[:, 0] for x, _ in seen.batches[start : start + 5]]).tolist() for start in (0, 5)]
    assert epochs[0] != epochs[1]
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(models.points().tensors[0][1:38, 0].tolist())


def test_metrics_and_predictions_equal_scikit_learns():
    run = train(PLAIN, {"data": {"val_other": zoo("points", n=11, seed=2)}})
    x, y = models.points(11, 2).tensors
    logits = run.load_model()(x).detach()
    expected = {"loss": log_loss(y, logits.softmax(1)), "accuracy": accuracy_score(y, logits.argmax(1))}
    assert run.test() == pytest.approx({f"test/{name}": value for name, value in expected.items()})
    for prefix in ("val_other", "test"):
        assert {name: run.metrics[f"{prefix}/{name}"] for name in expected} == pytest.approx(expected)
    torch.testing.assert_close(run.predict(), logits)


def test_further_validation_sets_of_a_lightning_module_get_their_own_names():
    data = {
        "module": None,
        "train": zoo("points"),
        "val": zoo("points", seed=1),
        "val_hard": zoo("points", seed=2),
    }
    names = train(LIT, {"data": data}).metrics
    assert {name for name in names if "val" in name} == {
        "val/loss",
        "val/accuracy",
        "val_hard/loss",
        "val_hard/accuracy",
    }


def test_max_steps_counts_windows_with_two_optimizers():
    run = train(LIT, {"model": zoo("Gan"), "data": None, "max_steps": 7})
    assert [row["step"] for row in run.history] == list(range(1, 8))
    assert [state["state"][0]["step"] for state in checkpoint(run)["optimizer_states"]] == [7, 7]


class ReturnsItsLoss(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.eval()

    def forward(self, features, labels=None):
        logits = super().forward(features)
        assert self.training == torch.is_grad_enabled()
        return {
            "logits": logits,
            "loss": None if labels is None else nn.functional.cross_entropy(logits, labels),
        }


@pytest.mark.parametrize("loss", [None, "torch.nn.functional:cross_entropy"])
def test_mapping_batches_and_models_that_carry_their_loss(loss):
    rows = [{"features": x, "labels": y} for x, y in models.points()]
    run = train(PLAIN, {"model": ReturnsItsLoss, "loss": loss, "data": dict.fromkeys(("train", "val", "test"), rows)})
    assert run.metrics["val/accuracy"] == pytest.approx(
        accuracy_score([r["labels"] for r in rows], run.predict().argmax(1))
    )


def test_parameter_groups_multiply_rate_and_decay():
    groups = [{"match": "backbone", "lr_mult": 0.1}, {"match": "*.bias", "weight_decay_mult": 0}]
    run = train(PLAIN, {"optimizer": {"args": {"weight_decay": 0.5}, "groups": groups}})
    found = {g["name"]: (g["lr"], g["weight_decay"]) for g in checkpoint(run)["optimizer_states"][0]["param_groups"]}
    assert found == {
        "default": (0.1, 0.5),
        "backbone": (0.1 * 0.1, 0.5),
        "backbone+*.bias": (0.1 * 0.1, 0),
        "*.bias": (0.1, 0),
    }
    assert run.metrics["lr/backbone"] == pytest.approx(0.01)


def test_stages_freeze_count_on_and_hand_over():
    torch.manual_seed(3)
    first = models.Net(noisy=True).state_dict()
    stages = [
        {"name": "head", "freeze": ["backbone.*"]},
        {"name": "all", "max_steps": 3, "data": {"batch_size": 4}},
    ]
    run = train(PLAIN, {"model": zoo("Net", noisy=True), "stages": stages})
    after_head, last = weights(run, "head-step10"), weights(run)
    for key, value in first.items():
        assert torch.equal(after_head[f"model.{key}"], value) == key.startswith("backbone"), key
        if key != "backbone.0.bias":  # BatchNorm cancels it, so it has no gradient.
            assert not torch.equal(last[f"model.{key}"], after_head[f"model.{key}"]), key
    assert [(r["stage"], r["epoch"], r["step"]) for r in run.history[9:11]] == [
        ("head", 1, 10),
        ("all", 2, 11),
    ]
    assert [(s["name"], s["batch_size"], s["steps"]) for s in record(run)["stages"]] == [
        ("head", 8, 10),
        ("all", 4, 3),
    ]


@pytest.mark.parametrize(("start", "file"), [("best", "a-step5"), ("last", "a-step10")])
def test_a_stage_starts_from_the_best_or_the_last_weights(start, file):
    stages = [{"name": "a"}, {"name": "b", "start_from": start, "optimizer": {"args": {"lr": 0}}}]
    settings = {
        "callbacks": [zoo("Scripted", values=[1, 2])],
        "checkpoint": {"monitor": "val/scripted", "mode": "min", "top_k": 2},
    }
    run = train(PLAIN, settings, {"stages": stages})
    assert_identical(weights(run), weights(run, file))


@pytest.mark.parametrize(("keep", "steps"), [(True, [10, 10, 20, 20]), (False, [10] * 4)])
def test_optimizer_state_is_kept_by_parameter_name(keep, steps):
    run = train(PLAIN, {"optimizer": "adam", "stages": [{"freeze": ["backbone"]}, {"keep_optimizer": keep}]})
    state = checkpoint(run)["optimizer_states"][0]["state"]
    assert [state[index]["step"] for index in range(4)] == steps


class MakesItsStateOnce(torch.optim.SGD):
    """As Adagrad does in older versions of torch."""

    def __init__(self, params, lr: float = 0.1):
        super().__init__(params, lr)
        self.state.update({each: {"count": torch.zeros(())} for group in self.param_groups for each in group["params"]})

    def step(self, closure):
        for each in self.param_groups[0]["params"]:
            self.state[each]["count"] += 1
        return super().step(closure)


@pytest.mark.parametrize("how", ["stage", "branch"])
def test_a_thawed_parameter_has_the_state_that_the_optimizer_was_built_with(how):
    sources, frozen = [PLAIN, {"optimizer": MakesItsStateOnce}], {"freeze": ["backbone"]}
    if how == "stage":
        run = train(*sources, {"stages": [frozen, {"keep_optimizer": True}]})
    else:
        run = Engine.from_config(*sources, "max_epochs=4").train(parent=train(*sources, frozen))
    state = checkpoint(run)["optimizer_states"][0]["state"]
    assert [state[index]["count"] for index in range(4)] == [10, 10, 20, 20]


def test_an_exception_reaches_callbacks_and_loggers_and_marks_the_run(tmp_path):
    class Logger(pl.loggers.logger.DummyLogger):
        statuses = ()

        def finalize(self, status):
            self.statuses += (status,)

    seen, logger = models.Recorder(), Logger()
    models.arm(tmp_path / "fuse", 13, "raise")
    with pytest.raises(ArithmeticError):
        train(PLAIN, {"callbacks": [seen, zoo("Fault", fuse="fuse")], "loggers": [logger], "stages": [{}, {}]})
    assert [type(error) for error in seen.errors] == [ArithmeticError]
    assert logger.statuses == ("failed",)
    assert record(Run.open("runs/t"))["error"] == "ArithmeticError: the planned fault"
    assert Run.open("runs/t").status == "failed"


@pytest.mark.parametrize(("poisoned", "complaint"), [("loss", "loss is NaN at step 7"), ("gradient", "NaN at step 7")])
def test_nan_stops_the_run_and_replaces_no_checkpoint(poisoned, complaint):
    class Poison(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if trainer.global_step == 6 and poisoned == "loss":
                batch[0].fill_(math.nan)

        def on_before_optimizer_step(self, trainer, module, optimizer):
            if trainer.global_step == 6:
                module.model.head.bias.grad.fill_(math.nan)

    with pytest.raises(RunFailed, match=complaint):
        train(PLAIN, {"callbacks": [Poison], "checkpoint": {"every_steps": 1}, "max_steps": 7})
    run = Run.open("runs/t")
    assert (run.status, checkpoint(run)["trainrig"]["step"]) == ("failed", 6)
    assert all(value.isfinite().all() for value in weights(run).values())


BAD = [
    ("model.args.hiden=3", "takes no argument 'hiden'. Did you mean 'hidden'?"),
    ("model.args.hidden=many", "should be a number"),
    ("model=nowhere.py:Net", "there is no file"),
    ("model=no_such_package:Net", "cannot import no_such_package"),
    ("loss=torch.nn:CrossEntropyLos", "Did you mean 'CrossEntropyLoss'?"),
    ("model=collections:OrderedDict", "where a Module is needed"),
    ("loss=null", "none is named"),
    ("loss.args.reduction=none", "should be one number"),
    ("metrics.accuracy.args.task=nonsense", "refuses its arguments"),
    ("data.train.args.n=0", "data set is empty"),
    ("data.val.args.n=0", "data set is empty"),
    ("data={batch_size: 64, drop_last: true}", "no whole batch"),
    ("data=null", "no training data"),
    (
        "checkpoint.monitor=val/acuracy",
        "never logged. Did you mean 'val/accuracy'? These are: train/loss, val/accuracy",
    ),
    ("callbacks=[{name: early_stopping, args: {monitor: f1}}]", "'f1' is never logged"),
    ("freeze=[nothing.*]", "no parameter matches"),
    ("freeze=['*']", "nothing to train"),
    ("optimizer={name: sgd, args: {nesterov: true}}", "Nesterov"),
    ("optimizer={name: nadam, args: {lrr: 1}}", "Did you mean 'lr'?"),
    ("schedulers=[{name: exponential, args: {gamma: 0.5}, monitor: val/loss}]", "watches no metric"),
    ("schedulers=[{name: polynomial, begin: 50}]", "would never act"),
    ("trainer.gradient_clip_vall=1", "Did you mean 'gradient_clip_val'?"),
    ("trainer.limit_train_batches=1.5", "limit_train_batches"),
    ("trainer.val_check_interval=50", "val_check_interval"),
    ("strategy=single_device devices=2", "runs one process, not 2"),
    ("num_nodes=2", "torchrun"),
    ("stages=[{}, {freeze: [nothing]}]", "stages[1].freeze[0]: no parameter matches"),
    ("stages=[{}, {data: {train: {args: {n: 0}}}}]", "data set is empty"),
    ("stages=[{}, {schedulers: [{name: cyclic, args: {base_lr: 9}}]}]", "above max_lr"),
    ("work_dir=plain.json", "cannot create"),
]
if not torch.cuda.is_available():
    BAD.append(("accelerator=cuda", "cuda is unavailable"))


@pytest.mark.parametrize(("overrides", "message"), BAD)
def test_bad_input_exits_2_and_leaves_nothing(engine, config_file, tmp_path, overrides, message):
    done = engine("train", config_file, *(overrides.split(" ") if "devices" in overrides else [overrides]))
    assert (done.status, "Traceback" in done.err) == (2, False)
    assert message in done.err
    assert [file.name for file in tmp_path.iterdir()] == ["plain.json"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": "torch.nn:MSELoss"}, "computes its own loss"),
        ({"checkpoint": {"monitor": "val/los"}}, "Did you mean 'val/loss'"),
        ({"stages": [{}, {"checkpoint": {"monitor": "val/acc"}}]}, "never logged"),
        ({"model": zoo("Lit", schedule="plateau"), "schedulers": ["polynomial"]}, "its own schedulers"),
        ({"model": zoo("Gan"), "data": None, "accumulate": 2}, "manual optimization"),
    ],
)
def test_bad_input_with_a_lightning_module_shows_before_training(tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        train(LIT, settings)
    assert not list(tmp_path.iterdir())


def test_a_monitor_that_only_training_can_refute_fails_after_one_epoch():
    with pytest.raises(ConfigError, match=r"'nothing' is never logged.*train_loss_epoch"):
        train(LIT, "checkpoint.monitor=nothing")
    assert len(Run.open("runs/t").history) <= 5


def test_a_failure_in_the_users_code_keeps_its_traceback(tmp_path):
    (tmp_path / "mine.py").write_text("def net():\n    raise ValueError('my own bug')\n")
    with pytest.raises(ValueError, match="my own bug"):
        train(PLAIN, "model=mine.py:net")


def test_an_existing_run_is_never_overwritten():
    assert [train(PLAIN).folder.name for _ in range(2)] == ["v0", "v1"]
    with pytest.raises(ConfigError, match="never overwritten"):
        train(PLAIN, "version=v1")


def test_check_runs_every_stage_and_leaves_nothing(tmp_path):
    seen, model = models.Recorder(), models.Net()
    settings = {
        "stages": [{}, {"start_from": "best"}],
        "checkpoint": {"monitor": "val/loss"},
        "loggers": ["csv"],
    }
    before = copy.deepcopy(model.state_dict())
    Engine.from_config(PLAIN, settings, {"callbacks": [seen], "model": model, "max_epochs": 500}).check()
    assert (len(seen.batches), len(seen.validations)) == (6, 2)
    assert not list(tmp_path.iterdir())
    assert_identical(model.state_dict(), before)


def test_a_run_leaves_no_global_state_and_no_noise(caplog):
    def state():
        generators = (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
        lightning = logging.getLogger("lightning.pytorch.utilities.rank_zero").level
        return (
            dict(os.environ),
            list(sys.path),
            generators,
            torch.are_deterministic_algorithms_enabled(),
            lightning,
        )

    train(PLAIN, "trainer.deterministic=true")  # Imports may set variables.
    before = state()
    with warnings.catch_warnings(record=True) as caught, caplog.at_level(logging.INFO):
        warnings.simplefilter("always")
        train(PLAIN, "trainer={deterministic: true, log_every_n_steps: 50}", "stages=[{freeze: [backbone]}, {}]")
    assert state() == before
    assert [str(each.message) for each in caught] == []
    assert caplog.messages == []


def test_a_lightning_module_keeps_its_modes_and_lightnings_warning():
    module = models.Lit(noisy=True)
    module.net.backbone.eval()
    with pytest.warns(UserWarning, match="in eval mode"):
        train(LIT, {"model": module})
    assert module.net.backbone[1].num_batches_tracked == 0


def test_a_moved_run_works_from_its_copy_of_the_source(tmp_path):
    project = tmp_path / "projet été"
    (project / "parts").mkdir(parents=True)
    (project / "parts" / "layers.py").write_text("import torch\nclass Mine(torch.nn.Linear): pass\n")
    (project / "model.py").write_text("from parts.layers import Mine\ndef net(): return Mine(6, 3)\n")
    (project / "data.py").write_text(
        "import torch\ndef rows(): return [(torch.full((6,), i / 9), i % 3) for i in range(9)]\n"
    )
    (project / "unused.py").write_text("")
    (project / "c.yaml").write_text(
        "model: model.py:net\nloss: torch.nn:CrossEntropyLoss\nmax_epochs: 1\nloggers: []\n"
        "data: {train: data:rows, test: data:rows}\n"
    )
    run = train(project / "c.yaml")
    expected = run.test()
    assert sorted(file.name for file in run.folder.glob("source/**/*.*")) == [
        "data.py",
        "layers.py",
        "model.py",
    ]
    assert not list(project.rglob("__pycache__"))
    shutil.rmtree(project)
    moved = Run.open(shutil.move(run.folder, tmp_path / "elsewhere"))
    assert moved.test() == expected
    assert type(pickle.loads(pickle.dumps(moved.load_model()))).__name__ == "Mine"


def test_two_projects_may_each_have_a_model_py(tmp_path):
    for width in (3, 4):
        (tmp_path / f"p{width}").mkdir()
        (tmp_path / f"p{width}/model.py").write_text(f"import torch\ndef net(): return torch.nn.Linear(6, {width})\n")
        assert train(PLAIN, f"model=p{width}/model.py:net", "metrics=null").load_model().out_features == width


def test_a_run_of_live_objects_says_that_it_needs_them_again():
    run = train(PLAIN, {"model": models.Net()})
    assert record(run)["live_objects"] == ["model"]
    with pytest.raises(ConfigError, match="needs them again: model"):
        Run.open(run.folder).load_model()
    assert Run.open(run.folder).test({"model": models.Net()}) == run.test()


class Injected(models.Lit):
    def __init__(self, net: nn.Module, optimizer: OptimizerCallable, sizes: tuple = (), flag=True, **rest):
        super().__init__()
        self.net, self.make_optimizer, self.got = net, optimizer, (sizes, flag, rest)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def test_lightning_cli_sections_are_read():
    model = {
        "class_path": f"{__name__}.Injected",
        "init_args": {
            "net": {"class_path": "zoo.Net", "init_args": {"hidden": 5}},
            "optimizer": {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.25}},
            "sizes": [1, 2],
            "flag": "no",
        },
        "dict_kwargs": {"word": "no"},
    }
    run = train(LIT | {"model": model, "data": {"class_path": "zoo.Data", "init_args": {"batch_size": 20}}})
    loaded = run.load_model()
    assert (loaded.net.head.in_features, loaded.got) == (5, ((1, 2), False, {"word": "no"}))
    assert (run.metrics["lr"], record(run)["step"]) == (0.25, 4)


def test_lightnings_own_callbacks_loggers_and_strategies_work_by_import_path(tmp_path):
    settings = {
        "strategy": "lightning.pytorch.strategies:SingleDeviceStrategy",
        "loggers": [{"name": "lightning.pytorch.loggers:CSVLogger", "args": {"save_dir": "logs"}}],
        "callbacks": [f"lightning.pytorch.callbacks:{name}" for name in ("ModelCheckpoint", "LearningRateMonitor")],
        "stages": [{"name": "a"}, {"name": "b"}],
    }
    run = train(PLAIN, settings)
    assert [file.parent.name for file in sorted(run.folder.glob("model_checkpoints/*/*.ckpt"))] == ["a", "b"]
    assert "lr-SGD" in run.metrics
    steps = np.genfromtxt(next(tmp_path.glob("logs/**/metrics.csv")), delimiter=",", names=True)["step"]
    assert (list(steps) == sorted(steps), steps[-1]) == (True, 20)


def test_data_settings_apply_to_a_data_modules_loaders():
    module = models.Data()
    run = train(LIT, {"data": {"module": module, "batch_size": 12, "drop_last": True}, "sampler": "sequential"})
    assert (record(run)["step"], module.batch_size) == (6, 8)


def convolutional():
    return nn.Sequential(nn.Unflatten(1, (2, 3, 1)), nn.Conv2d(2, 4, 2, padding=1), nn.Flatten(), nn.Linear(32, 3))


@pytest.mark.parametrize("setting", ["channels_last=true", "compile={backend: eager}", "precision=auto"])
def test_the_speed_settings_keep_checkpoint_keys_and_results(setting):
    sources = [PLAIN, {"model": convolutional, "optimizer": "adam"}]
    tolerance = 0.02 if "precision" in setting else 1e-6
    torch.testing.assert_close(weights(train(*sources, setting)), weights(train(*sources)), atol=tolerance, rtol=0)


@pytest.mark.parametrize("is_on", [True, False])
def test_the_speed_settings_lay_out_weights_and_images(is_on):
    model, seen = nn.Sequential(nn.Conv2d(2, 4, 2, padding=1), nn.Flatten(), nn.Linear(32, 3)), set()
    model[0].register_forward_pre_hook(
        lambda layer, inputs: seen.update(each.stride(1) == 1 for each in (layer.weight, *inputs))
    )
    x, y = models.points().tensors
    images = torch.utils.data.TensorDataset(x.reshape(-1, 2, 3, 1), y)
    train(PLAIN, {"model": model, "data": {"train": images, "val": images}, "channels_last": is_on})
    assert seen == {is_on}


def sequential():
    return torch.nn.Sequential(torch.nn.Linear(6, 4), torch.nn.ReLU(), torch.nn.Linear(4, 3))


class Listed(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.nets = torch.nn.ModuleList([sequential()])

    def training_step(self, batch):
        return self.nets[0](batch[0]).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.mark.parametrize(
    "base",
    [
        PLAIN,
        LIT,
        PLAIN | {"model": sequential},
        LIT | {"model": Listed, "data": {"train": PLAIN["data"]["train"], "batch_size": 8}},
    ],
    ids=["plain", "lit", "a class of torch's", "a list"],
)
def test_the_speed_settings_run_every_step_through_the_compiler(base):
    calls = []

    def backend(graph, example_inputs):
        return lambda *inputs: calls.append(torch.is_grad_enabled()) or graph(*inputs)

    torch.compiler.reset()
    run = train(base, {"compile": {"backend": {"class_path": backend, "_partial_": True}}})
    assert calls.count(True) == record(run)["step"]


@pytest.mark.parametrize(("is_native", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_precision_auto_is_bf16_only_where_it_is_native(monkeypatch, is_native, dtype):
    monkeypatch.setattr("trainrig._ranks.devices.Cpu.has_native_bf16", lambda self, index: is_native)
    model, seen = models.Net(), set()
    model.register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    train(PLAIN, {"model": model, "optimizer": "adamw"}, "precision=auto", "trainer.gradient_clip_val=1")
    assert seen == {dtype}


def test_an_override_in_a_test_wins_over_the_stages_own_setting():
    run = train(PLAIN, {"stages": [{"data": {"test": {"args": {"n": 5}}}}]})
    assert (len(run.predict()), len(run.predict("data.test.args.n=3", "devices=1"))) == (5, 3)


def test_overfit_batches_repeats_the_same_batches():
    seen = models.Recorder()
    train(PLAIN, {"callbacks": [seen]}, "trainer.overfit_batches=1")
    assert len(seen.batches) == 2
    assert torch.equal(seen.batches[0][0], seen.batches[1][0])


def test_a_loader_factory_runs_once():
    calls = []

    def loader():
        calls.append(1)
        return DataLoader(models.points(), 8)

    train(PLAIN, {"data": {"train": loader}})
    assert calls == [1]


@pytest.mark.filterwarnings("error")
def test_a_callback_may_change_the_accumulation_and_the_loss_stays_the_batches_mean():
    scheduler = {"name": "lightning.pytorch.callbacks:GradientAccumulationScheduler", "args": {"scheduling": {1: 5}}}
    run = train(PLAIN, {"callbacks": [scheduler], "trainer": {"log_every_n_steps": 50}}, "optimizer.args.lr=0")
    assert [row["step"] for row in run.history] == [5, 6]
    assert run.history[1]["train/loss"] == pytest.approx(run.history[0]["train/loss"])


def test_a_stage_starts_by_showing_its_parameters_and_data(capsys):
    train(PLAIN, {"freeze": ["backbone"], "data": {"val_more": zoo("Stream")}})
    shown = capsys.readouterr().out
    assert "parameters: 83, 27 trainable (32.5%)" in shown
    assert "train 40 samples, 5 batches an epoch; val 13 samples; val_more a stream" in shown


@pytest.mark.parametrize(
    ("name", "setting"), [("adam", {"amsgrad": True}), ("rmsprop", {"centered": True, "momentum": 0.5})]
)
def test_a_kept_optimizer_gets_the_buffers_that_a_later_stage_turns_on(name, setting):
    second = {"keep_optimizer": True, "optimizer": {"args": setting}}
    run = train(PLAIN | {"optimizer": {"name": name, "args": {"lr": 1e-3}}, "stages": [{}, second]})
    assert {int(each["step"]) for each in checkpoint(run)["optimizer_states"][0]["state"].values()} == {20}


@pytest.mark.parametrize("setting", ["data.sharded=true", "data.resume=replay"])
def test_a_setting_for_streams_is_not_silently_ignored_without_one(setting, caplog):
    train(PLAIN, setting)
    assert f"{setting.partition('=')[0]} has no effect" in caplog.text
