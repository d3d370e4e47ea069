"""Lightning's DDPStrategy with this plugin's options. It keeps the ranks equal, whatever a training step does."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.optim import LBFGS, Optimizer

from trainrig import FinishesGradients
from trainrig_ddp.batch_norm import BatchNormPool
from trainrig_ddp.gradients import Gradients, ManualGradients
from trainrig_ddp.parameters import IGNORED, SharedParameters, require_alike
from trainrig_ddp.wrapper import Wrapper, thawed

_HOOKS = {"fp16": default_hooks.fp16_compress_hook, "bf16": default_hooks.bf16_compress_hook}


class DdpStrategy(DDPStrategy, FinishesGradients):
    _shared: SharedParameters
    _gradients: Gradients
    _pool: BatchNormPool

    def __init__(
        self,
        device: torch.device | None = None,
        find_unused_parameters: bool | None = None,
        timeout: float = 1800,
        backend: str | None = None,
        static_graph: bool = False,
        sync_batchnorm: bool = False,
        compression: str | None = None,
        max_restarts: int = 0,  # The launcher's.
    ) -> None:
        super().__init__(process_group_backend=backend, timeout=timedelta(seconds=timeout))
        self._find_unused, self._static_graph = find_unused_parameters, static_graph
        self._sync_batchnorm = sync_batchnorm
        self._first_hooks: list[tuple[Any, Any]] = [(_HOOKS[compression], None)] if compression else []
        self._wrapper: Wrapper | None = None
        self._always_reduced: set[torch.nn.Parameter] = set()
        self._wrapped_for: list[tuple[str, int, torch.Size]] = []
        self._changes_seen = 0
        self._hooked: set[Optimizer] = set()
        self._undo = ExitStack()

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _searches(self) -> bool:
        """Each optimizer of a GAN trains a part of the model, and torch's search tells the reducer early which."""
        return not self._module.automatic_optimization if self._find_unused is None else self._find_unused

    # Wrapping the model, and wrapping it again when its trainable parameters have changed.

    def configure_ddp(self) -> None:
        if ignored := getattr(getattr(self._module, "plain_model", None), IGNORED, None):  # DDP asks only the root.
            setattr(self._module, IGNORED, [f"model.{name.removeprefix('.')}" for name in ignored])
        self._shared = SharedParameters(self._module, self.root_device)
        self._shared.update([])
        # Such a model may freeze a part at every step, which then counts as unused and needs no new wrapper.
        self._always_reduced = {each for each in self._shared.all if each.requires_grad and self._searches}
        self._pool = BatchNormPool(self._module.trainer)
        self._undo.callback(self._pool.close)
        self._wrap(self._first_hooks, is_first=True)
        self._follow_parameters()

    def _to_reduce(self) -> list[tuple[str, int, torch.Size]]:
        """It does not depend on earlier steps, so that a resumed run adds its gradients in the same order."""
        named = self._shared.in_module.items()
        return [(name, id(p), p.shape) for name, p in named if p.requires_grad or p in self._always_reduced]

    def _wrap(self, comm_hooks: list[tuple[Any, Any]], *, is_first: bool) -> None:
        with thawed(self._always_reduced):
            self.model = self._wrapper = Wrapper(
                self._module,
                device_ids=self.determine_ddp_device_ids(),
                find_unused_parameters=self._searches,
                static_graph=self._static_graph,
                init_sync=is_first,  # Later, a broadcast would hide that the ranks differ.
            )
            kind = Gradients if self._module.automatic_optimization else ManualGradients
            self._gradients = kind(self._wrapper, self._shared, lambda: self.optimizers, self._find_unused is False)
        for hook, state in comm_hooks:  # Lightning would register them on CUDA only.
            self._wrapper.register_comm_hook(state, hook)
        self._wrapped_for = self._to_reduce()

    def _follow_parameters(self) -> None:
        assert self._wrapper is not None
        self._shared.update(self.optimizers)
        if self._shared.changes == self._changes_seen:
            return
        self._changes_seen = self._shared.changes
        if self.world_size > 1:
            self._pool.add(self._module, every_layer=self._sync_batchnorm)
        wanted = self._to_reduce()
        if wanted and wanted != self._wrapped_for and not self._static_graph:
            fix = (
                "Thaw and freeze alike on every rank: each draws other random numbers. If the ranks should differ, "
                "start with all of these thawed and set the strategy's find_unused_parameters: true."
            )
            require_alike([name for name, *_ in wanted], "train", fix)
            syncs_buffers = self._wrapper.require_forward_param_sync
            if self._searches:
                self._gradients.average_pending()
            self._gradients.close()
            self._wrap(self._wrapper.retire(), is_first=False)
            self._wrapper.require_forward_param_sync = syncs_buffers

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """It runs after the callbacks' and the module's hooks, and before Lightning enters `no_sync`."""
        if self._wrapper is None:  # A hook has run the Trainer, whose teardown took the wrapper off.
            self.configure_ddp()
        self._follow_parameters()
        for optimizer in self.optimizers:
            if optimizer not in self._hooked:
                self._hook(optimizer)

    def on_validation_start(self) -> None:
        super().on_validation_start()
        self._share_new_parameters()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        self._share_new_parameters()
        return super().lightning_module_state_dict()

    def _share_new_parameters(self) -> None:
        """A layer that a hook has just added has other random values on each rank."""
        if self._wrapper is not None:
            self._shared.update(self.optimizers)

    def teardown(self) -> None:
        self._undo.close()
        if self._wrapper is not None:
            self._gradients.close()
        self._wrapper, self._hooked, self._changes_seen = None, set(), 0
        super().teardown()

    # A step.

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self._gradients, ManualGradients):
            with self._gradients.training_step():
                return super().training_step(*args, **kwargs)
        output = super().training_step(*args, **kwargs)
        self._gradients.expect_backward()
        return output

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        """As Lightning's, but `on_after_backward` must find the gradients finished."""
        if self.model is not self._wrapper:  # In an evaluation.
            return super().backward(closure_loss, optimizer, *args, **kwargs)
        precision, gradients = self.precision_plugin, self._gradients
        self.pre_backward(closure_loss)
        closure_loss = precision.pre_backward(closure_loss, self._module)
        with gradients.manual_backward() if isinstance(gradients, ManualGradients) else nullcontext():
            precision.backward(closure_loss, self._module, optimizer, *args, **kwargs)
            self.finish_gradients()
        closure_loss = precision.post_backward(closure_loss, self._module)
        self.post_backward(closure_loss)
        return closure_loss

    def finish_gradients(self) -> None:
        """Under automatic optimization, this is all that `backward` adds to Lightning's."""
        self._gradients.finish()

    def _hook(self, optimizer: Optimizer) -> None:
        """A module may step the optimizer itself, past Lightning."""
        self._hooked.add(optimizer)
        takes_hooks = hasattr(optimizer, "_optimizer_step_pre_hooks")  # A wrapper may skip Optimizer's constructor.
        if takes_hooks and (isinstance(optimizer, LBFGS) or not self._module.automatic_optimization):
            self._undo.enter_context(optimizer.register_step_pre_hook(self._before_step))
            self._undo.enter_context(optimizer.register_step_post_hook(self._after_step))

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if self.model is not self._wrapper:
            return None
        if callable(closure := kwargs.get("closure")):
            return args, kwargs | {"closure": partial(self._averaged, optimizer, closure)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], partial(self._averaged, optimizer, args[1]), *args[2:]), kwargs
        return self._averaged(optimizer, lambda: None)

    def _averaged(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        loss = closure()
        if isinstance(self._gradients, ManualGradients):
            self._gradients.before_step(optimizer)
        if isinstance(optimizer, LBFGS) and loss is not None:  # It chooses its step by the loss.
            return self.reduce(torch.as_tensor(loss, device=self.root_device).detach().clone())
        return loss

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if isinstance(self._gradients, ManualGradients):
            self._gradients.after_step(optimizer)
