"""Models of transformers and peft go out through `engine export`, and come back through `start_from`."""

import json
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch

from support import assert_identical, train, weights
from trainrig import ConfigError, Engine

transformers, peft = (pytest.importorskip(name) for name in ("transformers", "peft"))

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TOKENS = torch.randint(3, 32, (4, 6), generator=torch.Generator().manual_seed(0))
IMAGES = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def texts():
    return [{"input_ids": row, "labels": row} for row in TOKENS]


def pairs():
    return [{"input_ids": row, "labels": row[2:]} for row in TOKENS]


def images():
    return [{"pixel_values": each, "labels": index % 2} for index, each in enumerate(IMAGES)]


def config(model, **more):
    """`model` is a function, or for a run that is exported, the name of one in MODELS."""
    data = f"{__file__}:{DATA.get(model, 'texts')}"
    return {
        "name": "t",
        "seed": 0,
        "accelerator": "cpu",
        "loggers": [],
        "model": {"name": f"{__file__}:built", "args": {"name": model}} if model in MODELS else lambda: model(),
        "data": {"train": data, "val": data, "batch_size": 4},
        "optimizer": {"name": "adamw", "args": {"lr": 0.05}},
        "max_steps": 2,
    } | more


def score(*sources):
    return Engine.from_config(*sources).validate()["val/loss"]


def exported(engine, run, output="out", *options):
    result = engine("export", run.folder, "--output", output, *options)
    assert result.status == 0, result.err
    return output


def llama(**settings):
    torch.manual_seed(1)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **SIZES, **settings))


def mixtral():
    settings = transformers.MixtralConfig(vocab_size=32, num_local_experts=2, num_key_value_heads=2, **SIZES)
    return transformers.MixtralForCausalLM(settings)


def vit(labels=2):
    settings = transformers.ViTConfig(image_size=8, patch_size=4, num_labels=labels, **SIZES)
    return transformers.ViTForImageClassification(settings)


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=32, decoder_start_token_id=0, **sizes)
    )


def bart():
    half = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in half.items()}
    return transformers.BartForConditionalGeneration(transformers.BartConfig(vocab_size=32, d_model=16, **sizes))


def saved_llama():
    llama().save_pretrained("base")
    return transformers.AutoModelForCausalLM.from_pretrained("base")


def low_rank(kind="LoraConfig", **settings):
    return getattr(peft, kind)(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", **settings)


def adapted(kind="LoraConfig", **settings):
    return peft.get_peft_model(llama(), low_rank(kind, **settings))


def prompted(kind, **settings):
    return peft.get_peft_model(llama(), getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=3, **settings))


def named(base=saved_llama):
    return peft.get_peft_model(base(), low_rank(), adapter_name="mine")


def with_two():
    model = named()
    model.add_adapter("second", low_rank(lora_alpha=3))
    model.set_adapter("second")
    return model


def added(base=saved_llama):
    model = base()
    model.add_adapter(low_rank(modules_to_save=["lm_head"]), "mine")
    return model


def with_more_tokens():
    model = saved_llama()
    model.resize_token_embeddings(36)
    return peft.get_peft_model(model, low_rank())


class Wrapper(torch.nn.Module):
    def __init__(self, inner, name="model"):
        super().__init__()
        self.add_module(name, inner)

    def forward(self, **batch):
        return next(self.children())(**batch)


def with_trained_norm():
    (model := adapted()).get_base_model().model.norm.requires_grad_(True)
    return model


