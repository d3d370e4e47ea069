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

from trainrig._base.errors import ConfigError, RunFailed
from trainrig._base.signatures import is_routine
from trainrig._build.feeding import StageData
from trainrig._build.hardware import one_cpu
from trainrig._build.objects import RunObjects
from trainrig._build.signature import Signature
from trainrig._build.targets import check_targets
from trainrig._checkpoints.file_store import FileStore
from trainrig._cli.engine import Engine
from trainrig._cli.run import Run
from trainrig._config.plan.planner import make_plan
from trainrig._config.plan.sections import section_trouble
from trainrig._config.plan.slots import FUNCTION_KINDS, brought_callbacks
from trainrig._config.plan.slots import Slot as PlannedSlot
from trainrig._config.sources import read_sources
from trainrig._config.tree import Node
from trainrig._data.indexed import IndexedFeed
from trainrig._data.order import Order
from trainrig._ranks.world import World
from trainrig._registry.calling import call_hook, using
from trainrig._registry.contracts import RunInfo
from trainrig._registry.hooks import CHECK_CONFIG
from trainrig._registry.imports import load, project
from trainrig._registry.kinds import KINDS
from trainrig._state.digest import digest
from trainrig.testing._tiny import tiny_config

Slot = str | Mapping[str, Any]
Config = Mapping[str, Any] | None

_LIGHT = """
import sys
from trainrig._registry.imports import load_file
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
    """The target takes every option, and each argument that it needs is an option or a supplied value.

    The component's aliases lead to it, and the callbacks that it brings exist and need no arguments.
    """
    plan = make_plan(read_sources([tiny_config(Path()), config or {}]))
    entry = plan.registry.find(kind, name)
    component = entry.component
    with project(plan.roots):
        target = load(component.target)
        signature = Signature.of(target)
        for path in filter(None, (component.prepare, component.device, component.launcher)):
            _require(callable(load(path)), f"{path} cannot be called.")
    for alias in component.aliases:
        meant = [each.full_name for each in plan.registry.matching(kind, alias)]
        _require(meant == [entry.full_name], f"Its alias {alias!r} means {' and '.join(meant)}.")
    try:
        with project(plan.roots):
            bare = PlannedSlot(kind, name, component.target, Node({}, plan.tree.origin), plan.tree.origin, entry=entry)
            check_targets(plan, brought_callbacks([bare], plan.registry))
    except ConfigError as error:
        raise AssertionError(f"A callback that it brings cannot be built:\n{error}") from None
    if component.options is not None:
        options = component.options.model_fields
        unused = [each for each in options if each not in signature.named and not signature.takes_any]
        _require(not unused, f"{component.target} takes no argument for the options {unused}.")
        unmet = [each for each in signature.required() if each not in options and each not in KINDS[kind].supplied]
        if kind in FUNCTION_KINDS and is_routine(target) and len(unmet) >= 2:
            unmet = unmet[2:]  # It is the function itself, and gets the output and the target.
        _require(
            not unmet,
            f"{component.target} needs {unmet}, which are neither options nor supplied to a {kind}.",
        )


def check_resume(kind: str, slot: Slot, config: Config = None) -> None:
    """A run with the component that crashes and resumes ends as one that never stopped.

    A data set is tried as `data.train`. For one that is a DataModule, give the kind as `module`.
    """
    advice = "Keep all that changes during training in state_dict(), and restore it in load_state_dict()."
    _require_exact_resume(_with_slot(kind, slot, config), advice)


def check_strategy(slot: Slot, config: Config = None) -> None:
    """On two CPU ranks, it keeps their weights equal, uses the data of both, learns, and resumes exactly."""
    settings = _with_slot("strategy", slot, {"accelerator": "cpu", "devices": 2, **(config or {})})
    settings = _with_slot("callback", "trainrig.testing._tiny:EqualRanks", settings)
    advice = "Keep all that a rank changes during training in the strategy's state_dict(), and restore it."
    try:
        with tempfile.TemporaryDirectory() as folder:
            whole = _engine(Path(folder), settings, every_steps=1).train()
            losses = [row["val/loss"] for row in whole.history if "val/loss" in row]
            _require(losses[-1] < losses[0], f"The run does not learn: its validation losses are {losses}.")
            other = _engine(Path(folder), _with_slot("callback", "trainrig.testing._tiny:OtherData", settings), 0)
            ends = {digest(each.load_model(checkpoint="last").state_dict()) for each in (whole, other.train())}
            _require(
                len(ends) == 2,
                "The weights do not depend on the last rank's data. Let every rank's gradients count.",
            )
            _require_same_end(whole, _crashed_and_resumed(Path(folder), settings, every_steps=1), advice)
    except (ConfigError, RunFailed) as error:
        raise AssertionError(f"The run on several ranks fails:\n{error}") from None


def check_listener(plugin: str, config: Config = None) -> None:
    """The plugin's listeners raise nothing in a run that crashes and resumes, and leave the resume exact."""
    plugins = make_plan(read_sources([tiny_config(Path()), config or {}])).registry.plugins
    _require(any(each.name == plugin and each.events for each in plugins), f"No plugin called {plugin} has a listener.")
    with _notices() as notices:
        _require_exact_resume(
            config or {}, "A listener must keep no state in a global variable that training depends on."
        )
    failures = [each for each in notices if each.startswith(f"The plugin {plugin} failed in ")]
    _require(not failures, "\n".join(failures))


