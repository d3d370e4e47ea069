"""Each format is loaded here as its users would load it, with no trainrig."""

import lightning.pytorch as pl
import pytest
import safetensors.torch
import torch

import language
import zoo as models
from language import LIT_LM, PLAIN_LM
from support import LIT, PLAIN, assert_identical, train, zoo
from trainrig import Run


def _leftovers(tmp_path):
    return sorted(each.name for each in tmp_path.iterdir() if each.name != "runs")


def test_safetensors_has_the_models_own_keys_and_all_its_weights(engine, tmp_path):
    run = train(PLAIN_LM, "freeze=[blocks.0]", "checkpoint.trained_only=true")
    result = engine("export", run.folder, "--output", "out dir/[b]model.safetensors")
    assert result.status == 0 and "[b]model.safetensors" in result.out and "are the same" in result.out
    safetensors.torch.load_model(model := language.LM(), tmp_path / "out dir" / "[b]model.safetensors")
    assert_identical(model.state_dict(), run.load_model().state_dict())


def test_a_graph_takes_other_batch_sizes_and_lengths_and_gives_the_logits(engine):
    run = train(PLAIN_LM)
    assert "input_ids [any, any]" in engine("export", run.folder, "--output", "m.pt2").out
    tokens = torch.tensor([[1, 2, 3, 4]] * 3)
    torch.testing.assert_close(
        torch.export.load("m.pt2").module()(input_ids=tokens), run.load_model()(tokens)["logits"]
    )


def test_onnx_of_a_lightning_module_runs_in_onnxruntime(engine):
    runtime = pytest.importorskip("onnxruntime")
    run = train(LIT, {"model": zoo("Lit", noisy=True)})
    result = engine("export", run.folder, "--output", "m.onnx", "--checkpoint", "last")
    assert result.status == 0, result.err
    x = torch.randn(5, 6)
    (logits,) = runtime.InferenceSession("m.onnx").run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), run.load_model()(x))


class OnlyTrains(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = models.Net()

    def training_step(self, batch, batch_idx):
        return torch.nn.functional.cross_entropy(self.net(batch[0] * 2), batch[1])

    def train_dataloader(self):
        return torch.utils.data.DataLoader(models.points(), 7)


@pytest.mark.parametrize(
    ("sources", "name", "shapes"),
    [
        ([PLAIN], "", [(8, 6)]),
        ([PLAIN, {"data": {"val": None, "test": None}}], "", [(8, 6)]),
        ([LIT, {"data": {"module": None}, "model": OnlyTrains}], "net", [(7, 6)]),
        ([LIT_LM], "lm", [(1, 3), (1, 3)]),
    ],
)
def test_the_example_is_the_first_call_of_a_real_step(sources, name, shapes):
    found, args, kwargs = train(*sources, "max_steps=1").example_call()
    assert (found, [each.shape for each in args], kwargs) == (name, shapes, {})


HOOKED = """
import torch, zoo
class Hooked(zoo.Lit):
    shift = 0
    def forward(self, x):
        return super().forward(x) + self.shift
    def on_save_checkpoint(self, checkpoint):
        checkpoint["shift"] = {}
    def on_load_checkpoint(self, checkpoint):
        self.shift = checkpoint["shift"]
"""


@pytest.mark.parametrize("shift", [0, 1])
def test_safetensors_is_checked_without_what_a_hook_adds_to_checkpoints(engine, tmp_path, shift):
    (tmp_path / "hooked.py").write_text(HOOKED.format(shift))
    run = train(LIT, {"model": "hooked.py:Hooked", "max_steps": 1})
    result = engine("export", run.folder, "--output", "m.safetensors")
    if shift:
        assert result.status == 1 and "state outside its state_dict" in result.err
    else:
        assert_identical(safetensors.torch.load_file("m.safetensors"), run.load_model().state_dict())
        assert "on_load_checkpoint needs 'shift'" in engine("test", run.folder, "--checkpoint", "m.safetensors").err


MODEL = """
import torch
class Counting(torch.nn.Linear):
    steps = 0
    def forward(self, x):
        self.steps += self.training
        return super().forward(x) * (1 + self.steps)
class Branching(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)
"""


@pytest.mark.parametrize(
    ("model", "arguments", "status", "message"),
    [
        ("Counting", ["m.safetensors"], 1, "does not give the model's outputs on a real batch"),
        ("Branching", ["m.pt2"], 1, "torch cannot export this model as .pt2"),
        ("Branching", ["folder"], 2, "Branching has none"),
        ("Branching", ["m.pt"], 2, "there is no format .pt"),
        ("Branching", ["m.onxx"], 2, "there is no format .onxx"),
        ("Branching", ["model.py"], 2, "exists, and is left as it is"),
        ("Branching", ["m.safetensors", "--merge"], 2, "no peft adapter"),
    ],
)
def test_a_failed_export_says_why_and_leaves_nothing(engine, tmp_path, model, arguments, status, message):
    (tmp_path / "model.py").write_text(MODEL)
    slot = {"name": f"model.py:{model}", "args": {"in_features": 6, "out_features": 3}}
    saved = ["steps"] if model == "Counting" else []
    run = train(PLAIN, {"model": slot, "max_steps": 2, "checkpoint": {"attributes": saved}})
    before = _leftovers(tmp_path)
    result = engine("export", run.folder, "--output", *arguments)
    assert (result.status, _leftovers(tmp_path)) == (status, before) and message in result.err


@pytest.mark.parametrize("name", ["m.safetensors", "m.pt2"])
def test_an_export_leaves_a_file_that_appears_meanwhile_and_others_may_read_its_own(
    engine, tmp_path, monkeypatch, name
):
    run, load = train(PLAIN), Run.load_model

    def overtaken(*arguments, **keywords):
        (tmp_path / name).write_text("another export")
        return load(*arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(Run, "load_model", overtaken)
        result = engine("export", run.folder, "--output", name)
    assert result.status == 2 and "is left as it is" in result.err and (tmp_path / name).read_text() == "another export"
    assert engine("export", run.folder, "--output", f"other-{name}").status == 0
    assert (tmp_path / f"other-{name}").stat().st_mode == (tmp_path / name).stat().st_mode
    assert _leftovers(tmp_path) == [name, f"other-{name}"]
