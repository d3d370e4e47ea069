"""What people write because another tool takes it: it works, or the error says what to write."""

from collections.abc import Callable, Iterable
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch.nn import functional as F

import zoo as models
from support import LIT, PLAIN, record, train
from trainrig import ConfigError, Engine


class Takes(models.Lit):
    def __init__(
        self,
        optimizer: Callable[[Iterable], torch.optim.Optimizer] = torch.optim.SGD,
        places: torch.Tensor | None = None,
        cache: Path | None = None,
        template: str = "",
    ):
        super().__init__()
        self.hparams.update(noisy=False)
        self.optimizer, self.places, self.template = optimizer, places, template

    def configure_optimizers(self):
        return self.optimizer(self.parameters())


def takes(**arguments):
    return LIT | {"model": {"class_path": f"{__name__}.Takes", "init_args": arguments}, "max_epochs": 1}


def test_a_bare_class_name_for_a_callable():
    assert train(takes(), "model.optimizer=Adam").load_model().optimizer is torch.optim.Adam


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["model.optimizer=Adamm"], "'Adamm' is no import path"),
        (["model.optimizer=Adam", "model.optimizer.lr=0.1"], "names no class.*class_path"),
    ],
)
def test_what_cannot_be_a_callable_is_refused(overrides, cause):
    with pytest.raises(ConfigError, match=f"optimizer: .*{cause}"):
        train(takes(), *overrides)


@pytest.mark.parametrize("loss", ["torch.nn:CrossEntropyLoss", "torch.nn.functional:cross_entropy"])
def test_a_list_for_a_tensor(loss):
    run = train(PLAIN, {"loss": {"name": loss, "args": {"weight": [1, 2, 4]}}, "data": {"eval_batch_size": 11}})
    x, y = models.points(11, 2).tensors
    expected = F.cross_entropy(run.load_model()(x), y, torch.tensor([1.0, 2, 4]))
    assert run.test()["test/loss"] == pytest.approx(expected.item())


def test_whole_numbers_in_a_tensor_stay_whole_and_other_lists_are_refused():
    torch.testing.assert_close(train(takes(places=[[0, 2]])).load_model().places, torch.tensor([[0, 2]]))
    with pytest.raises(ConfigError, match="places: should be a tensor"):
        train(takes(places=[[0, 2], [1]]))


@pytest.mark.parametrize(
    "settings",
    [
        {"work_dir": "${paths.output_dir}/runs"},
        {"work_dir": "${SCRATCH}/runs"},
        {"version": "${now:%H}"},
        {"callbacks": [{"class_path": "ModelCheckpoint", "init_args": {"dirpath": "${paths.output_dir}/ckpt"}}]},
        takes(cache="${paths.data}"),
    ],
)
def test_another_tools_variable_in_a_path_is_refused(tmp_path, settings):
    with pytest.raises(ConfigError, match=r"does not fill in \$\{.*env:NAME"):
        train(LIT | settings)
    assert not list(tmp_path.rglob("$*"))


def test_in_other_text_it_passes():
    assert train(takes(template="${a.b}")).load_model().template == "${a.b}"


def test_hydras_logger_section_is_pointed_at_loggers():
    entries = {"csv": {"_target_": "lightning.pytorch.loggers.CSVLogger", "save_dir": "logs"}}
    with pytest.raises(ConfigError, match="Did you mean 'loggers'"):
        Engine.from_config(PLAIN | {"logger": entries})
    train(PLAIN | {"loggers": entries})
    assert list(Path("logs").rglob("metrics.csv"))


def test_the_csv_logger_has_a_log_dir():
    class Writes(pl.Callback):
        def on_train_end(self, trainer, module):
            (Path(trainer.logger.log_dir) / "note.txt").touch()

    assert (train(PLAIN, {"loggers": ["csv"], "callbacks": [Writes]}).folder / "note.txt").exists()


def test_a_listener_that_answers_true_is_told_to_give_a_reason(caplog):
    Path("ends.py").write_text("import trainrig\n@trainrig.hookimpl\ndef trainrig_metrics_logged(row): return True")
    run = train(PLAIN, {"plugins": ["ends.py"]})
    assert record(run)["stages"][0]["ended_by"] == "max_epochs"
    assert caplog.text.count("return the reason as text") == 1
