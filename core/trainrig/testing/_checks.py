"""Each check raises AssertionError with what is wrong. `config` is merged over the tiny run's."""

import logging
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from trainrig._build.feeding import StageData
from trainrig._build.objects import RunObjects
from trainrig._build.signature import Signature
from trainrig._checkpoints.file_store import FileStore
from trainrig._config.resolve import read_sources
from trainrig._data.indexed import IndexedFeed
from trainrig._data.order import Order
from trainrig._engine import Engine
from trainrig._errors import RunFailed
from trainrig._hardware.resolve import one_cpu
from trainrig._hardware.world import World
from trainrig._imports import load, project
from trainrig._plan.planner import make_plan
from trainrig._registry.contracts import RunInfo
from trainrig._registry.hooks import SUPPLIED
from trainrig._run import Run
from trainrig.testing._tiny import tiny_config

Slot = str | Mapping[str, Any]
Config = Mapping[str, Any] | None

_LIGHT = """
import sys
from trainrig._imports import load_file
from importlib import import_module
from pathlib import Path
load_file(Path(sys.argv[1])) if sys.argv[1].endswith(".py") else import_module(sys.argv[1])
print(*(name for name in ("torch", "lightning", "numpy") if name in sys.modules), end="", file=sys.stderr)
"""


def check_light(module: str | Path) -> None:
    """A plugin's entry module, by name or as a file, imports neither torch, Lightning nor NumPy."""
    done = subprocess.run([sys.executable, "-c", _LIGHT, str(module)], capture_output=True, text=True, check=False)
    _require(done.returncode == 0, f"{module} does not import:\n{done.stderr}")
    heavy = done.stderr.rpartition("\n")[2]
    _require(not heavy, f"{module} imports {heavy}, which slows every command. Move that to the target's module.")


def check_options(kind: str, name: str, config: Config = None) -> None:
    """The target takes every option, and each argument that it needs is an option or a supplied value."""
    plan = make_plan(read_sources([tiny_config(Path()), config or {}]))
    component = plan.registry.find(kind, name).component
    with project(plan.roots):
        signature = Signature.of(load(component.target))
        for path in filter(None, (component.prepare, component.device, component.launcher)):
            _require(callable(load(path)), f"{path} cannot be called.")
    if component.options is not None:
        options = component.options.model_fields
        unused = [each for each in options if each not in signature.named and not signature.takes_any]
        _require(not unused, f"{component.target} takes no argument for the options {unused}.")
        unmet = [each for each in signature.required() if each not in options and each not in SUPPLIED[kind]]
        _require(
            not unmet,
            f"{component.target} needs {unmet}, which are neither options nor supplied to a {kind}.",
        )


def check_resume(kind: str, slot: Slot, config: Config = None) -> None:
    """A run with the component that crashes and resumes ends as one that never stopped."""
    with tempfile.TemporaryDirectory() as folder:
        whole = _engine(Path(folder), kind, slot, config, every_steps=1).train()
        resumed = _crashed_and_resumed(Path(folder), kind, slot, config, every_steps=1)
        ends = [FileStore(unsafe=True).read(run.folder / "checkpoints" / "last.ckpt") for run in (whole, resumed)]
        advice = "Keep all that changes during training in state_dict(), and restore it in load_state_dict()."
        for part in ("state_dict", "optimizer_states", "callbacks"):
            _require(
                _equal(ends[0][part], ends[1][part]),
                f"The checkpoint's {part} differs after a resume. {advice}",
            )
        rows = [[_repeatable(row) for row in run.history] for run in (whole, resumed)]
        _require(rows[0] == rows[1], f"The logged metrics differ after a resume. {advice}")


def check_logger(slot: Slot, logged_steps: Callable[[Path], Sequence[int]], config: Config = None) -> None:
    """After a crash and a resume, the logger has each step once, in order.

    `logged_steps` reads the logger's output in a run folder, and returns the steps that have `train/loss`.
    """
    with tempfile.TemporaryDirectory() as folder, _notices() as notices:
        run = _crashed_and_resumed(Path(folder), "logger", slot, config, every_steps=0)
        failures = [each for each in notices if " failed at step " in each]
        _require(not failures, "\n".join(failures))
        found, expected = list(logged_steps(run.folder)), [row["step"] for row in run.history]
        advice = "Keep what was logged up to run.resumed_step, and drop the rest."
        _require(found == expected, f"The logger has the steps {found}, not {expected}. {advice}")


