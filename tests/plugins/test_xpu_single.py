"""Against a stand-in for torch.xpu, with the tensors left on the CPU; and on an Intel GPU where there is one."""

import contextlib
import inspect
import sys
from types import SimpleNamespace

import pytest
import torch

import zoo as models
from support import LIT, PLAIN, assert_identical, checkpoint, record, series, train, weights, zoo
from trainrig import ConfigError, Interrupted, testing
from trainrig_xpu_single import ipex
from trainrig_xpu_single.device import Xpu
from trainrig_xpu_single.strategy import SingleXpuStrategy

HAS_XPU = torch.xpu.is_available()
HAS_IPEX = ipex.obstacle(torch.device("cpu")) is None
ON_XPU = [PLAIN, {"accelerator": "xpu"}]


class StandIn:
    def __init__(self):
        self.selected, self.has_fp64, self.can_tell_free, self.restored = None, True, True, []

    def is_available(self):
        return True

    def device_count(self):
        return 2

    def set_device(self, device):
        self.selected = device

    def empty_cache(self):
        pass

    def memory_allocated(self, device=None):
        return 3 * 2**20

    def memory_reserved(self, device=None):
        return 100

    def max_memory_reserved(self, device=None):
        return 5 * 2**20

    def mem_get_info(self, device=None):
        if not self.can_tell_free:
            raise RuntimeError("The device doesn't support querying the available free memory")
        return 700, 1000

    def get_device_properties(self, device=None):
        return SimpleNamespace(has_fp64=self.has_fp64, total_memory=1000)

    def is_bf16_supported(self, including_emulation=True):
        return True

    def get_rng_state(self, device="xpu"):
        return torch.tensor([4, 2], dtype=torch.uint8)

    def set_rng_state(self, new_state, device="xpu"):
        self.restored.append(new_state.tolist())


FUNCTIONS = [name for name in vars(StandIn) if not name.startswith("_")]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_stand_in_has_the_real_modules_signatures(name):
    def shape(function):
        return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]

    assert shape(getattr(StandIn(), name)) == shape(getattr(torch.xpu, name))


@pytest.fixture
def xpu(monkeypatch):
    stand_in = StandIn()
    for name in FUNCTIONS:
        monkeypatch.setattr(torch.xpu, name, getattr(stand_in, name))
    monkeypatch.setattr(torch.xpu, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(SingleXpuStrategy, "model_to_device", lambda self: stand_in.placed.append(self._root_device))
    monkeypatch.setattr(SingleXpuStrategy, "root_device", torch.device("cpu"))
    stand_in.placed = []
    return stand_in


@pytest.mark.parametrize(
    "settings",
    [
        {"accelerator": "xpu"},
        {"accelerator": "auto"},
        {"accelerator": "gpu"},
        {"accelerator": None, "strategy": "xpu_single"},
    ],
)
def test_each_way_of_selecting_it(xpu, settings):
    run = train(PLAIN, settings, "devices=[1]", "callbacks=[device_memory]")
    assert (xpu.placed, record(run)["hardware"]["accelerator"]) == ([torch.device("xpu", 1)], "xpu")
    assert (run.metrics["memory/in_use_mib"], run.metrics["memory/peak_mib"]) == (3, 5)


@pytest.mark.parametrize(
    ("override", "message"),
    [("devices=2", "one process"), ("devices=[2]", "machine has 2"), ("precision=16-mixed", "fp64")],
)
def test_what_the_device_cannot_do_is_refused(xpu, override, message):
    xpu.has_fp64 = False
    with pytest.raises(ConfigError, match=message):
        train(*ON_XPU, override)


def test_mixed_precision_autocasts_on_the_xpu(xpu):
    class Look(models.Recorder):
        def on_train_start(self, trainer, module):
            self.plugin = trainer.precision_plugin

    look = Look()
    train(*ON_XPU, "precision=auto", {"callbacks": [look]})
    assert (look.plugin.device, look.plugin.precision) == ("xpu", "bf16-mixed")


def test_the_devices_rng_state_is_saved_and_the_contract_holds(xpu):
    assert checkpoint(train(*ON_XPU))["trainrig"]["ranks"][0]["rng"]["xpu"].tolist() == [4, 2]
    testing.check_resume("strategy", "xpu_single")
    assert [4, 2] in xpu.restored


def test_memory_figures_and_the_spellings_of_out_of_memory(xpu):
    assert Xpu().free_memory(0) == 700
    xpu.can_tell_free = False
    assert Xpu().free_memory(0) == 900
    errors = [
        torch.OutOfMemoryError(),
        *(RuntimeError(f"UR_RESULT_ERROR_OUT_OF_{x}") for x in ("RESOURCES", "DEVICE_MEMORY")),
    ]
    assert [Xpu().is_out_of_memory(error) for error in (*errors, RuntimeError("shapes"))] == [
        True,
        True,
        True,
        False,
    ]


@pytest.mark.skipif(HAS_XPU, reason="this machine has an Intel GPU")
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"accelerator": "xpu"}, "xpu is unavailable: torch"),
        ({"accelerator": "auto", "strategy": "xpu_single"}, "xpu is unavailable: torch"),
        ({"strategy": "xpu_single"}, "does not run on cpu"),
        ({"strategy": "trainrig_xpu_single.strategy:SingleXpuStrategy"}, "never on cpu"),
    ],
)
def test_without_an_xpu_it_never_falls_back_to_the_cpu(settings, message):
    with pytest.raises(ConfigError, match=message):
        train(PLAIN, settings)


