"""A script's evaluations on several ranks, without the samples that Lightning repeats to even the ranks out.

Each rank still takes as many batches as under the stock Trainer, so every collective is answered. The repeated sample
is its last. That is left out of its batch, or if it is the whole batch, it is evaluated and then counts for nothing.
A set that divides evenly is not touched.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.utils.data import BatchSampler, DistributedSampler

from trainrig._base.terminal import notice
from trainrig._lightning.fillers import metrics_kept
from trainrig._lightning.interception import intercepted
from trainrig._ranks.metrics import metrics_in, pool_from_now_on
from trainrig._ranks.own_collectives import own_collective, refusing_unequal_gathers
from trainrig._ranks.world import World

_HOOKS = {name for kind in (LightningModule, Callback) for name in dir(kind) if not name.startswith("_")}
_watched: set[int] = set()


@contextmanager
def without_padding(trainer: Any) -> Iterator[None]:
    """Around anything that the Trainer runs."""
    with ExitStack() as undo:
        if id(trainer) not in _watched:  # A hook may run it again.
            _watched.add(id(trainer))
            undo.callback(_watched.remove, id(trainer))
            for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
                if all(hasattr(loop, name) for name in ("setup_data", "_evaluation_step")):
                    shares = _Shares(trainer, loop)
                    undo.enter_context(intercepted(loop, "setup_data", shares.set_up))
                    undo.enter_context(intercepted(loop, "run", shares.run))
        yield


class _Shares:
    """This rank's share of each loader of one loop."""

    def __init__(self, trainer: Trainer, loop: Any) -> None:
        self._trainer: Any = trainer
        self._loop = loop
        self._is_uneven = self._is_in_filler = False
        self._fillers: set[tuple[int, int]] = set()
        """The loader and the batch."""
        self._samples = 0
        self._has_told = False

    @property
    def _world(self) -> World:
        return World(self._trainer.global_rank, self._trainer.world_size)

    @property
    def _holders(self) -> list[Any]:
        return [self._trainer.lightning_module, *self._trainer.callbacks]

    def set_up(self, stock: Any) -> None:
        added: list[object] = []

        def resolve_sampler(stock: Any, dataloader: Any, *arguments: Any, **keywords: Any) -> Any:
            sampler = stock(dataloader, *arguments, **keywords)
            added.append(None if sampler is dataloader.sampler else sampler)
            return sampler

        before = self._loop._combined_loader
        with intercepted(self._trainer._data_connector, "_resolve_sampler", resolve_sampler):
            stock()
        if added or self._loop._combined_loader is not before:
            self._is_uneven, self._fillers, self._samples = False, set(), 0
        if added and dist.is_initialized():
            self._trim(added)

    def _trim(self, added: list[object]) -> None:
        """A sampler of the script's own says how often it wants each sample, so only Lightning's are changed."""
        loop, (rank, size) = self._loop, (self._world.rank, self._world.size)
        loaders, kind = loop._combined_loader.flattened, "test" if loop._stage == RunningStage.TESTING else "validation"
        step = getattr(self._trainer.lightning_module, f"{kind}_step")
        takes_batches = loop._is_sequential and not is_param_in_hook_signature(step, "dataloader_iter", explicit=True)
        padded = {
            at: len(loader.sampler.dataset)
            for at, (loader, limit) in enumerate(zip(loaders, loop._max_batches, strict=True))
            if _is_padded(loader, added) and limit == len(loader) and takes_batches
        }
        hooks = [name for name in _HOOKS if kind in name or "batch_transfer" in name]
        of_ranks = self._world.gather((padded, own_collective(self._holders, hooks) if padded else None))
        if not padded or any(each != padded for each, _ in of_ranks):
            return
        if reason := next((each for _, each in of_ranks if each), None):
            if not rank and not self._has_told:
                notice(f"The {kind} repeats samples to even the ranks out, as under the stock Trainer: {reason}.")
            self._has_told = True
            return
        self._is_uneven = True
        for at, samples in padded.items():
            loader, share = loaders[at], len(range(rank, samples, size))
            self._samples += share
            if share < len(loader.sampler) and share % (loader.batch_size or 1) == 0:
                self._fillers.add((at, len(loader) - 1))
            else:
                loader.sampler.total_size, loader.sampler.num_samples = samples, share
        for metric in metrics_in(self._holders):
            pool_from_now_on(metric, self._world, intercepted)

    def run(self, stock: Any) -> Any:
        with ExitStack() as undo, intercepted(self._loop, "on_run_start", partial(self._begin, undo)):
            return stock()

    def _begin(self, undo: ExitStack, stock: Any) -> None:
        """The loop has its loaders by now."""
        if self._is_uneven:
            undo.enter_context(intercepted(self._loop, "_evaluation_step", self._step))
            undo.enter_context(intercepted(self._loop._results, "log", self._log))
            undo.enter_context(refusing_unequal_gathers(self._world))
        stock()

    def _step(self, stock: Any, batch: Any, batch_idx: int, dataloader_idx: int, *more: Any) -> None:
        with self._filler(is_first=batch_idx == 0) if (dataloader_idx, batch_idx) in self._fillers else ExitStack():
            stock(batch, batch_idx, dataloader_idx, *more)

    @contextmanager
    def _filler(self, *, is_first: bool) -> Iterator[None]:
        """What the step adds to a list of outputs goes too, unless the hook at the end would then find none."""
        lists = [] if is_first else [(each, len(each)) for holder in self._holders for each in _lists_of(holder)]
        self._is_in_filler = True
        try:
            with metrics_kept(self._holders):
                yield
        finally:
            self._is_in_filler = False
        for each, length in lists:
            del each[length:]

    def _log(self, stock: Any, fx: str, name: str, value: Any, **options: Any) -> None:
        """Only what is synced: a rank's own mean of nothing would be NaN."""
        reduction = options.get("reduce_fx", "mean")
        reduction = str(getattr(reduction, "__name__", reduction)).lower()
        if options.get("sync_dist") and not options.get("rank_zero_only") and hasattr(value, "is_floating_point"):
            if self._is_in_filler:
                options["batch_size"], value = 0, value.new_zeros(()) if reduction == "sum" else value
            elif fx.endswith("epoch_end") and options.get("batch_size") is None:  # One value for the whole share.
                options["batch_size"] = self._samples
        stock(fx, name, value, **options)
        for result in self._loop._results.values():
            if hasattr(result, "cumulated_batch_size") and not result.cumulated_batch_size.is_floating_point():
                # Lightning takes the mean of the ranks' counts, and would round that of integers down.
                result.cumulated_batch_size = result.cumulated_batch_size.to(result.value.dtype)


def _is_padded(loader: Any, added: list[object]) -> bool:
    """And in batches that we can tell beforehand."""
    sampler: Any = getattr(loader, "sampler", None)
    if not isinstance(sampler, DistributedSampler) or all(sampler is not each for each in added):
        return False
    batches = loader.batch_sampler
    is_plain = batches is None or (type(batches) is BatchSampler and batches.sampler is sampler)
    return is_plain and not loader.drop_last and sampler.total_size > len(sampler.dataset)  # type: ignore[arg-type]


def _lists_of(holder: object) -> list[list[Any]]:
    values = list(vars(holder).values())
    values += [item for each in values if isinstance(each, dict) for item in each.values()]
    return [each for each in values if type(each) is list]
