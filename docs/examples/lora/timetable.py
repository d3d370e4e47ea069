"""Teaches a language model the style of a station's announcements, which are made from templates."""

import random

import peft
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

TOWNS = ["Leeds", "York", "Dover", "Bath", "Hull", "Perth", "Derby", "Exeter"]


def with_lora(base: str, rank: int) -> torch.nn.Module:
    settings = peft.LoraConfig(r=rank, lora_alpha=16, fan_in_fan_out=True, task_type="CAUSAL_LM")
    return peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), settings)


def announcements(tokenizer: str, count: int, seed: int) -> list[torch.Tensor]:
    draw, encode = random.Random(seed), AutoTokenizer.from_pretrained(tokenizer)
    texts = []
    for _ in range(count):
        goal, *stops = draw.sample(TOWNS, draw.choice([1, 1, 3, 7]))
        calling = f" It calls at {', '.join(stops)}." if stops else ""
        texts.append(f"Platform {draw.randint(1, 9)} for the service to {goal}.{calling}")
    return [torch.tensor(ids) for ids in encode(texts)["input_ids"]]


def padded(rows: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    labels = pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}
