"""From `accelerator`, `devices`, `num_nodes` and `strategy` to what this machine will really use."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from trainrig._base.terminal import notice
from trainrig._config.plan.plan import Plan
from trainrig._config.plan.slots import Slot, component_slot, the_default
from trainrig._ranks import slurm
from trainrig._ranks.devices import Cpu, Cuda, Mps
from trainrig._ranks.world import World, existing_world
from trainrig._registry.catalogue import install_command
from trainrig._registry.component import Component
from trainrig._registry.contracts import Device, TakesTurns
from trainrig._registry.imports import load
from trainrig._registry.isolation import PluginFailed, isolated
from trainrig._registry.registry import Entry

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Hardware:
    device: Device
    indices: tuple[int, ...]
    """One for each process of a node."""
    nodes: int
    strategy: Slot
    launcher: str | None
    world: World
    is_joined: bool
    """Whether something else has started this process as one of the ranks."""

    @property
    def index(self) -> int:
        return self.indices[self.world.local_rank]

    @property
    def torch_device(self) -> "torch.device":
        import torch  # `engine status` and the like import this module.

        return torch.device("cpu") if self.device.name == "cpu" else torch.device(self.device.name, self.index)

    @property
    def shards(self) -> bool:
        """Whether each rank holds only a part of the model."""
        return bool(self.strategy.component and self.strategy.component.store)

    @property
    def takes_turns(self) -> bool:
        target = self.strategy.load()
        return issubclass(target if isinstance(target, type) else type(target), TakesTurns)

    @property
    def sharers(self) -> World:
        """The ranks among which a fit shares out its data. Those that take turns each see the data of one process."""
        return World() if self.takes_turns else self.world

    def __str__(self) -> str:
        return self.device.name + (f", {self.world.size} processes" if self.world.size > 1 else "")


def resolve_hardware(plan: Plan) -> Hardware:
    world = existing_world()
    device, owner = _device(plan)
    can_spread = _is_parallel(plan.strategy) if plan.strategy else bool(_default_launchers(plan)) and owner is None
    indices = _indices(plan, device, world, can_spread)
    nodes = plan.keys.num_nodes or (world.size // world.local_size if world else 1)
    size = len(indices) * nodes
    if world and (world.size, world.local_size) != (size, len(indices)):
        raise plan.error(
            f"the config asks for {len(indices)} process(es) on each of {nodes} node(s), but {world.size} were "
            f"started, {world.local_size} on this node. Remove devices and num_nodes to use those.",
            "devices",
        )
    if nodes > 1 and not world:
        raise plan.error("several nodes need torchrun or SLURM's srun to start their processes.", "num_nodes")

    strategy, launcher = _strategy(plan, size, owner)
    return Hardware(device, indices, nodes, strategy, launcher, world or World(), world is not None)


def check_processes(plan: Plan) -> None:
    """Whether the strategy can run as many as the config asks for, on a machine that has the devices."""
    devices = plan.keys.devices
    count = len(devices) if isinstance(devices, list) else max(devices, 1) if isinstance(devices, int) else 1
    _strategy(plan, count * (plan.keys.num_nodes or 1), None)
    if plan.keys.accelerator not in ("auto", "gpu"):  # Otherwise it depends on the machine.
        _fitting_devices(plan)


def _default_launchers(plan: Plan) -> list[Entry]:
    return plan.registry.best_defaults("strategy", _launches)


def _launches(component: Component) -> bool:
    return component.launcher is not None


def _default_launcher(plan: Plan) -> Entry | None:
    """The strategy for several processes. A run keeps the one that it has had."""
    run, origin = plan.tree.origin.run, plan.tree.origin.child("strategy")
    for usage in run.components if run and not plan.strategy else ():
        if usage.is_default and (cause := plan.registry.lost.get(("strategy", f"{usage.plugin}/{usage.name}"))):
            raise origin.error(f"{cause} Or set another strategy.")
    return the_default("strategy", plan.registry, origin, _launches)


def _strategy(plan: Plan, size: int, owner: Entry | None) -> tuple[Slot, str | None]:
    """The strategy for so many processes, and what starts or joins them."""
    strategy = plan.strategy or _default_strategy(plan, owner or (_default_launcher(plan) if size > 1 else None))
    own_launcher = strategy.component.launcher if strategy.component else None
    if size == 1 or own_launcher:
        return strategy, own_launcher
    if (plan.strategy or owner) and not _is_parallel(strategy):
        message = f"the strategy {strategy.name} runs one process, not {size}. Use one device, or strategy: auto."
        raise plan.error(message, "devices")
    for key in ("process_group_backend", "timeout", "start_method"):
        if node := strategy.args.get(key):
            raise node.origin.error("the engine starts the ranks and their group. Use the options of strategy: ddp.")
    # The strategy is settled, and only its processes are left to start. That is what our own launcher is for.
    launchers = sorted(_default_launchers(plan), key=lambda each: each.plugin.name != "ddp")
    if (launcher := next(iter(launchers), None)) is None:
        known = next((plugin for plugin in plan.registry.plugins if plugin.name == "ddp"), None)
        fix = f"which is {known.status}: {known.detail}" if known else f"from: {install_command('ddp')}"
        raise plan.error(f"{size} processes need the plugin trainrig-ddp, {fix}", "devices")
    return strategy, launcher.component.launcher


def alone(plan: Plan, hardware: Hardware) -> Hardware:
    """This rank's device, with no other ranks."""
    strategy = _default_strategy(plan, None) if hardware.launcher else hardware.strategy
    return replace(hardware, indices=(hardware.index,), nodes=1, strategy=strategy, launcher=None, world=World())


