"""Gathers weights where FSDP alone would hang or fail: in evaluation, and for calls from hooks."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

_DONE = -1


class Lockstep:
    """Lets ranks evaluate unequal numbers of batches, or generate unequal numbers of tokens, with no padding.

    Before a unit runs, the ranks tell each other which one they need, and all join in gathering each of those. A rank
    that has no batches left goes on doing that until none has.
    """

    def __init__(self, units: Sequence[Any], group: dist.ProcessGroup) -> None:
        self._units, self._group = units, group
        self._running: set[int] = set()
        self.is_on = False
        for index, unit in enumerate(units):
            unit.register_forward_pre_hook(lambda *_, index=index: self._enter(index), prepend=True)
            unit.register_forward_hook(lambda *_, index=index: self._leave(index), always_call=True)

    def finish(self) -> None:
        while self.is_on and self._serve(_DONE):
            pass
        self.is_on = False

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter(self, index: int) -> None:
        if self.is_on:
            self._serve(index)
            self._running.add(index)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _leave(self, index: int) -> None:
        self._running.discard(index)

    def _serve(self, own: int) -> bool:
        """Whether any rank has asked for a unit."""
        asked = torch.zeros(len(self._units) + 1, dtype=torch.int32, device="cpu")
        asked[own] = 1
        dist.all_reduce(asked, group=self._group)
        wanted = asked[:_DONE].nonzero().flatten().tolist()
        for index in wanted:
            unit = self._units[index]
            unit.reshard()  # One that is whole here would take no part.
            unit.unshard()
            if index != own and index not in self._running:
                unit.reshard()
        return bool(wanted)


class Root(nn.Module):
    """Stands around the LightningModule as DDP's wrapper does, and owns the weights that lie in no unit."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self._holders = _Holders(self)

    def forward(self, *args: Any, is_idle: bool = False, **kwargs: Any) -> Any:
        if is_idle:
            return None
        was_held = self._holders.is_held
        self._holders.is_held = True
        try:
            return self.module(*args, **kwargs)
        finally:
            self._holders.is_held = was_held

    def start(self) -> None:
        """FSDP takes the first module that is called for its root. Later, a hook may call any."""
        with torch.no_grad():
            self(is_idle=True)
        self.release()
        self._holders.watch(self.module)

    def hold(self) -> None:
        self._holders.root.unshard()
        self._holders.is_held = True

    def release(self) -> None:
        self._holders.root.reshard()
        self._holders.is_held = False


class _Holders:
    """Gathers the root's weights around a call from outside a step."""

    def __init__(self, root: Any) -> None:
        self.root, self.is_held = root, False
        self._caller: nn.Module | None = None

    def watch(self, module: nn.Module) -> None:
        if not isinstance(module, FSDPModule) and next(module.parameters(), None) is not None:
            module.register_forward_pre_hook(self._enter, prepend=True)
            module.register_forward_hook(self._leave, always_call=True)
            for child in module.children():
                self.watch(child)

    def _enter(self, module: nn.Module, *_: Any) -> None:
        if not self.is_held:
            self._caller = module
            self.root.hold()

    def _leave(self, module: nn.Module, *_: Any) -> None:
        if module is self._caller:
            self._caller = None
            self.root.release()
