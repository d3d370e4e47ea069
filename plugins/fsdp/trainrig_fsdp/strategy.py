"""The Lightning strategy: shards the model, and moves its state to and from checkpoints."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from trainrig import ConfigError, FinishesEvaluation, notice
from trainrig_ddp.parameters import optimized_by
from trainrig_ddp.transport import broadcast
from trainrig_fsdp import FsdpOptions, parking, refusals, writes
from trainrig_fsdp.gathering import Lockstep, Root
from trainrig_fsdp.layout import KeyPath, host_group, mapped, mesh_of, sharded
from trainrig_fsdp.shard_files import Stored
from trainrig_fsdp.units import choose_units, size_of

_LARGE = 10**8
"""Parameters. Below that, it matters little how many are gathered at once."""
_MISPLACED_UNITS = (
    "strategy: fsdp gathers a unit's weights only while the unit is called, and this step uses them otherwise, as "
    "through .forward(), another method, .weight or .parameters(). Set strategy.args.units to submodules that are only "
    "called, or to [] to gather all weights for each step."
)


class FsdpStrategy(DDPStrategy, FinishesEvaluation):
    _root: Root | None = None
    _lockstep: Lockstep

    def __init__(self, device: torch.device, **options: Any) -> None:
        self._options = FsdpOptions(**options)
        if device.type == "mps":
            raise ConfigError("strategy: fsdp does not run on Apple's GPUs. Use accelerator: cpu.")
        super().__init__(process_group_backend=self._options.backend, timeout=timedelta(seconds=self._options.timeout))
        self._mesh = mesh_of(device.type, self._options.replicas)
        self._guards = ExitStack()

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    # Sharding.

    @contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        """Around `configure_model`."""
        with parking.parking(self._options, [self._module]):
            yield

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        module, trains = self._module, trainer.state.fn == "fit"
        model = getattr(module, "plain_model", module)
        parking.agree_on_end(module.parameters())
        refusals.check_model(module, model, vars(trainer)["callbacks"], trains=trains)
        units = choose_units(model, self._options.units)
        self._root = self.model = Root(module)
        for part in (*units.values(), self._root):
            self._shard(part)
        module.to(self.root_device)
        self._start(list(units.values()))
        self._guards.enter_context(writes.guarded_dtensors(host_group("reading"), self._options.timeout))
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            loop.inference_mode = False  # FSDP writes in place to the weights that it gathers.
        if trains:
            self.setup_optimizers(trainer)
            refusals.check_optimizers(self.optimizers)
        self.setup_precision_plugin()

    def _shard(self, part: nn.Module) -> None:
        whole = [each for each in part.parameters() if not isinstance(each, DTensor)]
        parking.take_own_rows(whole)
        self.precision_plugin.convert_module(part)
        if len(dtypes := {str(each.dtype) for each in whole if each.requires_grad}) > 1:
            raise ConfigError(
                f"strategy: fsdp needs one dtype for the trained weights of a unit, and one has {sorted(dtypes)}. "
                "Convert them, or part them with strategy.args.units."
            )
        places = writes.places_of_whole_weights(part)
        fully_shard(part, mesh=self._mesh)
        writes.WriteBack(part, places)
        for parameter in whole:  # Whoever still refers to one would keep its memory, and read stale values.
            parameter.data = parameter.new_empty(0)

    def _start(self, units: list[nn.Module]) -> None:
        assert self._root is not None
        if self._options.replicas > 1:  # A constructor may have drawn from an unseeded generator.
            for parameter in self._module.parameters():
                assert isinstance(parameter, DTensor)
                dist.broadcast(parameter.to_local().detach(), group=self._mesh.get_group(0), group_src=0)
        self._root.start()
        self._lockstep = Lockstep(units, host_group("evaluating"))
        inside = {each for unit in units for each in unit.parameters()}
        outside, total = sum(each.numel() for each in set(self._module.parameters()) - inside), size_of(self._module)
        if self._options.units is None and outside > max(total / 2, _LARGE):
            notice(
                f"{outside / total:.0%} of the weights lie in no list of blocks, so each rank holds those whole during "
                "a step. To gather them one at a time, name submodules in strategy.args.units."
            )

    def teardown(self) -> None:
        """The model is built anew for whatever comes next, so nothing is moved back to the host."""
        self._guards.close()
        self.precision_plugin.teardown()
        if self.accelerator is not None:
            self.accelerator.teardown()

    # Steps.

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        assert self._root is not None
        self._sync_buffers()
        with _misplaced_units_explained():
            output = super().training_step(*args, **kwargs)
        if isinstance(output.get("loss") if isinstance(output, Mapping) else output, DTensor):
            raise ConfigError(_MISPLACED_UNITS)
        if output is None:  # No backward pass will release them, and they would miss the optimizer's step.
            self._root.release()
        return output

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with _misplaced_units_explained():
            return super().validation_step(*args, **kwargs)

    def on_validation_start(self) -> None:
        assert self._root is not None
        self._sync_buffers()
        self._root.hold()
        self._lockstep.is_on = True

    on_test_start = on_predict_start = on_validation_start

    def on_evaluation_batches_end(self) -> None:
        assert self._root is not None
        self._lockstep.finish()
        self._root.release()

    def _sync_buffers(self) -> None:
        """All ranks have those of rank 0, as under DDP. Only that rank's are saved."""
        if self.world_size > 1:
            broadcast(list(self._module.buffers()), 0)

    # Checkpoints.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self._module.state_dict()

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        state = checkpoint["state_dict"]
        if self._root is not None:
            state = mapped(state, self._fitted_to(self._module.state_dict()))
            if isinstance(checkpoint, dict) and "callbacks" in checkpoint:  # They are restored next.
                fitted = self._fitted_to(dict(self._module.named_parameters()))
                checkpoint["callbacks"] = mapped(checkpoint["callbacks"], fitted)
        self._module.load_state_dict(state, strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            parameters = list(optimized_by([optimizer]))
            optimizer.state.clear()
            state = {
                index: mapped(entries, self._fitted_to(dict.fromkeys(entries, parameters[index])))
                for index, entries in saved["state"].items()
            }
            optimizer.load_state_dict(saved | {"state": state})

    def _fitted_to(self, own: Mapping[Any, Any]) -> Any:
        """Shards what was saved in shards, and what a run of another strategy has saved for a sharded tensor."""

        def fitted(path: KeyPath, value: Any) -> Any:
            if isinstance(value, DTensor) or not isinstance(value, torch.Tensor):
                return value
            if (like := own.get(path[-1])) is None:
                return sharded(value, self._mesh) if isinstance(value, Stored) else value
            return sharded(value, self._mesh) if isinstance(like, DTensor) and like.shape == value.shape else value

        return fitted

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """Only users' code comes here, such as a ModelCheckpoint. It expects one file with whole weights."""
        if checkpoint.pop("optimizer_states", None):
            notice(
                "Under fsdp, your own checkpoints have the weights, which rank 0 gathers whole, and no optimizer. "
                "A resume uses the engine's sharded ones."
            )

        def gathered(path: KeyPath, value: Any) -> Any:
            if not isinstance(value, DTensor):
                return value
            whole = value.full_tensor().detach()
            return whole.cpu() if self.is_global_zero else None

        super().save_checkpoint(mapped(checkpoint, gathered), filepath, storage_options)


@contextmanager
def _misplaced_units_explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "mixed torch.Tensor and DTensor" not in str(error):
            raise
        raise ConfigError(f"{_MISPLACED_UNITS} torch says: {error}") from error