ROUND_TRIPS = {
    "experts": mixtral,
    "vit": vit,
    "t5": t5,
    "wrapped": lambda: Wrapper(mixtral()),
    "tied": lambda: Wrapper(llama(tie_word_embeddings=True)),
    "compiled": lambda: Wrapper(torch.compile(named(), backend="eager")),
    "prompt": partial(prompted, "PromptTuningConfig"),
    "prefix": partial(prompted, "PrefixTuningConfig"),
    "named": named,
    "two adapters": with_two,
    "add_adapter": added,
    "add_adapter, base from a config": partial(added, llama),
    "added tokens": with_more_tokens,
}
MODELS = ROUND_TRIPS | {"trained norm": with_trained_norm, "bart": bart, "wrapped bart": lambda: Wrapper(bart())}
DATA = {vit: "images", "vit": "images", "t5": "pairs", "bart": "pairs", "wrapped bart": "pairs"}


def built(name):
    return MODELS[name]()


@pytest.mark.parametrize("model", ROUND_TRIPS)
def test_an_exported_folder_gives_the_runs_score_as_start_from(engine, model):
    with torch.compiler.set_stance("force_eager"):
        run = train(config(model))
        folder = exported(engine, run)
        assert score(config(model, start_from=folder)) == pytest.approx(run.metrics["val/loss"], abs=1e-6)


def test_a_renamed_backbone_is_loaded_under_a_new_head_and_from_a_bare_file():
    (source := vit(labels=5)).save_pretrained("five")
    with pytest.raises(ConfigError, match=r"fit the model\. Of another shape: classifier"):
        score(config(vit, start_from="five"))
    Path("five/model.safetensors").rename("bare.safetensors")
    run = train(config(vit, start_from={"path": "bare.safetensors", "strict": False}), "optimizer.args.lr=0")
    assert_identical(run.load_model().vit.state_dict(), source.vit.state_dict())


def test_the_part_that_a_folder_belongs_to_is_named():
    llama(tie_word_embeddings=True).save_pretrained("tied")
    with pytest.raises(ConfigError, match="into: language"):
        score(config(lambda: Wrapper(llama(tie_word_embeddings=True), "language"), start_from="tied"))


@pytest.mark.parametrize("model", [adapted, partial(added, llama)])
def test_base_weights_are_never_loaded_around_the_layers_of_an_adapter(model):
    llama().save_pretrained("whole")
    with pytest.raises(ConfigError, match="before it adds the adapter"):
        score(config(model, start_from={"path": "whole", "strict": False}))


@pytest.mark.parametrize(
    ("kind", "saved", "own"),
    [
        ("LoHaConfig", {"alpha": 32}, {"alpha": 2}),
        ("LoraConfig", {"init_lora_weights": "pissa"}, {}),
        ("LoraConfig", {"trainable_token_indices": [1, 2]}, {"trainable_token_indices": [3, 4]}),
    ],
)
def test_an_adapter_with_other_settings_is_refused(kind, saved, own):
    adapted(kind, **saved).save_pretrained("adapter")
    with pytest.raises(ConfigError, match=f"was trained with {next(iter(saved))}="):
        score(config(partial(adapted, kind, **own), start_from="adapter"))


def test_settings_that_change_no_output_may_differ_and_an_absent_one_has_its_default():
    (source := adapted(init_lora_weights=False, lora_dropout=0.3).eval()).save_pretrained("adapter")
    file = Path("adapter/adapter_config.json")
    file.write_text(json.dumps({k: v for k, v in json.loads(file.read_text()).items() if k != "use_rslora"}))
    assert score(config(adapted, start_from="adapter")) == pytest.approx(source(TOKENS, labels=TOKENS).loss.item())
    with pytest.raises(ConfigError, match="use_rslora=False, and the model has True"):
        score(config(partial(adapted, use_rslora=True), start_from="adapter"))


def test_an_adapter_that_lacks_a_weight_or_fits_two_parts_is_refused():
    adapted().save_pretrained("adapter")
    with pytest.raises(ConfigError, match=r"may be the adapter of any of 0, 1"):
        score(config(lambda: torch.nn.Sequential(adapted(), adapted()), start_from="adapter"))
    state = safetensors.torch.load_file(file := "adapter/adapter_model.safetensors")
    safetensors.torch.save_file({key: each.clone() for key, each in list(state.items())[1:]}, file)
    with pytest.raises(ConfigError, match=f"Missing: {next(iter(state))}"):
        score(config(adapted, start_from="adapter"))


