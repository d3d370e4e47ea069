"""Converts the weights that transformers has saved into those that its models hold.

Its files keep an older layout: keys have other names, and some tensors are split or transposed. Only `from_pretrained`
knows the way back, so we let it load a second model, which shares the file's tensors, and take that one's state dict.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any

import torch
from torch import nn

from trainrig._base.errors import ConfigError


def outermost(module: nn.Module, is_wanted: Callable[[nn.Module], object], path: str = "") -> dict[str, Any]:
    """The wanted modules that lie in no other wanted one, by their paths."""
    if is_wanted(module):
        return {path: module}
    found = (outermost(child, is_wanted, f"{path}.{name}".lstrip(".")) for name, child in module.named_children())
    return {name: each for part in found for name, each in part.items()}


def transformers_models(module: nn.Module, path: str = "") -> dict[str, Any]:
    library = sys.modules.get("transformers.modeling_utils")  # Importing it takes seconds, and would find no model.
    return outermost(module, lambda each: isinstance(each, library.PreTrainedModel), path) if library else {}


def from_file_layout(model: Any, state: Mapping[str, Any]) -> Mapping[str, Any]:
    """What does not fit stays in the result, so that loading reports it."""
    if getattr(model.config, "quantization_config", None):  # Such weights are converted only on their device.
        return state
    if kind := _library_class(model):
        return _through_from_pretrained(model, kind, state)
    for name, child in model.named_children():  # The user's own class, around models of the library's.
        for path, part in transformers_models(child, name).items():
            inside = {key.removeprefix(f"{path}."): each for key, each in state.items() if key.startswith(f"{path}.")}
            outside = {key: each for key, each in state.items() if not key.startswith(f"{path}.")}
            if inside:
                state = outside | {f"{path}.{key}": each for key, each in from_file_layout(part, inside).items()}
    return state


def _library_class(model: Any) -> Any:
    """A subclass's constructor may take other arguments. Those that end in PreTrainedModel have no layers."""
    kinds = (each for each in type(model).__mro__ if each.__module__.startswith("transformers.models."))
    return next((each for each in kinds if not each.__name__.endswith("PreTrainedModel")), None)


def _through_from_pretrained(model: Any, kind: Any, state: Mapping[str, Any]) -> Mapping[str, Any]:
    tensors = {key: each for key, each in state.items() if isinstance(each, torch.Tensor)}
    dtypes = {each.dtype for each in tensors.values() if each.is_floating_point()} or {torch.float32}
    try:
        with _quiet(), torch.random.fork_rng(devices=[]):  # It draws the weights that the file lacks.
            loaded, report = kind.from_pretrained(
                None,
                config=model.config,
                state_dict=dict(tensors),
                dtype=reduce(torch.promote_types, dtypes),
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    except RuntimeError as error:
        raise ConfigError(
            f"transformers cannot convert these weights for {kind.__name__}: {error} "
            "To see its report, build the model with from_pretrained."
        ) from error
    found, own = loaded.state_dict(), model.state_dict()
    result = {key: each for key, each in found.items() if key not in report["missing_keys"]}
    added = own.keys() - found.keys()  # By a subclass.
    result |= {key: torch.empty(()).expand(shape) for key, shape, _ in report["mismatched_keys"]}
    result |= {key: state.get(key, torch.empty(0)) for key in sorted(report["unexpected_keys"])}
    return result | {key: each for key, each in state.items() if key not in tensors or key in added}


@contextmanager
def _quiet() -> Iterator[None]:
    """Its report and progress bar would be about a model that the user never sees."""
    logging = sys.modules["transformers.utils.logging"]
    with ExitStack() as undo:
        undo.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled():
            undo.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield
