"""Trains a shortened run unbroken and interrupted, each time with fresh objects, and compares the two."""

import copy
import io
import shutil
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from trainrig._base.errors import ConfigError, Interrupted, NotExact, RunFailed, listed
from trainrig._base.terminal import notices_once, say
from trainrig._build.hardware import Hardware
from trainrig._build.store import build_store
from trainrig._checkpoints.reading import read_state
from trainrig._checkpoints.state import StageState
from trainrig._checkpoints.store import LAST
from trainrig._config.merge import merge
from trainrig._config.plan.plan import Plan
from trainrig._config.plan.planner import make_plan
from trainrig._config.read import read_mapping
from trainrig._config.runs.request import RunRequest
from trainrig._config.tree import Live, Node
from trainrig._folder.history import read_history
from trainrig._folder.record import error_summary, read_record
from trainrig._folder.scratch import scratch_folder
from trainrig._folder.seeds import new_seed
from trainrig._registry.imports import forget_projects
from trainrig._stages.run import train
from trainrig._stages.verification.compare import advice, differences, does_not_repeat, lost
from trainrig._stages.verification.trace import BATCH, STEPS_IN_STAGE, Trace, places_to_stop
from trainrig._state.module_state import OBSERVED


def verify(plan: Plan, hardware: Hardware) -> str | None:
    """What is wrong, or None if the resume is exact."""
    world = hardware.world
    with notices_once(), _temporary_folder(hardware) as folder:
        seed = world.broadcast(plan.keys.seed if plan.keys.seed >= 0 else new_seed())
        runs = _ShortRuns(merge(plan.tree.copy(), read_mapping({"seed": seed, "version": "v"})), hardware, folder)
        runs.tell(f"Verifying {plan.keys.name} on {hardware}")
        whole = runs.train(Trace())
        if not (stops := places_to_stop(whole.boundaries)):
            raise plan.error("the run takes a single step, so there is nowhere to interrupt it.", "max_steps")
        runs.tell(f"  unbroken:    {whole.step} steps")
        runs.tell(f"  interrupted: {'; '.join(f'after step {step}, {where}' for step, where in stops.items())}")
        try:
            resumed = runs.train(Trace(stops, whole.changes))
        except NotExact as error:
            return str(error)

        if any(world.gather(any(differences(whole, resumed)))):
            problem = _diagnosis(plan, whole, resumed, runs.train(Trace(changes=whole.changes)))
            found = [(each[0], rank, each[1]) for rank, each in enumerate(world.gather(problem)) if each]
            if found:
                _, rank, text = min(found)
                return text + (f"\nThis is what rank {rank} saw." if world.size > 1 else "")
        runs.tell("The resume is exact: every batch, loss, weight and metric is the same.")
        if resumed.carried:
            runs.tell(f"These attributes changed in training, and were carried: {listed(sorted(resumed.carried), 30)}.")
        # What is still lost a step later is not simply overwritten by each batch.
        unsaved = [each for each in lost(whole, resumed, [step + 1 for step in stops]) if each.kind == "model"]
        if unsaved:
            runs.tell(
                f"The model loses {listed(unsaved)}, which made no difference in these steps. If it matters later, "
                "name it in checkpoint.attributes."
            )
        return None


def _diagnosis(plan: Plan, whole: Trace, resumed: Trace, control: Trace) -> tuple[int, str] | None:
    """The step and the story of the first difference. `control` is unbroken too, and shows what never repeats."""
    unrepeatable = list(differences(whole, control))
    if first := next((each for each in unrepeatable if each.is_in_training and each.facts != [BATCH]), None):
        return -1, does_not_repeat(unrepeatable[0] if BATCH in unrepeatable[0].facts else first)
    difference = next(differences(whole, resumed, {fact for each in unrepeatable for fact in each.facts}), None)
    if difference is None:
        return None
    stops = [step for step in resumed.stopped_at if step <= difference.step]
    if not stops:
        return -1, does_not_repeat(difference)
    noise = lost(whole, control, stops)
    suspects = [each for each in lost(whole, resumed, stops) if each not in noise]
    named = plan.stages[0].keys.checkpoint.attributes
    heading = f"The resume is not exact. After the one at step {stops[-1]}, the first to differ is {difference}."
    return difference.step, "\n".join([heading, *advice(difference, suspects, named)])


