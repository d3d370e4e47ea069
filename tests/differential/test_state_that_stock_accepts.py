import collections
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch import nn

import zoo as models
from support import LIT, PLAIN, assert_identical, train, weights, zoo
from trainrig import ConfigError, Interrupted, Run

pytestmark = pytest.mark.filterwarnings("ignore:Attribute")

PROJECT = """
import collections
from torch import nn
import zoo

class Scaler:
    seen = 0

class Model(zoo.Lit):
    def __init__(self, body: nn.Module, squash: nn.Module | None = None, api_key=None):
        super().__init__()
        self.save_hyperparameters()
        self.hparams.update(noisy=False, lr=0.1, schedule="none")
        self.net = nn.Sequential(body, squash or nn.Identity())
        self.scaler, self.counts = Scaler(), collections.defaultdict(int)

    def forward(self, x):
        return self.net(x * (1 + self.scaler.seen / 10))

    def on_train_batch_end(self, outputs, batch, index):
        self.scaler.seen += 1
        self.counts[self.scaler.seen] += 1

    def on_save_checkpoint(self, checkpoint):
        checkpoint["own"] = self.scaler, self.counts

    def on_load_checkpoint(self, checkpoint):
        self.scaler, self.counts = checkpoint["own"]
"""
OBJECTS = {
    "body": {"class_path": "torch.nn.Linear", "init_args": {"in_features": 6, "out_features": 3}},
    "squash": {"class_path": "torch.nn.Sigmoid"},
}


def test_unsafe_keeps_objects_for_resuming_testing_and_load_from_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("API_KEY", "s3cr3t")
    (tmp_path / "project.py").write_text(PROJECT)
    model = {"name": "project.py:Model", "args": OBJECTS | {"api_key": "s3cr3t"}}
    sources = [LIT, {"model": model, "callbacks": [zoo("Fault", fuse="fuse")]}]
    with pytest.raises(ConfigError, match=r"own\[0\] \(Scaler\).*checkpoint\.unsafe: true"):
        train(*sources)
    whole = train(*sources, "checkpoint.unsafe=true")
    models.arm(tmp_path / "fuse", 7, "SIGTERM")
    with pytest.raises(Interrupted):
        train(*sources, "checkpoint.unsafe=true")
    with pytest.raises(ConfigError, match=r"could run code.*checkpoint\.unsafe: true"):
        train(*sources, resume=True)
    run = Run.open(train(*sources, "checkpoint.unsafe=true", resume=True).folder)
    assert (run.history, run.test()) == (whole.history, whole.test())

    file = run.folder / "checkpoints" / "last.ckpt"
    loaded = type(run.load_model()).load_from_checkpoint(file, weights_only=False)
    assert ([type(each) for each in loaded.net], loaded.scaler.seen) == ([nn.Linear, nn.Sigmoid], 10)
    assert type(loaded.counts) is collections.defaultdict
    assert b"s3cr3t" not in file.read_bytes()


def test_state_that_does_not_pickle_is_named_before_training():
    class Holds(pl.Callback):
        def state_dict(self):
            return {"function": lambda: None}

    with pytest.raises(ConfigError, match=r"Holds\.function, which does not pickle"):
        train(PLAIN, "checkpoint.unsafe=true", {"callbacks": [Holds]})


class Built(models.Lit):
    def __init__(self, body, squash=None, folder=Path("a"), width=1, sizes=(), kind=nn.Tanh):
        super().__init__()
        self.save_hyperparameters()
        self.hparams.update(noisy=False, lr=0.1, schedule="none")
        self.net = nn.Sequential(body, squash or nn.Identity())


def test_by_default_load_from_checkpoint_builds_the_same_model_or_none(caplog):
    module = Built(nn.Linear(6, 3), nn.Sigmoid(), Path("b"), np.int64(4), [np.float32(0.5), Path("c")])
    file = train(LIT, {"model": module}).folder / "checkpoints" / "last.ckpt"
    assert "set checkpoint.unsafe: true" in caplog.text
    with pytest.raises(TypeError, match="not callable"):
        Built.load_from_checkpoint(file, body=nn.Linear(6, 3))
    kept = Built.load_from_checkpoint(file, body=nn.Linear(6, 3), squash=nn.Sigmoid()).hparams
    assert (kept.folder, kept.width, kept.sizes, kept.kind) == ("b", 4, [0.5, "c"], nn.Tanh)


class Bank(nn.Module):
    """Its size is known only after training, and an older version called its buffer otherwise."""

    def __init__(self):
        super().__init__()
        self.register_buffer("items", torch.empty(0))

    def _load_from_state_dict(self, state, prefix, *rest):
        if f"{prefix}old" in state:
            state[f"{prefix}items"] = state.pop(f"{prefix}old")
        self.items = torch.empty_like(state[f"{prefix}items"])
        super()._load_from_state_dict(state, prefix, *rest)


