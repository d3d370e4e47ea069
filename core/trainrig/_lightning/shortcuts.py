"""Work that Lightning repeats at every step, done once. It suits any Trainer, and pays for an attached one's saves."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import lru_cache
from types import FunctionType, MethodType
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.core import module as lightning_module
from lightning.pytorch.loops import training_epoch_loop
from lightning.pytorch.profilers import PassThroughProfiler, Profiler
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.call import _call_callback_hooks, _call_lightning_module_hook
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultMetric
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from trainrig._lightning.patches import patched
from trainrig._lightning.version import is_tested

_NOTHING, _stock_to = nullcontext(""), _ResultMetric.to
WITHIN_STEP = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")
_EMPTY_HOOKS = {*WITHIN_STEP, "on_train_batch_start", "on_train_batch_end"}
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


def set_attribute(module: LightningModule, name: str, value: Any) -> None:
    """The running hook's name is set twice for each hook, and nn.Module first asks whether it is a parameter."""
    if name == "_current_fx_name":
        module.__dict__[name] = value
    else:
        super(LightningModule, module).__setattr__(name, value)


def is_same_stage(stage: RunningStage, other: object) -> bool:
    """`trainer.training` and its like are asked many times a step, and Lightning compares the texts in lower case."""
    return stage is other if type(other) is RunningStage else super(RunningStage, stage).__eq__(other)


def apply_to_logged(value: Any, dtype: Any, function: Any, *given: Any, **named: Any) -> Any:
    """`self.log` searches its value twice for what it must not hold, and a tensor holds nothing."""
    if type(value) is Tensor and (dtype is dict or Tensor in named.get("wrong_dtype", ())):
        return value
    return apply_to_collection(value, dtype, function, *given, **named)


def call_callbacks(trainer: Any, hook: str, *given: Any, **named: Any) -> None:
    """Most callbacks have none of a step's hooks, and Lightning would still work out a label for each."""
    if not _is_idle(trainer, hook, trainer.callbacks, Callback):
        _call_callback_hooks(trainer, hook, *given, **named)


def call_module(trainer: Trainer, hook: str, *given: Any, **named: Any) -> Any:
    if named or not _is_idle(trainer, hook, [trainer.lightning_module], LightningModule):
        return _call_lightning_module_hook(trainer, hook, *given, **named)
    return None


def _is_idle(trainer: Any, hook: str, holders: Iterable[object], base: type) -> bool:
    if hook not in _EMPTY_HOOKS or type(trainer.profiler) is not PassThroughProfiler:
        return False
    stock = getattr(base, hook)
    if type(stock) is not FunctionType or not stock.__globals__["__name__"].startswith("lightning."):
        return False  # Somebody has patched the base class.
    return all(getattr(getattr(each, hook), "__func__", None) is stock for each in holders)


@contextmanager
def shortcuts() -> Iterator[None]:
    with ExitStack() as undo:
        if is_tested():
            for module in (lightning_module, training_epoch_loop):
                undo.enter_context(patched(module, "is_param_in_hook_signature", is_in_signature))
            undo.enter_context(_replaced(PassThroughProfiler, "profile", idle_profile))
            undo.enter_context(_replaced(_ResultMetric, "to", settled_to))
            undo.enter_context(_replaced(LightningModule, "__setattr__", set_attribute))
            undo.enter_context(_replaced(RunningStage, "__eq__", is_same_stage))
            undo.enter_context(patched(lightning_module, "apply_to_collection", apply_to_logged))
            for stock, ours in ((_call_callback_hooks, call_callbacks), (_call_lightning_module_hook, call_module)):
                if getattr(call, stock.__name__) is stock:  # Otherwise somebody wants to hear of every call.
                    undo.enter_context(patched(call, stock.__name__, ours))
        yield


@contextmanager
def _replaced(cls: type, name: str, method: object) -> Iterator[None]:
    own = vars(cls).get(name)
    setattr(cls, name, method)
    try:
        yield
    finally:
        setattr(cls, name, own) if own else delattr(cls, name)
