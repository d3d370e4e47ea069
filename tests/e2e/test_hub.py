"""Models of transformers and peft: tiny ones that are built here, and in make test-hub the real one too."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers

from e2e.pretrained import GPT2, SOURCES, use_tiny_models
from language import PLAIN_LM, padded, rows, timeless
from support import ENGINE, REPO, assert_identical, record, train, weights, zoo
from trainrig import ConfigError, Engine, Run
from zoo import arm

pytestmark = pytest.mark.xdist_group("hub")
TOKENS = torch.tensor([[37, 51, 32, 26, 21, 28]])
STILL = ["max_steps=1", "optimizer.args.lr=0", "schedulers=[]", "loggers=[]", "trainer.limit_val_batches=1"]


@pytest.fixture(scope="module", params=SOURCES)
def lora(request, tmp_path_factory):
    """The example's config."""
    config = shutil.copytree(REPO / "docs/examples/lora", tmp_path_factory.mktemp("lora") / "project") / "config.yaml"
    if request.param == "tiny":
        use_tiny_models(config)
    return config


@pytest.fixture(scope="module")
def run(lora, tmp_path_factory):
    return train(lora, {"work_dir": str(tmp_path_factory.mktemp("runs"))})


def _size(folder):
    files = {each.stat().st_ino: each.stat().st_size for each in Path(folder).rglob("*") if each.is_file()}
    return sum(files.values())


def _logits(model):
    with torch.no_grad():
        return model(input_ids=TOKENS).logits


def test_it_learns_and_peft_loads_the_exported_adapter(lora, run, engine):
    assert run.metrics["val/perplexity"] < Engine.from_config(lora).validate()["val/perplexity"] / 4
    assert engine("export", run.folder, "--output", "adapter").status == 0
    base = transformers.AutoModelForCausalLM.from_pretrained(run.config["model"]["args"]["base"])
    assert torch.equal(_logits(peft.PeftModel.from_pretrained(base, "adapter")), _logits(run.load_model()))


def test_its_checkpoints_have_only_the_adapter_and_its_folder_is_under_twenty_times_that(run, engine):
    assert {"lora_" in name for name in weights(run)} == {True}
    if run.config["model"]["args"]["base"] == GPT2:  # A tiny adapter is smaller than the run's logs.
        assert engine("export", run.folder, "--output", "adapter").status == 0
        assert _size(run.folder) < 20 * Path("adapter/adapter_model.safetensors").stat().st_size


def test_a_killed_run_resumes_exactly(lora, run, tmp_path):
    arm(tmp_path / "fuse", 27, "SIGKILL")
    settings = ["checkpoint.every_steps=5", f"callbacks={json.dumps([zoo('Fault', fuse='fuse')])}"]
    command, folder = [*ENGINE, "train", lora, *settings, "--resume"], tmp_path / "runs/lora/v0"
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert (folder / "checkpoints/previous.ckpt").exists() and record(folder)["step"] < 24
    subprocess.run(command, check=True)
    assert_identical(weights(folder), weights(run))
    assert timeless(Run.open(folder)) == timeless(run)


