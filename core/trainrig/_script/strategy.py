"""The setting `strategy`, which takes the place of a Trainer's own. The script still chooses the devices."""

import torch
from lightning.pytorch.strategies import ParallelStrategy, Strategy

from trainrig._build.construct import build, is_supplied
from trainrig._build.trainer import check_strategy
from trainrig._config.plan.plan import Plan
from trainrig._registry.contracts import TakesTurns
from trainrig._registry.imports import project
from trainrig._state.randomness import seeded


def strategy_for(plan: Plan, device: torch.device, processes: int) -> Strategy | None:
    """None for a Trainer that one of several ranks has built for itself alone, as for a last test."""
    slot, ranks = plan.strategy, torch.distributed
    assert slot is not None
    if processes == 1 and ranks.is_available() and ranks.is_initialized() and ranks.get_world_size() > 1:
        return None
    with seeded(None), project(plan.roots):
        check_strategy(slot)
        if isinstance(target := slot.load(), type) and issubclass(target, TakesTurns):
            raise slot.origin.error(f"{slot.name} decides the batches of each rank, which a script does. Use a config.")
        if is_supplied(slot, "run"):
            raise slot.origin.error(f"{slot.name} takes `run`, and a script has none yet as it builds its Trainer.")
        strategy: Strategy = build(slot, plan.roots, device=lambda: device)
    if processes > 1 and not isinstance(strategy, ParallelStrategy):
        raise slot.origin.error(f"{slot.name} runs one process, and the script's Trainer asks for {processes}.")
    return strategy
