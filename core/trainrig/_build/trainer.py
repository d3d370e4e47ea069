"""The Trainer's arguments."""

from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelSummary, ProgressBar, Timer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy, Strategy

from trainrig._base.terminal import notice
from trainrig._build.construct import blamed_on, build, keywords
from trainrig._build.hardware import Hardware
from trainrig._build.time_limit import TimeLimit
from trainrig._checkpoints.hyperparameters import keep_hyperparameters
from trainrig._checkpoints.users_files import WrittenAt, mark_writer
from trainrig._config.plan.plan import Plan, StagePlan
from trainrig._config.plan.slots import Slot
from trainrig._folder import heartbeat
from trainrig._lightning.extensions import extend
from trainrig._lightning.observer import Setup
from trainrig._lightning.trainer import ObservedTrainer
from trainrig._ranks.wrappers import KnownRanks
from trainrig._registry.contracts import RunInfo


def _precision_of(plan: Plan, hardware: Hardware) -> str:
    if plan.keys.precision != "auto":
        return str(plan.keys.precision)
    return "bf16-mixed" if hardware.device.has_native_bf16(hardware.index) else "32-true"


def mention_tensor_cores(plan: Plan, hardware: Hardware) -> None:
    """In place of Lightning's hint, which names a function where we have a key."""
    if hardware.device.name != "cuda" or plan.keys.matmul_precision or _precision_of(plan, hardware) != "32-true":
        return
    matmul = torch.backends.cuda.matmul  # Once its newer attribute has been set, reading the older one raises.
    is_fast = matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32
    if hardware.device.has_native_bf16(hardware.index) and not is_fast:
        notice(
            "This GPU has tensor cores, which full 32-bit precision leaves idle. For speed, set matmul_precision: high "
            "or precision: bf16-mixed. To keep full precision without this notice, set matmul_precision: highest."
        )


def make_trainer(
    setup: Setup,
    plan: Plan,
    stage: StagePlan,
    hardware: Hardware,
    run: RunInfo,
    *,
    accumulate: int,
    steps_before: int,
    callbacks: Sequence[Callback],
    loggers: Sequence[Logger],
    forced: dict[str, Any],
) -> ObservedTrainer:
    section = stage.tree.nearest("trainer")
    with blamed_on(section.origin, plan.roots, "the Trainer"):
        users = keywords(Trainer, section) if stage.keys.trainer else {}
    users = {key: value for key, value in users.items() if value is not None or key == "check_val_every_n_epoch"}
    plugins = users.pop("plugins", [])
    plugins = [*(plugins if isinstance(plugins, list) else [plugins]), KnownRanks(hardware.world)]

    device, precision = hardware.device, _precision_of(plan, hardware)
    if any(isinstance(plugin, Precision) for plugin in plugins):
        if plan.tree.get("precision") and precision != "32-true":
            raise plan.error("trainer.plugins has a precision plugin already. Remove one.", "precision")
    elif (plugin := device.precision_plugin(precision, hardware.index)) is not None:
        plugins.append(plugin)
    strategy = build(hardware.strategy, plan.roots, run=lambda: run, device=lambda: hardware.torch_device)
    _refuse_sharding(hardware.strategy, type(strategy))
    visible = list(dict.fromkeys(hardware.indices))
    if len(visible) < len(hardware.indices):  # Each rank sees one GPU. Lightning's `devices` takes no number twice.
        strategy.parallel_devices = [hardware.torch_device] * len(hardware.indices)
    if type(strategy).save_checkpoint is not Strategy.save_checkpoint and not hardware.shards:
        notice(
            f"The run's checkpoints do not go through {type(strategy).__name__}.save_checkpoint. Use a CheckpointIO."
        )

    if isinstance(users.get("max_time"), int | float):
        users["max_time"] = timedelta(seconds=users["max_time"])
    if "max_time" in users and (stage.max_epochs or stage.keys.max_steps):  # Otherwise it is the stage's length.
        with blamed_on(section.origin, plan.roots, "the Trainer"):
            limit = TimeLimit(users.pop("max_time"))
        limit.is_only_timer = not any(isinstance(each, Timer) for each in callbacks)
        callbacks = [*callbacks, limit]

    defaults = {
        "enable_model_summary": any(isinstance(each, ModelSummary) for each in callbacks),
        "enable_autolog_hparams": False,
    }
    ours = {
        "accelerator": device.accelerator(),
        "devices": len(hardware.indices) if device.name == "cpu" else visible,
        "num_nodes": hardware.nodes,
        "strategy": strategy,
        "plugins": plugins,
        "precision": None if any(isinstance(each, Precision) for each in plugins) else precision,
        "max_epochs": stage.max_epochs or -1,
        "max_steps": stage.keys.max_steps or -1,
        "accumulate_grad_batches": accumulate,
        "callbacks": list(callbacks),
        "logger": list(loggers),
        "default_root_dir": run.folder,
        "enable_checkpointing": any(isinstance(each, Checkpoint) for each in callbacks),
        "enable_progress_bar": any(isinstance(each, ProgressBar) for each in callbacks),
        "use_distributed_sampler": False,
    }
    with blamed_on(section.origin, plan.roots, "the Trainer"):
        trainer = ObservedTrainer(setup, stage.name, steps_before, **defaults | users | ours | forced)
    extend(trainer)
    trainer.epoch_loop.counts_optimizer_steps = stage.keys.max_steps_counts == "optimizer_steps"
    _follow_batches(trainer)
    trainer.edit_users_checkpoint = partial(_edit_users_checkpoint, trainer)
    return trainer


def _edit_users_checkpoint(trainer: Any, checkpoint: dict[str, Any]) -> None:
    WrittenAt(trainer.stage_name, trainer.steps_before, trainer.steps_before + trainer.steps).mark(checkpoint)
    mark_writer(checkpoint, trainer.stage_setup.run.id, [each.state_dict() for each in trainer.checkpoint_callbacks])
    for holder in (trainer.lightning_module, trainer.datamodule):
        if holder is not None:
            keep_hyperparameters(checkpoint, holder, unsafe=True)


def _follow_batches(trainer: ObservedTrainer) -> None:
    """A batch of any loop is progress. The tuners' probes run these same loops."""
    loops = (trainer.epoch_loop, trainer.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop)
    heartbeat.follow(*(loop.batch_progress for loop in loops), trainer.predict_loop.batch_progress)


def check_strategy(slot: Slot) -> None:
    target = slot.load()
    _refuse_sharding(slot, target if isinstance(target, type) else type(target))


def _refuse_sharding(slot: Slot, kind: type) -> None:
    if issubclass(kind, FSDPStrategy | ModelParallelStrategy | DeepSpeedStrategy):
        raise slot.origin.error(
            f"{kind.__name__} shards the model in a way that the engine cannot save, resume or evaluate. "
            "Use strategy: fsdp, from the plugin trainrig-fsdp."
        )
