"""Fits names and values to what MLflow takes."""

import hashlib
import re
from argparse import Namespace
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from mlflow.utils.validation import MAX_ENTITY_KEY_LENGTH, MAX_PARAM_VAL_LENGTH

from trainrig import hide_secrets

_DIGEST_LENGTH = 6


@lru_cache(maxsize=4096)  # It is asked for every value.
def as_key(name: str) -> str:
    """A name that loses something gets a digest of itself, so that two names never share a curve."""
    readable = re.sub(r"\[(\d+)\]", r".\1", name).replace("@", "_at_")
    # MLflow also wants a key to be a relative path in its normal form.
    parts = [re.sub(r"[^\w.\- ]|^\.(\.|$)|^$", "_", part) for part in readable.split("/")]
    key = "/".join(parts)
    if key == readable and len(key) <= MAX_ENTITY_KEY_LENGTH:
        return key
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:_DIGEST_LENGTH]
    return f"{key[: MAX_ENTITY_KEY_LENGTH - _DIGEST_LENGTH - 1]}-{digest}"


def as_text(value: object) -> str:
    text = hide_secrets(str(value))
    return text if len(text) <= MAX_PARAM_VAL_LENGTH else f"{text[: MAX_PARAM_VAL_LENGTH - 3]}..."


def flattened(values: Mapping[Any, Any] | Namespace, prefix: str = "") -> dict[str, Any]:
    """Each leaf under its dotted key."""
    leaves = {}
    for key, value in (values if isinstance(values, Mapping) else vars(values)).items():
        is_section = isinstance(value, Mapping | Namespace) and value
        leaves.update(flattened(value, f"{prefix}{key}.") if is_section else {f"{prefix}{key}": value})
    return leaves
