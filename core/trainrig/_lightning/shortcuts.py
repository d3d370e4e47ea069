"""Shorter ways through what Lightning does at every step, for any Trainer. speed.py has more for a config's."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import lru_cache
from types import FunctionType, MethodType
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.core import module as lightning_module
from lightning.pytorch.core.hooks import DataHooks
from lightning.pytorch.loops import training_epoch_loop
from lightning.pytorch.profilers import PassThroughProfiler, Profiler
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.call import _call_callback_hooks, _call_lightning_module_hook
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultMetric
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch._C._autograd import _profiler_enabled
from torch.optim import Optimizer

from trainrig._lightning.patches import patched
from trainrig._lightning.version import is_tested

_NOTHING = nullcontext("")
_stock_to, _stock_batch_hook, _stock_zero_grad = _ResultMetric.to, LightningModule._call_batch_hook, Optimizer.zero_grad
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
    if result.is_tensor and not keywords and arguments == (result.value.device,):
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
    if not (hook in _EMPTY_HOOKS and _is_unobserved(trainer, hook, trainer.callbacks, Callback)):
        _call_callback_hooks(trainer, hook, *given, **named)


def call_module(trainer: Trainer, hook: str, *given: Any, **named: Any) -> Any:
    """The same for the module. Its stock `optimizer_zero_grad` only calls the optimizer's."""
    is_known = hook in _EMPTY_HOOKS or hook == "optimizer_zero_grad"
    if is_known and not named and _is_unobserved(trainer, hook, [trainer.lightning_module], LightningModule):
        if hook in _EMPTY_HOOKS:
            return None
        optimizer = given[-1]
        if getattr(optimizer.zero_grad, "__func__", None) is _stock_zero_grad and not _profiler_enabled():
            return _zero_grad(optimizer)
    return _call_lightning_module_hook(trainer, hook, *given, **named)


def _zero_grad(optimizer: Optimizer) -> None:
    """What torch's own does, without its guards for the profiler and the compiler."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def call_batch_hook(module: Any, hook: str, batch: Any, *given: Any) -> Any:
    """Two of the three stock hooks return the batch. The third searches it for tensors that are on another device."""
    if trainer := module._trainer:
        holders = [each for each in (trainer.lightning_module, trainer.datamodule) if each is not None]
        if _is_unobserved(trainer, hook, holders, DataHooks):
            if hook in ("on_before_batch_transfer", "on_after_batch_transfer"):
                return batch
            is_list = hook == "transfer_batch_to_device" and type(batch) is list
            if is_list and all(type(each) is Tensor and each.device == given[0] for each in batch):
                return batch.copy()
    return _stock_batch_hook(module, hook, batch, *given)


def keeps_stock(thing: object, base: type, hooks: Iterable[str]) -> bool:
    """Whether it has the methods of `base` under these names."""
    for name in hooks:  # noqa: SIM110, as this runs many times a step and a generator costs more than the test.
        if getattr(getattr(thing, name), "__func__", None) is not getattr(base, name):
            return False
    return True


def _is_unobserved(trainer: Any, hook: str, holders: Iterable[object], base: type) -> bool:
    """Whether only Lightning's own code would run for this hook, and no profiler would hear of it."""
    stock, hooks = getattr(base, hook), (hook,)
    if type(stock) is not FunctionType or not stock.__globals__["__name__"].startswith("lightning."):
        return False  # Somebody has patched the base class.
    for each in holders:
        if not keeps_stock(each, base, hooks):
            return False
    return type(trainer.profiler) is PassThroughProfiler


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
            if call._call_callback_hooks is _call_callback_hooks:  # Otherwise somebody wants to hear of every call.
                undo.enter_context(patched(call, "_call_callback_hooks", call_callbacks))
            if call._call_lightning_module_hook is _call_lightning_module_hook:
                undo.enter_context(patched(call, "_call_lightning_module_hook", call_module))
                if LightningModule._call_batch_hook is _stock_batch_hook:
                    undo.enter_context(_replaced(LightningModule, "_call_batch_hook", call_batch_hook))
        yield


@contextmanager
def _replaced(cls: type, name: str, method: object) -> Iterator[None]:
    own = vars(cls).get(name)
    setattr(cls, name, method)
    try:
        yield
    finally:
        setattr(cls, name, own) if own else delattr(cls, name)