def test_the_merged_folder_loads_in_plain_transformers_and_gives_the_same_logits(run, engine):
    assert engine("export", run.folder, "--output", "merged", "--merge").status == 0
    code = f"""
import sys, torch
sys.modules.update(peft=None, trainrig=None)
from transformers import AutoModelForCausalLM
torch.save(AutoModelForCausalLM.from_pretrained("merged")(torch.tensor({TOKENS.tolist()})).logits, "logits.pt")
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    torch.testing.assert_close(torch.load("logits.pt"), _logits(run.load_model()), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("name", ["m.pt2", "m.onnx", "m.safetensors"])
def test_the_other_formats_pass_their_check(run, engine, name):
    if name == "m.onnx":
        pytest.importorskip("onnxruntime")
    result = engine("export", run.folder, "--output", name, "--merge")
    assert result.status == 0, result.err


def test_start_from_reads_an_adapter_and_a_sharded_folder(lora, run):
    model = run.load_model()
    expected = _logits(model)
    model.save_pretrained("adapter")
    assert torch.equal(_logits(train(lora, "start_from=adapter", *STILL).load_model()), expected)
    with pytest.raises(ConfigError, match="Of another shape"):
        train(lora, "start_from=adapter", "model.args.rank=2", *STILL)

    model.merge_and_unload().save_pretrained("sharded", max_shard_size=model.num_parameters())
    assert Path("sharded/model.safetensors.index.json").exists()
    untrained = {"model": lambda: transformers.GPT2LMHeadModel(model.config)}
    loaded = train(lora, {"model": None}, untrained, "start_from=sharded", "optimizer.name=sgd", *STILL).load_model()
    torch.testing.assert_close(_logits(loaded), expected, rtol=1e-4, atol=1e-3)


def test_under_fsdp_it_trains_as_under_ddp(lora):
    settings = [lora, "devices=2", "max_steps=2", "schedulers=[]", "optimizer={name: sgd, args: {lr: 0.1}}"]
    whole, sharded = (train(*settings, f"strategy={name}", "recompute=['*.h']") for name in ("ddp", "fsdp"))
    torch.testing.assert_close(sharded.load_model().state_dict(), whole.load_model().state_dict())
    assert sharded.metrics["val/loss"] == pytest.approx(whole.metrics["val/loss"], rel=1e-5)


def _tiny_llama():
    """Not GPT-2, for which the Trainer also counts each row's first label, which is never predicted."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=23, **sizes))


def test_with_no_setting_a_step_on_uneven_rows_is_the_same_however_it_is_cut(lora):
    base = Engine.from_config(lora).config["model"]["args"]["base"]
    arguments = {"pretrained_model_name_or_path": base, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    model = {"name": "transformers:AutoModelForCausalLM.from_pretrained", "args": arguments}
    settings = [
        PLAIN_LM | {"model": model, "weight_by": None},
        "max_steps=1",
        "optimizer.args.lr=0.01",
        "data.shuffle=false",
    ]
    by_hand = transformers.AutoModelForCausalLM.from_pretrained(**arguments)
    (loss := by_hand(**padded(rows()[:8])).loss).backward()
    torch.optim.SGD(by_hand.parameters(), lr=0.01).step()
    for cut in (["data.batch_size=8"], ["data.batch_size=2", "accumulate=4"], ["data.batch_size=4", "devices=2"]):
        run = train(*settings, *cut)
        assert run.metrics["train/loss"] == pytest.approx(loss.item(), rel=1e-5)
        torch.testing.assert_close(run.load_model().state_dict(), by_hand.state_dict(), rtol=1e-5, atol=1e-5)


def test_a_step_is_that_of_the_hugging_face_trainer():
    def collate(samples):
        return padded([each["input_ids"] for each in samples])

    samples = [{"input_ids": each} for each in rows(8)]
    arguments = transformers.TrainingArguments(
        "theirs",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=4,
        max_steps=3,
        optim="sgd",
        learning_rate=0.5,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        report_to="none",
        save_strategy="no",
        use_cpu=True,
    )
    transformers.Trainer(theirs := _tiny_llama(), arguments, collate, samples).train()
    ours = [PLAIN_LM, {"model": _tiny_llama, "data": {"train": {"args": {"n": 8}}, "batch_size": 2}}, "accumulate=4"]
    ours += ["weight_by=null"]
    torch.testing.assert_close(train(*ours, "max_epochs=3").load_model().state_dict(), theirs.state_dict())
    by_samples = train(*ours, "max_epochs=3", "weight_by=samples").load_model()
    assert not torch.allclose(by_samples.lm_head.weight, theirs.lm_head.weight, atol=1e-3)
