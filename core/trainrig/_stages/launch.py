"""Runs work in this process, or hands it to the launcher of a strategy."""

import pickle
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainrig._base.errors import ConfigError, machine_trouble_explained
from trainrig._base.import_hooks import collection_paused
from trainrig._base.terminal import output_errors_forgiven
from trainrig._build.hardware import resolve_hardware
from trainrig._config.live import changes_excused
from trainrig._config.plan.plan import Plan
from trainrig._config.plan.planner import make_plan
from trainrig._config.tree import Live, Node
from trainrig._folder.scratch import scratch_folder
from trainrig._ranks.world import is_in_event
from trainrig._registry.calling import using
from trainrig._registry.component import Options
from trainrig._registry.contracts import Job
from trainrig._registry.imports import load, project


@machine_trouble_explained()
def launch(plan: Plan, work: str, **arguments: Any) -> Any:
    """Call `work(plan, hardware, **arguments)` on every rank, and return what rank 0 returned.

    The work is named by import path, so that a process which only supervises never imports Lightning.
    """
    with output_errors_forgiven(), project(plan.roots), using(plan.registry), changes_excused(_live_values(plan)):
        hardware = resolve_hardware(plan)
        if hardware.is_joined and hardware.world.size > 1 and is_in_event.get():
            raise ConfigError(
                f"a listener runs on rank 0 alone, and this needs all {hardware.world.size} ranks. "
                "Do it once train has returned, or use Run.load_model()."
            )
        if hardware.launcher is None:
            return _imported(work)(plan, hardware, **arguments)
        # A launcher returns nothing, and may run the job in other processes. So the result travels as a file.
        with scratch_folder() as scratch:
            result = scratch / "result"
            job: Job = _RankJob(
                processes=len(hardware.indices),
                nodes=hardware.nodes,
                rank=hardware.world.rank if hardware.is_joined else None,
                device_type=hardware.device.name,
                _tree=plan.tree,
                _work=work,
                _arguments=arguments,
                _result=result,
            )
            load(hardware.launcher)(job)
            return pickle.loads(result.read_bytes())


@machine_trouble_explained()
def call_here(plan: Plan, work: str, **arguments: Any) -> None:
    """Call `work(plan, **arguments)` in this process, however many ranks the plan has."""
    with project(plan.roots), changes_excused(_live_values(plan)):
        _imported(work)(plan, **arguments)


def _live_values(plan: Plan) -> list[object]:
    return [node.value.value for _, node in plan.tree.walk() if isinstance(node.value, Live)]


def _imported(work: str) -> Any:
    with collection_paused():
        return load(work)


@dataclass(frozen=True, kw_only=True)
class _RankJob:
    processes: int
    nodes: int
    rank: int | None
    device_type: str
    _tree: Node
    _work: str
    _arguments: dict[str, Any]
    _result: Path

    @property
    def options(self) -> Options | None:
        plan = make_plan(self._tree)
        return resolve_hardware(plan).strategy.options

    def run(self) -> None:
        plan = make_plan(self._tree)
        with output_errors_forgiven(), project(plan.roots), using(plan.registry):
            hardware = resolve_hardware(plan)
            hardware = replace(hardware, world=hardware.world.connected())
            result = _imported(self._work)(plan, hardware, **self._arguments)
        if self.rank is not None or hardware.world.is_rank_zero:  # Ranks that were joined each have their own caller.
            self._result.write_bytes(pickle.dumps(result))
