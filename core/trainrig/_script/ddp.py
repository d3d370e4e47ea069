"""A script's own DDP: what it needs to resume exactly, and to keep its ranks from drifting apart."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from trainrig._lightning.interception import intercepted
from trainrig._ranks.agreement import Agreement, is_local_sgd
from trainrig._ranks.gradient_buckets import GradientOrder, fixed_buckets
from trainrig._ranks.gradients import average_gradients
from trainrig._ranks.world import World
from trainrig._registry.contracts import FinishesGradients
from trainrig._state.digest import digest
from trainrig._trainer.fit import callbacks_of

_LIKELY_CAUSE = (
    "The likely cause is code that sets a weight, a gradient or a learning rate by a rank's own data or random "
    "numbers: a scheduler's metric that is logged without sync_dist=True, a parameter that is made outside the module "
    "or during training with no common seed, or loss.backward() beside self.manual_backward(loss)."
)


class Ddp:
    """With one process it does nothing."""

    def __init__(self, trainer: Trainer, world: World, saved: Mapping[str, Any] | None) -> None:
        self._trainer, self._world, self._saved = trainer, world, saved or {}
        self.agreement = Agreement(world, _LIKELY_CAUSE)
        self._wrapper: DistributedDataParallel | None = None
        self._order: GradientOrder | None = None
        self._left_alone: set[int] = set()
        """The parameters that the reducer averages, or is told to ignore."""
        self._has_seen_backward = False
        self._needs_help = world.size > 1 and not isinstance(trainer.strategy, FinishesGradients)
        """A strategy that finishes the gradients, as our plugin's does, also sees to the order of their sums."""

    @contextmanager
    def wrapping(self, for_the_fit: ExitStack) -> Iterator[None]:
        """Around the strategy's `setup`."""
        if not self._needs_help:
            yield
            return
        strategy, module, names = self._trainer.strategy, self._trainer.lightning_module, self._saved.get("order")
        named = dict(module.named_parameters())
        with fixed_buckets([named[name] for name in names or () if name in named]) as reduced:
            yield
        if isinstance(wrapper := strategy.model, DistributedDataParallel):
            self._wrapper, self._order = wrapper, GradientOrder(wrapper, names)
            self._left_alone = set(map(id, reduced)) | self._ignored()
            for_the_fit.enter_context(intercepted(strategy.precision_plugin, "backward", self._backward))
            for optimizer in () if module.automatic_optimization else self._trainer.optimizers:
                if hasattr(optimizer, "_optimizer_step_pre_hooks"):  # A wrapper may skip Optimizer's constructor.
                    for_the_fit.enter_context(optimizer.register_step_pre_hook(self._before_step))

    def obstacle(self) -> str | None:
        """What keeps it from being resumed exactly. A checkpoint has only the first rank's weights."""
        if not self._needs_help:
            return None
        if self._wrapper is None:
            return f"its {type(self._trainer.strategy).__name__} does not use DistributedDataParallel"
        if is_local_sgd(self._trainer):
            return "its ranks have different weights, by local SGD"
        if any(id(each) in self._ignored() for each in self._optimized()):
            return "it trains parameters that DDP is told to ignore"
        if stateful := [state for _, state in self._wrapper._comm_hooks if hasattr(state, "error_dict")]:
            return f"its communication hook keeps a {type(stateful[0]).__name__}"
        return None

    @property
    def can_be_saved(self) -> bool:
        return not (self._order and self._order.is_halfway)

    def state_dict(self) -> dict[str, Any] | None:
        if not isinstance(wrapper := self._trainer.strategy.model, DistributedDataParallel):
            return None
        return {"order": self._order and self._order.names, "syncs_buffers": wrapper.require_forward_param_sync}

    def own_buffers(self, *, is_over: bool) -> dict[str, Tensor]:
        """None are needed if DDP is going to broadcast the first rank's. Under manual optimization, it never does."""
        module, wrapper = self._trainer.lightning_module, self._trainer.strategy.model
        if module.automatic_optimization and getattr(wrapper, "broadcast_buffers", False) and not is_over:
            return {}
        return {name: each.detach().to("cpu", copy=True) for name, each in module.named_buffers()}

    def restore(self, own_buffers: Mapping[str, Tensor]) -> None:
        """After a validation, DDP leaves out the next broadcast of the buffers."""
        for name, buffer in self._trainer.lightning_module.named_buffers():
            if (own := own_buffers.get(name)) is not None and own.shape == buffer.shape:
                buffer.data.copy_(own)
        if isinstance(wrapper := self._trainer.strategy.model, DistributedDataParallel) and self._saved:
            wrapper.require_forward_param_sync = self._saved["syncs_buffers"]

    def scores_of_callbacks(self) -> dict[str, Any]:
        """Each rank has its own, unless the metric is synced, and all have a say in what these callbacks decide."""
        own = [each for each in callbacks_of(self._trainer) if isinstance(each, EarlyStopping | ModelCheckpoint)]
        return {each.state_key: each.state_dict() for each in own}

    def _backward(self, stock: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        """DDP averages only what was trainable, and in the module, when it was built."""
        wrapper, self._has_seen_backward = self._wrapper, True
        if wrapper is None or self._order is None or not wrapper.require_backward_grad_sync:
            return stock(*arguments, **keywords)
        with self._order.backward():
            stock(*arguments, **keywords)
        others = [each for each in self._optimized() if id(each) not in self._left_alone and each.requires_grad]
        if others := [each for each in others if not getattr(each, "_ddp_ignored", False)]:
            average_gradients(others, self._trainer.strategy.root_device)

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        """DDP sees nothing of a plain `loss.backward()`. What the module has averaged itself keeps its bits."""
        if self._has_seen_backward:
            return
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        if len(set(self._world.gather(digest([each.grad for each in parameters])))) > 1:
            average_gradients(parameters, self._trainer.strategy.root_device)

    def _optimized(self) -> list[Any]:
        groups = (group for optimizer in self._trainer.optimizers for group in optimizer.param_groups)
        return list({id(each): each for group in groups for each in group["params"]}.values())

    def _ignored(self) -> set[int]:
        names = {name.removeprefix(".") for name in self._wrapper.parameters_to_ignore} if self._wrapper else set()
        named = self._trainer.lightning_module.named_parameters()
        marked = {id(each) for each in self._optimized() if getattr(each, "_ddp_ignored", False)}
        return marked | {id(each) for name, each in named if name in names}