class Remembers(models.Net):
    def __init__(self):
        super().__init__()
        self.bank = Bank()

    def forward(self, x):
        if self.training:
            self.bank.items = x.clone()
        return super().forward(x) + self.bank.items.sum()


def test_a_buffer_that_resizes_or_is_renamed_as_it_loads(tmp_path):
    run = train(PLAIN, {"model": Remembers, "stages": [{}, {}]})
    model = run.load_model()
    assert model.bank.items.shape == (8, 6)
    torch.testing.assert_close(run.predict(), model(models.points(11, 2).tensors[0]))
    torch.save({key.replace("items", "old"): value for key, value in model.state_dict().items()}, tmp_path / "w.pt")
    assert run.test(checkpoint="w.pt") == run.test()
    assert train(PLAIN, {"model": Remembers, "start_from": "w.pt"}).status == "finished"


class Slim(pl.Callback):
    """Lightning's recipe for leaving frozen weights out."""

    def setup(self, trainer, module, stage):
        module.strict_loading = False

    def on_save_checkpoint(self, trainer, module, checkpoint):
        for name, parameter in module.named_parameters():
            if not parameter.requires_grad:
                del checkpoint["state_dict"][name]


@pytest.mark.parametrize("start", [None, "w.pt"])
def test_weights_that_a_hook_leaves_out_come_back_from_where_the_run_had_them(tmp_path, caplog, start):
    torch.save(models.Net().state_dict(), tmp_path / "w.pt")
    sources = [PLAIN, {"freeze": ["backbone"], "start_from": start}]
    whole = train(*sources)
    slim = [*sources, {"callbacks": [Slim, zoo("Fault", fuse="fuse")]}]
    models.arm(tmp_path / "fuse", 7, "SIGTERM")
    with pytest.raises(Interrupted):
        train(*slim)
    run = train(*slim, resume=True)
    assert list(weights(run)) == ["model.head.weight", "model.head.bias"]
    assert_identical(run.load_model().state_dict(), whole.load_model().state_dict())
    assert run.test() == whole.test()
    assert "leaves out model.backbone.0.weight" in caplog.text


class Weighted(nn.Module):
    """A buffer and a parameter that arguments set, a learned constant, a learned random part, and a running sum."""

    def __init__(self, classes=(1.0, 1.0, 1.0), temperature=1.0):
        super().__init__()
        self.register_buffer("classes", torch.tensor(classes))
        self.register_buffer("calls", torch.zeros(()))
        self.temperature, self.shift = nn.Parameter(torch.tensor(temperature)), nn.Parameter(torch.zeros(3))
        self.proxies = nn.Parameter(torch.randn(3))

    def forward(self, output, target):
        self.calls += self.training
        return nn.functional.cross_entropy(output / self.temperature + self.shift + self.proxies, target, self.classes)


class SeesLoss(pl.Callback):
    def on_train_start(self, trainer, module):
        self.state = {key: value.clone() for key, value in module.loss.state_dict().items()}

    on_test_start = on_train_start


@pytest.mark.parametrize("how", ["next stage", "start_from", "test"])
def test_a_losss_own_arguments_win_over_loaded_state_and_the_rest_is_carried(how):
    seen, changed = SeesLoss(), {"loss": {"args": {"classes": [0.5, 2.0, 4.0], "temperature": 3.0}}}
    sources = [PLAIN | {"loss": Weighted, "callbacks": [seen]}]
    first = train(*sources)
    if how == "next stage":
        train(*sources, {"stages": [{}, changed]})
    elif how == "start_from":
        train(*sources, changed, {"start_from": str(first.folder / "checkpoints/last.ckpt"), "seed": 9})
    else:
        first.test(changed)
    learned = {key: weights(first)[f"loss.{key}"] for key in ("calls", "shift", "proxies")}
    assert_identical(seen.state, learned | {"classes": torch.tensor([0.5, 2, 4]), "temperature": torch.tensor(3.0)})


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6)
        self.last.weight = self.first.weight

    def forward(self, x):
        return self.last(self.middle(self.first(x)))[:, :3]


@pytest.mark.parametrize("pattern", ["last", "last.weight"])
def test_a_pattern_reaches_tied_weights_by_any_of_their_names(caplog, pattern):
    torch.manual_seed(3)
    before = Tied().first.weight
    assert torch.equal(train(PLAIN, {"model": Tied, "freeze": [pattern]}).load_model().first.weight, before)
    assert "freeze also holds first.weight" in caplog.text
    grouped = train(PLAIN, {"model": Tied, "optimizer": {"groups": [{"match": pattern, "lr_mult": 0}]}})
    assert torch.equal(grouped.load_model().first.weight, before)