def check_section(name: str, example: Mapping[str, Any], config: Config = None) -> None:
    """A config can hold the section, and the plugin's options read the example back from what a run records."""
    sources = [tiny_config(Path()), config or {}]
    registry = make_plan(read_sources(sources)).registry
    found = [each for each in registry.sections if each.record.name == name]
    _require(bool(found), registry.explain_absence("section", name))
    trouble = section_trouble(found[0], registry)
    _require(trouble is None, str(trouble))
    try:
        recorded = Engine.from_config(*sources, {name: example}).config[name]
    except ConfigError as error:
        raise AssertionError(f"The section refuses the example:\n{error}") from None
    try:
        found[0].record.options.model_validate(recorded)
    except ValueError as error:
        raise AssertionError(
            f"Its options do not take what run.config has, where secrets are hidden: {error}"
        ) from None


def check_preset(address: str, config: Config = None) -> None:
    """The `pkg://` file is installed, and a config that extends it is valid, with its `required_plugins` and targets.

    The tiny run lies under the preset, and `config` over it.
    """
    try:
        Engine.from_config(tiny_config(Path()), {"extends": address}, config or {}).check(batches=False)
    except ConfigError as error:
        raise AssertionError(f"A config cannot extend {address}:\n{error}") from None


def check_policy(plugin: str, *, refused: Mapping[str, Any], config: Config = None) -> None:
    """The plugin's `trainrig_check_config` accepts the tiny run, and refuses it once `refused` is merged over it."""
    sources = [tiny_config(Path()), config or {}]
    plan, bad = (make_plan(read_sources(each)) for each in (sources, [*sources, refused]))
    has_policy = any(each.name == plugin and CHECK_CONFIG in each.hooks for each in plan.registry.plugins)
    _require(has_policy, f"No plugin called {plugin} has {CHECK_CONFIG}.")

    def objections(config: dict[str, Any]) -> list[str]:
        with project(plan.roots), _notices() as notices:
            answers = plan.registry.manager.fire(CHECK_CONFIG, config=config)
        own = [each for each in (*notices, *answers) if each.startswith(f"The plugin {plugin} ")]
        _require(all(" refuses this config: " in each for each in own), "\n".join(own))
        return own

    _require(not (found := objections(plan.document())), "\n".join(found))
    _require(bool(objections(bad.document())), f"The plugin {plugin} accepts {dict(refused)}.")
    objections({"name": "train", "work_dir": "runs", "version": None})  # A script's run has few keys.


def check_hook(name: str, arguments: Mapping[str, Any], config: Config = None) -> list[Any]:
    """A plugin defines the hook, and those that implement it fit it and raise nothing. Returns their answers."""
    plan = make_plan(read_sources([tiny_config(Path()), config or {}]))
    misfits = [f"{each.name}: {each.detail}" for each in plan.registry.plugins if name in each.detail]
    _require(not misfits, "\n".join(misfits))
    with project(plan.roots), using(plan.registry), _notices() as notices:
        try:
            answers = call_hook(name, **arguments)
        except (TypeError, ValueError) as error:
            raise AssertionError(str(error)) from None
    _require(any(name in each.hooks for each in plan.registry.plugins), f"No plugin implements {name}.")
    failures = [each for each in notices if f" failed in {name}" in each]
    _require(not failures, "\n".join(failures))
    return answers


