"""Work that Lightning repeats at every step, done once. It suits any Trainer, and pays for an attached one's saves."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import lru_cache
from types import FunctionType, MethodType
from typing import Any

from lightning.pytorch.core import module as lightning_module
from lightning.pytorch.loops import training_epoch_loop
from lightning.pytorch.profilers import PassThroughProfiler, Profiler
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultMetric
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from trainrig._lightning.patches import patched
from trainrig._lightning.version import is_tested

_NOTHING, _stock_to = nullcontext(""), _ResultMetric.to
_is_in_function = lru_cache(maxsize=16)(is_param_in_hook_signature)


def is_in_signature(hook: Callable[..., Any], name: str, **options: Any) -> bool:
    """Each step and each `self.log` asks this about `training_step`."""
    if type(hook) is not MethodType or type(hook.__func__) is not FunctionType:
        return is_param_in_hook_signature(hook, name, **options)
    return _is_in_function(hook.__func__, name, **options)


def idle_profile(profiler: PassThroughProfiler, action_name: str) -> Any:
    """Lightning enters some thirty profiler contexts at each step, and its own idle one is a generator."""
    return _NOTHING if type(profiler) is PassThroughProfiler else Profiler.profile(profiler, action_name)


def settled_to(result: Any, *arguments: Any, **keywords: Any) -> Any:
    """Each `self.log` calls `to`, and Lightning would search all the attributes for tensors to move."""
    if result.is_tensor and result._update_count and not keywords and arguments == (result.value.device,):
        return result
    return _stock_to(result, *arguments, **keywords)


@contextmanager
def shortcuts() -> Iterator[None]:
    with ExitStack() as undo:
        if is_tested():
            for module in (lightning_module, training_epoch_loop):
                undo.enter_context(patched(module, "is_param_in_hook_signature", is_in_signature))
            undo.enter_context(_replaced(PassThroughProfiler, "profile", idle_profile))
            undo.enter_context(_replaced(_ResultMetric, "to", settled_to))
        yield


@contextmanager
def _replaced(cls: type, name: str, method: object) -> Iterator[None]:
    own = vars(cls).get(name)
    setattr(cls, name, method)
    try:
        yield
    finally:
        setattr(cls, name, own) if own else delattr(cls, name)