def test_prompts_are_not_fed_to_the_encoder_that_made_them():
    model = partial(prompted, "PromptEncoderConfig", encoder_hidden_size=8)
    model().save_pretrained("adapter")
    with pytest.raises(ConfigError, match="only the output of the prompt encoder"):
        score(config(model, start_from="adapter"))


@pytest.mark.parametrize("model", ["named", "add_adapter"])
def test_an_adapter_of_any_name_loads_in_peft_and_merged_in_transformers(engine, model):
    run, load = train(config(model)), transformers.AutoModelForCausalLM.from_pretrained
    expected = run.load_model()(TOKENS).logits
    adapter, whole = exported(engine, run, "adapter"), exported(engine, run, "whole", "--merge")
    torch.testing.assert_close(peft.PeftModel.from_pretrained(load("base"), adapter)(TOKENS).logits, expected)
    assert not Path(whole, "adapter_config.json").exists()
    torch.testing.assert_close(load(whole)(TOKENS).logits, expected)


def test_an_adapter_is_not_exported_without_base_weights_that_were_trained_with_it(engine):
    result = engine("export", train(config("trained norm")).folder, "--output", "adapter")
    assert result.status == 1 and "add --merge" in result.err


@pytest.mark.parametrize("model", ["t5", "bart", "wrapped bart"])
def test_the_example_call_of_an_encoder_decoder_gives_the_logits_of_the_targets(model):
    run = train(config(model))
    loaded, (_, args, kwargs) = run.load_model(), run.example_call()
    with torch.no_grad():
        expected = loaded(input_ids=TOKENS, labels=TOKENS[:, 2:].clone()).logits
        assert torch.equal(loaded(*args, **kwargs).logits, expected)


def test_the_graph_of_an_encoder_decoder_takes_the_tokens_so_far(engine):
    runtime, run = pytest.importorskip("onnxruntime"), train(config("t5"))
    session = runtime.InferenceSession(exported(engine, run, "m.onnx"))
    inputs = {"input_ids": TOKENS[:3, :5].clone(), "decoder_input_ids": TOKENS[:3, :2].clone()}
    (logits,) = session.run(None, {name: each.numpy() for name, each in inputs.items()})
    torch.testing.assert_close(torch.from_numpy(logits), run.load_model()(**inputs).logits, rtol=1e-4, atol=1e-4)


def test_recompute_changes_nothing_under_prefix_tuning():
    model = partial(prompted, "PrefixTuningConfig")
    assert_identical(weights(train(config(model, recompute=["*.layers"]))), weights(train(config(model))))


def words(count=32, first="w"):
    import tokenizers

    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"{first}{i}": i for i in range(count)}, f"{first}0"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner)


def with_pad_token():
    """Its tokenizer is gone when it returns, and the base's lacks what was added."""
    model, tokenizer = saved_llama(), transformers.AutoTokenizer.from_pretrained("base")
    tokenizer.add_special_tokens({"pad_token": "<pad>", "additional_special_tokens": ["<user>"]})
    transformers.AutoTokenizer.from_pretrained("base")
    model.resize_token_embeddings(len(tokenizer))
    model.generation_config.max_new_tokens = 7
    return peft.get_peft_model(model, low_rank(modules_to_save=["embed_tokens", "lm_head"]))


def from_config_of_base():
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained("base"))


def saved_vit():
    vit().save_pretrained("base")
    return transformers.AutoModelForImageClassification.from_pretrained("base", id2label={0: "cat", 1: "dog"})


MODELS |= {"pad token": with_pad_token, "from config": from_config_of_base, "saved vit": saved_vit}
DATA["saved vit"] = "images"