class _ShortRuns:
    def __init__(self, tree: Node, hardware: Hardware, parent: Path) -> None:
        self._tree, self._hardware, self._parent = tree, hardware, parent

    def tell(self, text: str) -> None:
        if self._hardware.world.is_rank_zero:
            say(text)

    def train(self, trace: Trace) -> Trace:
        """Every run has the same folder, as the user's objects may keep its path."""
        world, folder = self._hardware.world, self._parent / "v"
        request = RunRequest(parent=self._parent, existed=self._parent, purpose="verify", check_steps=STEPS_IN_STAGE)
        while not self._finishes(trace, request):
            request = replace(request, resumed=folder)
        if world.is_rank_zero:
            trace.history = read_history(folder)
        trace.changes = dict(enumerate(world.on_rank_zero(lambda: [x.changes for x in read_record(folder).stages])))
        world.on_rank_zero(lambda: shutil.rmtree(folder))
        return trace

    def _finishes(self, trace: Trace, request: RunRequest) -> bool:
        stops_before = len(trace.stopped_at)
        forget_projects()  # A new process would not have what their modules and classes have gathered.
        plan = make_plan(_with_live_objects_copied(self._tree))
        try:
            with redirect_stdout(io.StringIO()):
                train(plan, self._hardware, request=request, probe=trace.probe)
        except Interrupted as stop:
            if len(trace.stopped_at) == stops_before:
                raise type(stop)(stop.signum) from None
            self._hardware.world.barrier()
            trace.carried |= _carried(read_state(build_store(plan), self._parent / "v" / "checkpoints" / LAST))
            self._hardware.world.barrier()
            return False
        except Exception as error:
            if request.resumed is None:
                raise
            frame = traceback.extract_tb(error.__traceback__)[-1]
            cause = (
                f"{error_summary(error)} (at {frame.filename}:{frame.lineno})\n"
                "If it misses an open file or a client that earlier steps made, make that whenever it is missing."
            )
            problem = NotExact(
                f"The resume after step {trace.stopped_at[-1]} fails, where the unbroken run does not: "
                f"{error if isinstance(error, ConfigError) else cause}"
            )
            raise (problem if self._hardware.world.size == 1 else RunFailed(str(problem))) from error
        return True


def _carried(state: StageState) -> set[str]:
    saved = [rank.module[OBSERVED] for rank in state.ranks]
    return {x["label"] for each in saved for x in each["entries"] if "unkept" not in x and not x.get("guards")}


def _with_live_objects_copied(tree: Node) -> Node:
    """The user's own stay as they are. Map-style data sets are shared, as they may be large."""
    tree = tree.copy()
    live = [node for _, node in tree.walk() if isinstance(node.value, Live)]
    parts: list[Any] = [each for x in live for each in (x.value.value, getattr(x.value.value, "dataset", None))]
    memo = {id(each): each for each in parts if isinstance(each, Dataset) and not isinstance(each, IterableDataset)}
    for node in live:
        try:
            node.value = Live(copy.deepcopy(node.value.value, memo))
        except (TypeError, RuntimeError) as error:
            message = f"verify needs a fresh copy of this object for each run: {error}. Give a function that makes it."
            raise node.origin.error(message) from error
    return tree


@contextmanager
def _temporary_folder(hardware: Hardware) -> Iterator[Path]:
    with ExitStack() as held:
        within = Path.cwd() if hardware.nodes > 1 else None  # Every node reads the checkpoints.
        yield hardware.world.on_rank_zero(lambda: held.enter_context(scratch_folder(within)))
