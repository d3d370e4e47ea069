"""Every rank goes through the steps of a run on one process, and computes its share of each step's batches."""

import hashlib
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.optim import Optimizer

from trainrig import RunInfo, Step, TakesTurns, notice
from trainrig_ddp.parameters import optimized_by
from trainrig_ddp.transport import broadcast
from trainrig_elastic import refusals
from trainrig_elastic.buffers import Buffers
from trainrig_elastic.first_batch import checked_first_batch
from trainrig_elastic.tree import Terms, Tree, summed_as, total_over_ranks


class ElasticStrategy(DDPStrategy, TakesTurns):
    keeps_parameters_equal = True
    _buffers: Buffers
    _own: range

    def __init__(
        self,
        run: RunInfo,
        timeout: float = 1800,
        backend: str | None = None,
        max_restarts: int = 0,  # The launcher's, as is the next.
        threads: int = 1,
    ) -> None:
        super().__init__(process_group_backend=backend, timeout=timedelta(seconds=timeout))
        self._run, self._tree = run, Tree()
        self._parameters: list[nn.Parameter] = []
        self._place = self._size = 0
        self._is_in_step = self._awaits_backward = self._has_computed = False
        self._weight: float | Tensor | None = None
        self._report: Callable[[Tensor, Tensor], None] | None = None
        self._is_checked = False
        self._steering: set[str] = set()

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    # Before training.

    def setup(self, trainer: Trainer) -> None:
        if self.root_device.type != "cpu" or torch.get_num_threads() > 1:  # The engine undoes these after the run.
            asked = self._run.config.get("trainer") or {}
            if asked.get("deterministic") is False or asked.get("benchmark"):
                raise refusals.refusal("the config turns deterministic kernels off", "Remove that from trainer")
            torch.backends.cudnn.benchmark = False
            if not torch.are_deterministic_algorithms_enabled():
                torch.use_deterministic_algorithms(True)
        super().setup(trainer)

    def configure_ddp(self) -> None:
        """The model gets no wrapper."""
        refusals.check_module(self._module.trainer)
        for tensor in (*self._module.parameters(), *self._module.buffers()) if self.world_size > 1 else ():
            broadcast([tensor], 0)

    def on_train_start(self) -> None:
        super().on_train_start()
        trainer = self._module.trainer
        refusals.check_optimizers(trainer)
        self._steering = refusals.steering_metrics(trainer, self._run.config)
        for name in self._steering if not hasattr(self._module, "plain_model") else ():
            if name.startswith("train"):
                raise refusals.steered_by_training(name)
        if (batches := trainer.accumulate_grad_batches) < self.world_size:
            notice(
                f"A step has {batches} batch(es), so {self.world_size - batches} of the {self.world_size} processes "
                "have nothing to do. Set global_batch_size to a larger multiple of data.batch_size."
            )

    # A step.

    def own_batches(self, size: int) -> range:
        return self._shares(size)[self.global_rank]

    def _shares(self, size: int) -> list[range]:
        """Rank 0 has the last batch, so what it logs for a step is what one process would."""
        ranks = self.world_size
        return [range(size * (ranks - rank - 1) // ranks, size * (ranks - rank) // ranks) for rank in range(ranks)]

    @contextmanager
    def in_batch(self, place: int, size: int) -> Iterator[None]:
        if place == 0:
            self._tree, self._parameters, self._own = Tree(), [], self.own_batches(size)
        self._place, self._size, self._is_in_step, self._awaits_backward = place, size, True, True
        self._weight, self._report = None, None
        self._seed("batch")
        try:
            yield
        finally:
            self._is_in_step = False

    def _seed(self, moment: str) -> None:
        """Random numbers follow from the step and the batch, and never from what this rank has drawn before."""
        key = repr((self._run.seed, Step(self._module.trainer).number, self._place, moment))
        seed = int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest()) >> 1
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if self.root_device.type != "cpu":
            torch.get_device_module(self.root_device).manual_seed(seed)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._place == 0:  # The hooks of the batch's start may have added or thawed a layer.
            self._parameters = list(dict.fromkeys([*self._module.parameters(), *optimized_by(self.optimizers)]))
            self._buffers = Buffers(self._module)
        output = None
        if self._place in self._own:
            if not self._is_closing:
                self._buffers.note()
            stock = super().training_step
            if self._is_checked:
                output = stock(*args, **kwargs)
            else:
                self._is_checked = True
                output = checked_first_batch(self._module, self._run.device, stock, args, self._steering)
        self._has_computed = output is not None
        return torch.zeros((), device=self.root_device) if output is None else output

    @property
    def _is_closing(self) -> bool:
        return Step(self._module.trainer).is_closing

    def weigh_batch(self, weight: float | Tensor | None, report: Callable[[Tensor, Tensor], None]) -> None:
        self._weight, self._report = weight, report

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        """`on_after_backward` runs once for each step, when the gradients are complete."""
        if not self._awaits_backward:
            raise refusals.refusal("the optimizer computes a step's last batch again", "Take another one")
        self._awaits_backward, is_closing, precision = False, self._is_closing, self.precision_plugin
        for parameter in self._parameters if self._place == 0 else ():
            parameter.grad = None
        scaled = precision.pre_backward(closure_loss, self._module)
        if self._has_computed:
            precision.backward(scaled, self._module, optimizer, *args, **kwargs)
        if self._place in self._own:
            self._tree.add(self._place, self._take_terms(closure_loss.detach()))
            if not is_closing:
                self._buffers.put_back()
        self._seed("after backward")
        if not is_closing:
            return scaled.detach()
        self._finish_step()
        return precision.post_backward(scaled, self._module)

    @torch.no_grad()
    def _take_terms(self, loss: Tensor) -> Terms:
        """The batch's weighted gradients. The last term has its weighted loss, its weight, and whether it is a sum."""
        terms: Terms = []
        for parameter in self._parameters:
            gradient, parameter.grad = parameter.grad, None
            if gradient is not None and gradient.is_sparse:
                raise refusals.refusal("a layer has sparse gradients", "Set sparse=False")
            terms.append(gradient if gradient is None else gradient.to(summed_as(gradient.dtype)))
        if self._report is None:
            return [*terms, None]
        weight = 1.0 if self._weight is None else self._weight
        if (gradients := [each for each in terms if each is not None]) and not _is_one(weight):
            torch._foreach_mul_(gradients, weight)
        facts = torch.full((3,), float(self._weight is None), device=self.root_device)
        facts[0], facts[1] = loss.reshape(()) * weight, weight
        return [*terms, facts]

    @torch.no_grad()
    def _finish_step(self) -> None:
        shares = self._shares(self._size)
        wanted = [index for index, each in enumerate(self._parameters) if each.requires_grad]
        for subtree in self._tree.subtrees:
            subtree.terms[:] = [subtree.terms[index] for index in (*wanted, -1)]
        # New tensors, since a kernel's order of additions may depend on how its input lies in memory.
        parameters, facts = [self._parameters[index] for index in wanted], torch.zeros(3, device=self.root_device)
        gradients = [torch.empty_like(each) for each in parameters]
        are_used = total_over_ranks(self._tree, shares, [*gradients, facts])
        for parameter, gradient, is_used in zip(parameters, gradients, are_used, strict=False):
            parameter.grad = gradient if is_used else None
        self._tree = Tree()
        self._buffers.share(source=0)
        if self._report:  # Lightning has divided each loss by the batches in a full step.
            loss, weight, sums = facts
            factor = self._module.trainer.accumulate_grad_batches / torch.where((sums > 0) | (weight == 0), 1, weight)
            if gradients and not _is_one(factor):
                torch._foreach_mul_(gradients, factor)
            self._report(loss * factor, weight)

    # What users' code asks of the other ranks.

    @property
    def _is_validating(self) -> bool:
        trainer = self._module.trainer
        return trainer.state.fn == "fit" and not trainer.training

    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        """No other rank is at the same batch, and each has validated on all the data."""
        return tensor if self._is_in_step or self._is_validating else super().reduce(tensor, group, reduce_op)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = super().reduce(torch.tensor(int(decision), device=self.root_device), reduce_op="sum")
        return bool(votes == self.world_size) if all else bool(votes)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """In a batch or a validation, it gives what it would on one process."""
        if self._is_in_step or self._is_validating:
            return tensor.unsqueeze(0)
        return super().all_gather(tensor, group, sync_grads)

    def on_validation_end(self) -> None:
        super().on_validation_end()
        trainer = self._module.trainer
        if trainer.state.fn != "fit" or self.world_size == 1:
            return
        names = sorted(refusals.steering_metrics(trainer, self._run.config) & trainer.callback_metrics.keys())
        own = {name: repr(float(trainer.callback_metrics[name])) for name in names}
        ranks: list[dict[str, str]] = [{}] * self.world_size
        dist.all_gather_object(ranks, own)
        for name, _ in sorted({pair for each in ranks for pair in each.items() ^ ranks[0].items()}):
            raise refusals.refusal(f"{name} steers the run, and differs between the ranks", "Compute it alike on all")


def _is_one(factor: float | Tensor) -> bool:
    """The host does not wait for a device to find out."""
    return (not isinstance(factor, Tensor) or factor.is_cpu) and bool(factor == 1)