def check_sampler(slot: Slot, config: Config = None) -> None:
    """The sampler repeats itself for one seed, is as long as it says, and shards among two ranks."""
    plan = make_plan(read_sources([tiny_config(Path()), config or {}, {"sampler": slot}]))
    stage, hardware = plan.stages[0], one_cpu(plan)
    run = RunInfo(folder=Path(), name="tiny", version="v0", id="tiny", seed=0, device=hardware.device)

    def epochs(world: World) -> list[list[Any]]:
        feed = StageData(stage, run, plan.roots, hardware, None).feed(loader, "train", 0)
        assert isinstance(feed, IndexedFeed)
        order = Order(feed.order.sampler, feed.order.batch_size, False, True, 0, world)
        drawn = [list(order.indices(epoch, 0)) for epoch in range(2)]
        is_exact = sum(1 for _ in islice(order.sampler, len(order.sampler) + 1)) == len(order.sampler)
        for batches in drawn:
            _require(
                len(batches) == order.batches() and is_exact,
                "The sampler's __len__ is not the number of items it gives.",
            )
        return drawn

    with project(plan.roots), torch.random.fork_rng(devices=[]):
        loader = RunObjects(plan, hardware, 0, FileStore()).loader(stage, "train")
        alone = epochs(World())
        advice = "Draw from the supplied generator, or from the global ones."
        _require(alone == epochs(World()), f"The sampler gives another order for the same seed. {advice}")
        indices = Counter(index for batch in alone[0] for index in batch)
        _require(set(indices) <= set(range(len(loader.dataset))), "The sampler gives indices outside the data set.")
        shards = [epochs(World(rank, size=2))[0] for rank in range(2)]
        _require(len(shards[0]) == len(shards[1]) > 0, "An epoch does not give two ranks a batch each.")
        shared = Counter(index for shard in shards for batch in shard for index in batch)
        _require(shared <= indices, "Two ranks do not get disjoint parts of one epoch.")


def _engine(folder: Path, kind: str, slot: Slot, config: Config, every_steps: int) -> Engine:
    settings = {**(config or {})}
    if kind in ("logger", "scheduler", "callback"):
        settings[f"{kind}s"] = [*settings.get(f"{kind}s", []), slot]
    else:
        settings[kind] = slot
    crash = {"name": "trainrig.testing._tiny:Crash", "args": {"fuse": str(folder / "fuse")}}
    settings["callbacks"] = [*settings.get("callbacks", []), crash]
    return Engine.from_config(tiny_config(folder), settings, {"checkpoint": {"every_steps": every_steps}})


def _crashed_and_resumed(folder: Path, kind: str, slot: Slot, config: Config, every_steps: int) -> Run:
    (folder / "fuse").touch()
    try:
        _engine(folder, kind, slot, config, every_steps).train()
    except (RuntimeError, RunFailed) as error:
        if "the planned crash" not in str(error):
            raise
    else:
        raise AssertionError("The run ended before its second epoch, so there was nothing to resume.")
    return _engine(folder, kind, slot, config, every_steps).train(resume=True)


@contextmanager
def _notices() -> Iterator[list[str]]:
    seen: list[str] = []

    def keep(record: logging.LogRecord) -> bool:
        seen.append(record.getMessage())
        return True

    logging.getLogger("trainrig").addFilter(keep)
    try:
        yield seen
    finally:
        logging.getLogger("trainrig").removeFilter(keep)


def _repeatable(row: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if not name.startswith(("time/", "memory/"))}


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(_equal(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_equal, one, other))
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return torch.equal(one, other)
    return bool(one == other)


def _require(holds: bool, complaint: str) -> None:
    if not holds:
        raise AssertionError(complaint)
