"""Gives a Hugging Face folder its tokenizer and processor: those that the run's code makes, or else its base's."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

from trainrig import ConfigError, RunFailed

NONE = "none"
_TOKENIZER, _PROCESSOR = "PreTrainedTokenizerBase", "ProcessorMixin"
_PARTS_OF_PROCESSOR = ("ImageProcessingMixin", "FeatureExtractionMixin")
_FILES = {
    "AutoProcessor": ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    "AutoTokenizer": (
        *("tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt"),
        *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    ),
}
_FIX = f"Name the folder or model that has the right one, as in --tokenizer PATH, or give --tokenizer {NONE}."


@contextmanager
def watching(is_needed: bool) -> Iterator[list[Any]]:
    """Yields the tokenizers and processors that are made meanwhile. Only these have the tokens that were added."""
    made: list[Any] = []

    def noting(construct: Any) -> Any:
        @wraps(construct)
        def noted(self: Any, *args: Any, **kwargs: Any) -> None:
            construct(self, *args, **kwargs)
            made.append(self)

        return noted

    names = (_TOKENIZER, _PROCESSOR, *_PARTS_OF_PROCESSOR) if is_needed and find_spec("transformers") else ()
    with ExitStack() as undo:
        for kind in _classes(*names):
            undo.enter_context(patch.object(kind, "__init__", noting(kind.__init__)))
        yield made


def save(model: Any, folder: Path, made: Sequence[Any], given: str | None, input_ids: Any) -> str:
    """Returns what the report says of them. `input_ids` are those of a real batch, if it has such."""
    if given == NONE:
        return ""
    source, made = given or getattr(model, "name_or_path", ""), () if given else made
    reads_text = getattr(model, "main_input_name", None) == "input_ids"
    processor = next(reversed(_among(made, _PROCESSOR) or _among(made, *_PARTS_OF_PROCESSOR)), None)
    tokenizer = own = _widest(_among(made, _TOKENIZER))
    if source and processor is None:
        processor = _stored(source, "AutoProcessor", must_know=not reads_text)
    if source and tokenizer is None:
        tokenizer = _stored(source, "AutoTokenizer", must_know=reads_text)
    if given and processor is None and tokenizer is None:
        raise ConfigError(f"--tokenizer: {given} has no tokenizer and no processor. {_FIX}")

    report = ""
    if processor is not None:
        processor.save_pretrained(folder)
        type(processor).from_pretrained(folder)
        report += f" It has a {type(processor).__name__}."
    if tokenizer is not None:
        origin = "that the run's code makes" if own is not None else f"of {source}"
        if input_ids is not None and (largest := int(input_ids.max())) > max(tokenizer.get_vocab().values()):
            raise ConfigError(f"the run's data have the token {largest}, which the tokenizer {origin} lacks. {_FIX}")
        _save_checked(tokenizer, folder)
        report += f" It has the tokenizer {origin}, with {len(tokenizer):,} tokens."
        report += _stop_at_eos(model, tokenizer) + _about_embeddings(model, tokenizer)
    return report


def _stop_at_eos(model: Any, tokenizer: Any) -> str:
    """A model that has learnt to end with a new token would otherwise write on past it."""
    generation, eos = getattr(model, "generation_config", None), tokenizer.eos_token_id
    if generation is None or eos is None:
        return ""
    known = generation.eos_token_id
    stops = [known] if isinstance(known, int) else list(known or ())
    if eos in stops:
        return ""
    generation.eos_token_id = [*stops, eos] if stops else eos
    return f" Generation now stops at its {tokenizer.eos_token} too."


def _about_embeddings(model: Any, tokenizer: Any) -> str:
    """This is no error, since some published models lack the embeddings of tokens that they never see."""
    if getattr(model, "main_input_name", None) == "input_ids":
        with suppress(NotImplementedError, AttributeError):  # Not every model can tell.
            if (rows := len(model.get_input_embeddings().weight)) < len(tokenizer):
                return f" The model has embeddings for only {rows:,} of them, and fails on a text with any other."
    return ""


def _save_checked(tokenizer: Any, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    loaded = type(tokenizer).from_pretrained(folder)
    if loaded.get_vocab() != tokenizer.get_vocab():
        raise RunFailed(f"nothing was exported, because the tokenizer has other tokens once it is read back. {_FIX}")


def _among(made: Sequence[Any], *names: str) -> list[Any]:
    return [each for each in made if isinstance(each, _classes(*names))]


def _classes(*names: str) -> tuple[Any, ...]:
    return tuple(getattr(import_module("transformers"), name) for name in names)


def _widest(tokenizers: list[Any]) -> Any:
    """Code often loads a tokenizer in several places, and adds tokens or sets the padding token in only one."""
    if not tokenizers:
        return None
    widest = max(reversed(tokenizers), key=lambda each: (len(each), len(each.special_tokens_map)))
    tokens = widest.get_vocab().items()
    if not all(each.get_vocab().items() <= tokens for each in tokenizers):
        raise ConfigError(f"the run's code makes several tokenizers, which number their tokens differently. {_FIX}")
    return widest


def _stored(source: str, loader: str, *, must_know: bool) -> Any:
    """None if the source has none. Asked for a tokenizer that is not there, transformers would make an empty one."""
    try:
        if not _has_any(source, _FILES[loader], must_know):
            return None
        found = _classes(loader)[0].from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # Its libraries raise errors of every kind for a damaged file.
        raise ConfigError(f"{loader} cannot read {source}: {str(error).strip().rstrip('.')}. {_FIX}") from error
    is_tokenizer = isinstance(found, _classes(_TOKENIZER))
    if is_tokenizer != (loader == "AutoTokenizer") or (is_tokenizer and len(found) <= len(found.added_tokens_decoder)):
        raise ConfigError(f"{loader} cannot read {source}: some of its files are missing or damaged. {_FIX}")
    return found


def _has_any(source: str, names: Sequence[str], must_know: bool) -> bool:
    if os.path.isdir(source):
        return any(Path(source, name).exists() for name in names)
    hub, unanswered = import_module("huggingface_hub"), None
    for name in names:
        try:
            return bool(hub.hf_hub_download(source, name))
        except hub.errors.LocalEntryNotFoundError as error:  # The hub is out of reach. Its cache notes absent files.
            unanswered = error if hub.try_to_load_from_cache(source, name) is None else unanswered
        except hub.errors.EntryNotFoundError:
            continue
    if unanswered and must_know:
        raise unanswered
    return False
