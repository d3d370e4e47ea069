"""Checkpoints without the weights that the config can build again, and the files that `start_from` reads."""

import json

import lightning.pytorch as pl
import pytest
import safetensors.torch
import torch

import zoo as models
from resuming import assert_resumes, interrupted
from support import LIT, PLAIN, assert_identical, checkpoint, train, weights, zoo
from trainrig import ConfigError, Engine, Run

SMALL = {"checkpoint": {"trained_only": True}}
HEAD = {"freeze": ["backbone"], "model": zoo("Net", noisy=True), "optimizer": {"name": "adamw", "args": {"lr": 0.05}}}


@pytest.fixture
def base(tmp_path):
    torch.manual_seed(77)
    torch.save(models.Net(noisy=True).state_dict(), tmp_path / "base.pt")
    return {"start_from": str(tmp_path / "base.pt")}


def assert_same_model(one, other, **which):
    assert_identical(one.load_model(**which).state_dict(), other.load_model(**which).state_dict())


@pytest.mark.parametrize("precision", ["32", "bf16-true"])
def test_only_what_trains_is_saved_with_ema_too_and_every_use_gets_the_whole_model(tmp_path, base, precision):
    sources = [PLAIN, HEAD, base, {"precision": precision}]
    whole = train(*sources, {"callbacks": ["ema"]})
    small = assert_resumes(tmp_path, [*sources, SMALL], [3, 6], callbacks=["ema"])
    saved = checkpoint(small)
    assert (
        saved["state_dict"].keys()
        == saved["callbacks"]["Ema"]["weights"].keys()
        == {"model.head.weight", "model.head.bias"}
    )
    assert len(saved["optimizer_states"][0]["state"]) == 2
    assert_same_model(small, whole)
    assert small.test() == whole.test()


def test_other_base_weights_are_an_error_and_the_run_is_left_as_it_was(tmp_path, base):
    sources = interrupted(tmp_path, PLAIN, HEAD, base, SMALL)
    good = (tmp_path / "base.pt").read_bytes()
    state = torch.load(tmp_path / "base.pt")
    state["backbone.0.weight"][3, 2] += 1e-6
    torch.save(state, tmp_path / "base.pt")
    with pytest.raises(ConfigError, match=r"other base weights than it was trained on: backbone\.0\.weight\. "):
        train(*sources, resume=True)
    (tmp_path / "base.pt").write_bytes(good)
    run = train(*sources, resume=True)
    assert_same_model(run, train(PLAIN, HEAD, base))
    torch.save(state, tmp_path / "base.pt")
    for use in (run.test, run.load_model):
        with pytest.raises(ConfigError, match="other base weights"):
            use()


def test_the_base_is_found_in_a_project_that_has_moved_or_is_named_anew(tmp_path, base, caplog):
    (tmp_path / "old").mkdir()
    (tmp_path / "base.pt").rename("old/base.pt")
    expected = train(PLAIN, HEAD, SMALL, "start_from=old/base.pt", "work_dir=old/runs").test()
    (tmp_path / "old").rename("new")
    run = Run.open("new/runs/t")
    assert run.test() == expected
    (tmp_path / "new/base.pt").rename("elsewhere.pt")
    with pytest.raises(ConfigError, match="other base weights"):
        run.test()
    assert "old/base.pt, which is gone. If it has moved, add start_from=PATH" in caplog.text
    assert run.test("start_from=elsewhere.pt") == expected


class NudgesFrozen(pl.Callback):
    """As a teacher follows its student."""

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == 7:
            module.net.backbone[0].bias.data.add_(0.5)


def test_a_frozen_weight_that_a_hook_changes_is_saved_from_then_on(tmp_path):
    sources = [LIT, {"freeze": ["net.backbone"]}]
    small = assert_resumes(tmp_path, [*sources, SMALL], [5, 9], callbacks=[NudgesFrozen])
    assert "net.backbone.0.bias" in weights(small) and "net.backbone.0.weight" not in weights(small)
    assert_same_model(small, train(*sources, {"callbacks": [NudgesFrozen]}))


def test_stages_keep_what_an_earlier_one_trained(tmp_path, base):
    torch.save(torch.nn.Linear(8, 3).state_dict(), tmp_path / "head.pt")
    stages = [
        {"freeze": ["backbone"], **base},
        {"freeze": ["head", "backbone.0"]},
        {"freeze": ["head", "backbone.0"], "start_from": {"path": str(tmp_path / "head.pt"), "into": "head"}},
    ]
    sources = [PLAIN, HEAD, {"stages": stages, "max_epochs": 1}]
    small = assert_resumes(tmp_path, [*sources, SMALL], [5, 7, 10, 13])
    assert {key.rpartition(".")[0] for key in weights(small)} == {"model.backbone.1"}
    assert "model.head.weight" in weights(small, "stage2-step10")
    whole = train(*sources)
    assert_same_model(small, whole)
    assert_same_model(small, whole, checkpoint="stage2-step10.ckpt")


def test_it_can_be_set_on_resume_and_branched_from(tmp_path, base):
    sources = interrupted(tmp_path, PLAIN, HEAD, base, batch=3)
    run = train(*sources, SMALL, resume=True)
    assert len(weights(run)) == 2
    longer = Engine.from_config(*sources, SMALL, "max_epochs=3").train(parent=run)
    assert_same_model(longer, train(PLAIN, HEAD, base, "max_epochs=3"))


def test_another_run_starts_from_it_only_with_the_same_base():
    small = train(PLAIN, HEAD, SMALL)
    still = [PLAIN, HEAD, {"start_from": str(small.folder)}, "optimizer.args.lr=0"]
    assert_same_model(train(*still), small)
    with pytest.raises(ConfigError, match=r"start_from.* other base weights: backbone\.0\.weight"):
        train(*still, "seed=4")


def test_a_run_that_is_mostly_frozen_gets_one_hint(caplog):
    large = [PLAIN, {"model": zoo("Net", hidden=40_000), "freeze": ["backbone", "head.weight"], "max_epochs": 1}]
    train(*large, SMALL)
    train(*large, "checkpoint.trained_only=false")
    train(*large, "freeze=[backbone]")
    assert "trained_only" not in caplog.text
    train(*large, {"stages": [{}, {}]})
    assert caplog.text.count("set checkpoint.trained_only: true") == 1


@pytest.mark.parametrize("given", ["", "model.safetensors.index.json"])
def test_start_from_reads_sharded_safetensors(tmp_path, given):
    state, folder = models.Net().state_dict(), tmp_path / "pretrained"
    folder.mkdir()
    files = {key: f"model-{key.partition('.')[0]}.safetensors" for key in state}
    for file in set(files.values()):
        safetensors.torch.save_file({key: state[key] for key in state if files[key] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    sources = [PLAIN, {"start_from": str(folder / given)}, "optimizer.args.lr=0"]
    assert_identical(train(*sources).load_model().state_dict(), state)
    (folder / "model-head.safetensors").unlink()
    with pytest.raises(ConfigError, match=r"names model-head\.safetensors, which is missing"):
        train(*sources)


def test_an_adapter_for_a_model_that_has_none_is_named(tmp_path):
    safetensors.torch.save_file({"x.lora_A.weight": torch.ones(1)}, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ConfigError, match="is a peft adapter, and the model has none"):
        train(PLAIN, {"start_from": str(tmp_path)})