def check_command(name: str, *arguments: object) -> str:
    """The installed command shows its help, and succeeds with the arguments if there are any. Returns its output."""
    command = [sys.executable, "-m", "trainrig", name]
    calls = [["--help"], list(map(str, arguments))] if arguments else [["--help"]]
    for given in calls:
        done = subprocess.run([*command, *given], capture_output=True, text=True, check=False)
        _require(done.returncode == 0, f"engine {name} {' '.join(given)} exits with {done.returncode}:\n{done.stderr}")
    return done.stdout


def check_logger(slot: Slot, logged_steps: Callable[[Path], Sequence[int]], config: Config = None) -> None:
    """After a crash and a resume, the logger has each step once, in order.

    `logged_steps` reads the logger's output in a run folder, and returns the steps that have `train/loss`.
    """
    with tempfile.TemporaryDirectory() as folder, _notices() as notices:
        run = _crashed_and_resumed(Path(folder), _with_slot("logger", slot, config), every_steps=0)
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
        feed = StageData(stage, run, plan.roots, hardware, objects.model, None).feed(loader, "train", 0)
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
        objects = RunObjects(plan, hardware, 0, FileStore())
        loader = objects.loader(stage, "train")
        alone = epochs(World())
        advice = "Draw from the supplied generator, or from the global ones."
        _require(alone == epochs(World()), f"The sampler gives another order for the same seed. {advice}")
        indices = Counter(index for batch in alone[0] for index in batch)
        _require(set(indices) <= set(range(len(loader.dataset))), "The sampler gives indices outside the data set.")
        shards = [epochs(World(rank, size=2))[0] for rank in range(2)]
        _require(len(shards[0]) == len(shards[1]) > 0, "An epoch does not give two ranks a batch each.")
        shared = Counter(index for shard in shards for batch in shard for index in batch)
        _require(shared <= indices, "Two ranks do not get disjoint parts of one epoch.")


def _with_slot(kind: str, slot: Slot, config: Config) -> dict[str, Any]:
    settings = dict(config or {})
    if kind == "module":
        added: dict[str, Any] = {"data": {"module": slot, "train": None, "val": None, "test": None}}
    else:
        added = KINDS[kind].setting(slot, "checked") if kind in KINDS else {kind: slot}
    for key, value in added.items():
        if isinstance(value, list):
            value = [*settings.get(key, []), *value]
        elif value is not slot:
            value = {**settings.get(key, {}), **value}
        settings[key] = value
    return settings


def _require_exact_resume(settings: Mapping[str, Any], advice: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        whole = _engine(Path(folder), settings, every_steps=1).train()
        _require_same_end(whole, _crashed_and_resumed(Path(folder), settings, every_steps=1), advice)


def _require_same_end(whole: Run, resumed: Run, advice: str) -> None:
    ends = [FileStore(unsafe=True).read(run.folder / "checkpoints" / "last.ckpt") for run in (whole, resumed)]
    for part in ("state_dict", "optimizer_states", "callbacks"):
        is_same = digest(ends[0][part]) == digest(ends[1][part])
        _require(is_same, f"The checkpoint's {part} differs after a resume. {advice}")
    rows = [[_repeatable(row) for row in run.history] for run in (whole, resumed)]
    _require(rows[0] == rows[1], f"The logged metrics differ after a resume. {advice}")


def _engine(folder: Path, settings: Mapping[str, Any], every_steps: int) -> Engine:
    crash = {"name": "trainrig.testing._tiny:Crash", "args": {"fuse": str(folder / "fuse")}}
    crashing = _with_slot("callback", crash, settings)
    return Engine.from_config(tiny_config(folder), crashing, {"checkpoint": {"every_steps": every_steps}})


def _crashed_and_resumed(folder: Path, settings: Mapping[str, Any], every_steps: int) -> Run:
    (folder / "fuse").touch()
    try:
        _engine(folder, settings, every_steps).train()
    except (RuntimeError, RunFailed) as error:
        if "the planned crash" not in str(error):
            raise
    else:
        raise AssertionError("The run ended before its second epoch, so there was nothing to resume.")
    return _engine(folder, settings, every_steps).train(resume=True)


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


def _require(holds: bool, complaint: str) -> None:
    if not holds:
        raise AssertionError(complaint)
