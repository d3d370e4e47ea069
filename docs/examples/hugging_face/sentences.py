"""Praise and complaints, made from templates. The validation set has adjectives that training never sees."""

from transformers import AutoTokenizer, DataCollatorWithPadding

SUBJECTS = ["The film", "Our dinner", "That long train ride", "The new keyboard", "Her talk"]
ADJECTIVES = {
    "train": [
        ["awful", "boring", "bad", "dreadful", "poor"],
        ["great", "lovely", "good", "superb", "delightful"],
    ],
    "val": [["terrible", "horrible"], ["wonderful", "excellent"]],
}


def sentences(tokenizer: str, split: str) -> list[dict]:
    encode = AutoTokenizer.from_pretrained(tokenizer)
    return [
        {**encode(f"{subject} was {adjective}."), "labels": label}
        for label, adjectives in enumerate(ADJECTIVES[split])
        for adjective in adjectives
        for subject in SUBJECTS
    ]


def padding(tokenizer: str) -> DataCollatorWithPadding:
    return DataCollatorWithPadding(AutoTokenizer.from_pretrained(tokenizer))