def test_a_folder_has_the_tokens_that_the_runs_code_has_added(engine):
    words().save_pretrained("base")
    run = train(config("pad token"))
    for folder, load in [
        (exported(engine, run, "adapter"), peft.AutoPeftModelForCausalLM.from_pretrained),
        (exported(engine, run, "whole", "--merge"), transformers.AutoModelForCausalLM.from_pretrained),
    ]:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        assert (tokenizer.encode("<user> w5"), tokenizer.pad_token_id) == ([33, 5], 32)
        assert transformers.GenerationConfig.from_pretrained(folder).max_new_tokens == 7
        torch.testing.assert_close(load(folder)(TOKENS + 2).logits, run.load_model()(TOKENS + 2).logits)


def with_new_end():
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    (model := saved_llama()).resize_token_embeddings(40)
    return peft.get_peft_model(model, low_rank())


MODELS["new end"] = with_new_end


def test_generation_stops_at_a_new_end_and_an_adapter_has_the_settings_of_its_base(engine):
    words().save_pretrained("base")
    run, load = train(config("new end")), transformers.AutoModelForCausalLM.from_pretrained
    assert load(exported(engine, run, "whole", "--merge")).generation_config.eos_token_id == [2, 32]
    settings = transformers.AutoConfig.from_pretrained(f"{exported(engine, run)}/base_config.json")
    loaded = peft.PeftModel.from_pretrained(load("base", config=settings, ignore_mismatched_sizes=True), "out")
    torch.testing.assert_close(loaded(TOKENS + 8).logits, run.load_model()(TOKENS + 8).logits)
    words(41).save_pretrained("wide")
    assert "for only 40" in engine("export", run.folder, "--output", "odd", "--tokenizer", "wide").out


def test_a_folder_has_the_tokenizer_of_its_base_or_the_export_stops(engine):
    def refusal(*options):
        result = engine("export", run.folder, "--output", "no", *options)
        assert result.status == 2 and "--tokenizer" in result.err and not Path("no").exists()
        return result.err

    llama().config.save_pretrained("base")
    run = train(config("from config"))
    assert not list(Path(exported(engine, run, "bare")).glob("token*"))
    assert "has no tokenizer" in refusal("--tokenizer", "bare")
    words().save_pretrained("base")
    generate = transformers.pipeline("text-generation", exported(engine, run))
    assert generate.tokenizer.encode("w5 w31") == [5, 31]
    words(8).save_pretrained("base")
    assert f"the token {TOKENS.max()}" in refusal()
    Path("base/tokenizer.json").write_text("{")
    assert "cannot read base" in refusal()
    Path("base/tokenizer.json").unlink()
    assert "cannot read base" in refusal()
    words(first="v").save_pretrained("other")
    assert "v31" in Path(exported(engine, run, "named", "--tokenizer", "other"), "tokenizer.json").read_text()
    assert not list(Path(exported(engine, run, "without", "--tokenizer", "none")).glob("token*"))


def test_a_classifier_has_its_processor_and_its_probabilities_have_its_labels(engine):
    transformers.ViTImageProcessorPil(size={"height": 8, "width": 8}).save_pretrained("base")
    run = train(config("saved vit"))
    assert json.loads(Path(exported(engine, run), "preprocessor_config.json").read_text())["size"]["height"] == 8
    file = run.predict(f"data.predict={__file__}:images", output="p.json", probabilities=True)
    expected = run.load_model()(IMAGES).logits.softmax(1).tolist()
    found = [row["probability"] for row in json.loads(file.read_text())]
    assert found == [pytest.approx({"cat": cat, "dog": dog}, rel=1e-5) for cat, dog in expected]


def test_a_language_models_probabilities_are_over_its_words():
    run = train(config("named"))
    found = run.predict(f"data.predict={__file__}:texts", probabilities=True)
    torch.testing.assert_close(found, run.load_model()(TOKENS).logits.softmax(-1))
