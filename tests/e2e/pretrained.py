"""Tiny stand-ins for the examples' models, built from their configs and saved as a download would be."""

import re

import pytest
import torch

from support import REPO

GPT2, BERT = "distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"
SOURCES = ["tiny", pytest.param("real", marks=pytest.mark.hub)]


def tiny(name, folder):
    """Returns what takes the place of the model's name. The tokenizer knows each word of the example's code."""
    import tokenizers
    import transformers

    code = REPO / "docs/examples" / {GPT2: "lora/timetable.py", BERT: "hugging_face/sentences.py"}[name]
    words = ["[PAD]", "[UNK]", *sorted({*re.findall(r"[A-Za-z]+", code.read_text()), *"123456789.,"})]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]").save_pretrained(folder)
    sizes = {"vocab_size": len(words), "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    if name == GPT2:
        # With the usual small weights, no adapter could make the frozen head prefer any word.
        config = transformers.GPT2Config(**sizes, initializer_range=0.2, bos_token_id=0, eos_token_id=0)
        transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    else:
        transformers.BertModel(transformers.BertConfig(**sizes, intermediate_size=64)).save_pretrained(folder)
    return str(folder)


def use_tiny_models(config):
    """Rewrites a copy of an example's config."""
    for name in (GPT2, BERT):
        if name in (text := config.read_text()):
            config.write_text(text.replace(name, tiny(name, config.absolute().parents[1] / "downloads" / name)))