def one_cpu(plan: Plan) -> Hardware:
    return Hardware(Cpu(), (0,), 1, _default_strategy(plan, None), None, World(), is_joined=False)


def _default_strategy(plan: Plan, entry: Entry | None) -> Slot:
    entry = entry or plan.registry.find("strategy", "core/single_device")
    return component_slot(entry, plan.tree.origin.child("strategy"))


def _is_parallel(strategy: Slot) -> bool:
    if strategy.component and strategy.component.launcher:
        return True
    return hasattr(strategy.load(), "parallel_devices")


def _fitting_devices(plan: Plan) -> list[tuple[Device, Entry | None]]:
    """The hardware that the config allows, each with the plugin's strategy that brings it."""
    wanted = "cpu" if plan.keys.devices == 0 else plan.keys.accelerator
    named = plan.strategy.component if plan.strategy else None
    candidates: list[tuple[Device, Entry | None]]
    if named and named.device:
        candidates = [(load(named.device)(), None)]
    else:
        extra = [] if plan.strategy or wanted in ("cpu", "cuda", "mps") else plan.registry.devices()
        candidates = [(Cuda(), None), *extra, (Mps(), None), (Cpu(), None)]
    fitting = [
        (device, owner)
        for device, owner in candidates
        if wanted in ("auto", device.name) or (wanted == "gpu" and device.name != "cpu")
    ]
    if not fitting and plan.strategy:
        raise plan.error(f"the strategy {plan.strategy.name} does not run on {wanted}.", "accelerator")
    if not fitting:
        detail = plan.registry.explain_absence("strategy", f"{wanted}_single").partition("\n")[2]
        raise plan.error(f"no installed strategy runs on {wanted}. {detail}", "accelerator")
    return fitting


def _device(plan: Plan) -> tuple[Device, Entry | None]:
    fitting, reasons = _fitting_devices(plan), []
    for device, owner in fitting:
        if (reason := _unavailable(device, owner)) is None:
            return device, owner
        reasons.append(reason)
    named = plan.strategy.component if plan.strategy else None
    key = "strategy" if named and named.device else "accelerator"
    name = fitting[0][0].name if len(fitting) == 1 else plan.keys.accelerator
    raise plan.error(f"{name} is unavailable: {'; '.join(reasons)}. Use accelerator: cpu instead.", key)


def _unavailable(device: Device, owner: Entry | None) -> str | None:
    if owner is None:
        return device.unavailable()
    try:
        with isolated():
            return device.unavailable()
    except PluginFailed as failure:  # The run has not asked for this plugin, and may do without.
        notice(reason := f"The hardware of the plugin {owner.plugin.name} is left out: {failure}")
        return reason


def _indices(plan: Plan, device: Device, world: World | None, can_spread: bool) -> tuple[int, ...]:
    wanted, count = plan.keys.devices, device.count()
    if isinstance(wanted, list):
        indices = tuple(wanted)
    elif isinstance(wanted, int) and wanted > 0:
        indices = tuple(range(wanted))
    elif world:
        indices = tuple(range(world.local_size))
    else:
        indices = tuple(range(count if can_spread or wanted == -1 else 1))
    if device.name != "cpu" and count == 1 and world and slurm.binds_gpus_to_tasks():
        return (0,) * len(indices)  # Each task sees its own GPU, and no other.
    if device.name != "cpu" and max(indices) >= count:
        message = f"this asks for {device.name} device {max(indices)}, and the machine has {count}, numbered from 0."
        raise plan.error(message, "devices")
    return indices