def test_ipex_is_never_imported_beside_another_torch(xpu, monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(ipex, "metadata", SimpleNamespace(version=lambda name: "2.1.40+xpu"))
    monkeypatch.setitem(sys.modules, "intel_extension_for_pytorch", None)  # Importing it would raise.
    with pytest.raises(ConfigError, match=r"needs torch 2\.1,"):
        train(*ON_XPU, "strategy={name: xpu_single, args: {ipex: true}}")
    assert train(*ON_XPU).status == "finished"
    assert "IPEX is left out" in caplog.text


def test_ipex_gets_the_optimizer_for_training_and_the_model_alone_for_inference(xpu, monkeypatch):
    calls = []

    def optimize(model, optimizer=None, **options):
        calls.append((model.training, optimizer is not None, options["inplace"], options["weights_prepack"]))
        return (model, optimizer) if optimizer else model

    version = torch.__version__.partition("+")[0] + "+xpu"
    monkeypatch.setattr(ipex, "metadata", SimpleNamespace(version=lambda name: version))
    monkeypatch.setitem(sys.modules, "intel_extension_for_pytorch", SimpleNamespace(optimize=optimize))
    train(*ON_XPU).test()
    assert calls == [(True, True, True, False), (False, False, True, False)]
    with pytest.raises(ConfigError, match="one optimizer, and the module has 2"):
        train(
            LIT,
            {"model": zoo("Gan"), "data": None, "accelerator": "xpu"},
            "strategy={name: xpu_single, args: {ipex: true}}",
        )


def convolutional(dropout=0.1):
    layers = torch.nn.Unflatten(1, (2, 3, 1)), torch.nn.Conv2d(2, 16, 2, padding=1), torch.nn.BatchNorm2d(16)
    return torch.nn.Sequential(*layers, torch.nn.Dropout(dropout), torch.nn.Flatten(), torch.nn.Linear(128, 3))


def assert_schedules_and_resumes(tmp_path, settings):
    sources = [
        PLAIN,
        {"model": convolutional, "schedulers": ["polynomial"], "callbacks": [zoo("Fault", fuse="fuse")]},
        settings,
    ]
    whole = train(*sources)
    assert series(whole, "lr") == pytest.approx([series(whole, "lr")[0] * (1 - step / 10) for step in range(10)])
    models.arm(tmp_path / "fuse", 7, "SIGTERM")
    with pytest.raises(Interrupted):
        train(*sources)
    assert_identical(weights(train(*sources, resume=True)), weights(whole))
    return whole


@pytest.mark.skipif(not HAS_IPEX, reason="needs IPEX and its torch: make test-ipex")
@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw"])
def test_the_real_ipex_step_on_the_cpu(tmp_path, optimizer):
    settings = {
        "optimizer": optimizer,
        "strategy": {"name": "trainrig_xpu_single.ipex:IpexStrategy", "args": {"ipex": True}},
    }
    assert_schedules_and_resumes(tmp_path, settings)
    # IPEX lays activations out channels-last, which moves dropout's mask, so the comparison has none.
    plain = {"model": {"name": convolutional, "args": {"dropout": 0}}, "schedulers": ["polynomial"]}
    with_ipex, without = train(PLAIN, plain, settings), train(PLAIN, plain, {"optimizer": optimizer})
    assert series(with_ipex, "train/loss") == pytest.approx(series(without, "train/loss"), rel=1e-3)
    assert with_ipex.test() == pytest.approx(with_ipex.test("strategy=auto"), rel=1e-4)


@pytest.mark.skipif(not HAS_XPU, reason="needs an Intel GPU")
@pytest.mark.parametrize("precision", ["32", "bf16-mixed"])
def test_on_an_intel_gpu(tmp_path, precision):
    settings = {"accelerator": "xpu", "precision": precision, "trainer": {"deterministic": True}}
    assert record(assert_schedules_and_resumes(tmp_path, settings))["hardware"]["accelerator"] == "xpu"
    assert 0 < Xpu().peak_memory(0) < Xpu().free_memory(0)
