"""Hugging Face's encoder-decoders, which make their decoder's inputs from the labels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

from torch import nn

from trainrig._base.errors import ConfigError
from trainrig._base.signatures import signature
from trainrig._lightning.patches import patched


def is_encoder_decoder(model: Any) -> bool:
    has_both = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    return bool(has_both and hasattr(model, "can_generate") and model.can_generate())


def feeds_decoder(arguments: Mapping[str, Any]) -> bool:
    return any(name.startswith("decoder_input") and value is not None for name, value in arguments.items())


def encoder_decoders_in(model: nn.Module) -> list[nn.Module]:
    """Not peft's wrappers around one, which only pass its attributes on."""
    return [each for each in model.modules() if hasattr(type(each), "can_generate") and is_encoder_decoder(each)]


@contextmanager
def decoding_for(labels: Any, models: Sequence[nn.Module]) -> Iterator[None]:
    """A call that has nothing for the decoder gets the labels. Without them, BART would decode its own input."""
    with ExitStack() as undo:
        for model in models:
            undo.enter_context(patched(model, "forward", _with_labels(model.forward, labels, type(model).__name__)))
        yield


def _with_labels(forward: Callable[..., Any], labels: Any, name: str) -> Callable[..., Any]:
    @wraps(forward)
    def fed(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(signature(forward).parameters, args, strict=False)) | kwargs
        if feeds_decoder(given) or given.get("labels") is not None:
            return forward(*args, **kwargs)
        if labels is None:
            raise ConfigError(
                f"{name} is an encoder-decoder, so its batch needs labels or decoder_input_ids. "
                "To generate text instead, use Run.load_model().generate."
            )
        return forward(*args, **kwargs | {"labels": labels})

    return fed
