"""`torch.compile(child)` puts `_orig_mod` into the child's names. Each result is that of the same model without it."""

import lightning.pytorch as pl
import pytest
import safetensors.torch
import torch
from torch import nn

from resuming import assert_resumes
from support import LIT, assert_identical, train, weights
from trainrig import Engine


class Compiling(pl.LightningModule):
    """`when` has the jobs whose `setup` compiles, or "init" for the constructor."""

    def __init__(self, when=()):
        super().__init__()
        self.when = when
        self.backbone = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))
        self.head = nn.Linear(8, 3)
        self.setup("init")

    def setup(self, stage):
        if stage in self.when:
            self.backbone = torch.compile(self.backbone, backend="eager")

    def forward(self, x):
        return self.head(self.backbone(x))

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("loss", nn.functional.cross_entropy(self(batch[0]), batch[1]))

    def test_step(self, batch, batch_idx):
        self.validation_step(batch, batch_idx)

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.Adam([each for each in self.parameters() if each.requires_grad], lr=0.05)


@pytest.fixture(autouse=True)
def _wrappers_without_compiling():
    with torch.compiler.set_stance("force_eager"):
        yield


def compiling(*when):
    return LIT | {"model": {"name": f"{__file__}:Compiling", "args": {"when": list(when)}}}


def bare(state):
    return {key.replace("_orig_mod.", ""): value for key, value in state.items()}


SMALL = {"freeze": ["backbone"], "checkpoint": {"trained_only": True}}
OWN_FILES = {"callbacks": [{"name": "lightning.pytorch.callbacks:ModelCheckpoint", "args": {"monitor": "loss"}}]}


@pytest.mark.parametrize(
    ("when", "more"),
    [("fit", {}), ("test", {}), ("fit", SMALL), ("fit", OWN_FILES)],
    ids=["in training", "in testing", "trained_only", "the user's ModelCheckpoint"],
)
def test_a_run_is_evaluated_whichever_job_compiles(when, more):
    run, plain = train(compiling(when), more), train(compiling(), more)
    which = {"checkpoint": "best"} if more is OWN_FILES else {}
    assert_identical(bare(weights(run)), weights(plain))
    assert run.test(**which) == plain.test(**which)
    assert_identical(bare(run.load_model(**which).state_dict()), plain.load_model(**which).state_dict())


@pytest.mark.parametrize("more", [{}, SMALL], ids=["whole", "trained_only"])
@pytest.mark.parametrize(("source", "target"), [(["fit"], []), ([], ["fit"])])
def test_start_from_goes_in_both_directions(source, target, more):
    first = train(compiling(*source), more)
    still = train(compiling(*target), more, {"start_from": str(first.folder), "freeze": ["backbone"]})
    assert_identical(still.load_model().backbone.state_dict(), first.load_model().backbone.state_dict())


def test_a_run_resumes_with_an_average_that_was_copied_before_compiling(tmp_path):
    assert_resumes(tmp_path, [compiling("fit")], [7], callbacks=[pl.callbacks.WeightAveraging])


def test_each_stage_may_compile_and_a_later_one_resumes(tmp_path):
    stages = {"stages": [{"freeze": ["backbone.0"]}, {"keep_optimizer": True}], "max_epochs": 1}
    stages |= {"checkpoint": {"trained_only": True}}
    run = assert_resumes(tmp_path, [compiling("fit"), stages], [7], callbacks=["ema"])
    assert_identical(bare(weights(run)), weights(train(compiling(), stages, {"callbacks": ["ema"]})))


class Loosens(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        next(each for each in module.modules() if isinstance(each, nn.BatchNorm1d)).eps += 0.5


def test_a_layers_changed_settings_are_tested_and_a_branch_may_stop_compiling():
    more = {"callbacks": [Loosens, "ema"]}
    run, plain = train(compiling("fit"), more), train(compiling(), more)
    assert run.test() == plain.test()
    longer = Engine.from_config(compiling(), more, "max_epochs=3")
    assert_identical(weights(longer.train(parent=run)), weights(longer.train(parent=plain)))


def test_exports_have_the_keys_of_the_model_as_it_is_built(engine):
    run, x = train(compiling("fit")), torch.randn(5, 6)
    assert engine("export", run.folder, "--output", "m.safetensors").status == 0
    safetensors.torch.load_model(model := Compiling().eval(), "m.safetensors")
    assert torch.equal(model(x), train(compiling()).load_model()(x))
    assert engine("export", train(compiling("init")).folder, "--output", "m.pt2").status == 0
    assert torch.equal(torch.export.load("m.pt2").module()(x), model(x))
