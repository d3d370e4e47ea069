"""Translates LightningCLI's `trainer` section: the arguments that the engine sets become top-level keys."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from typing import Any

from pydantic import TypeAdapter, ValidationError

from trainrig._base.errors import ConfigError, Problems
from trainrig._base.terminal import notice
from trainrig._config.limits import Budget
from trainrig._config.merge import SLOT_KEYS, merge, with_arguments
from trainrig._config.read import Append, Patch, Reference
from trainrig._config.resolve import interpolate
from trainrig._config.tree import Live, Node

OUR_KEYS = {
    "accelerator": "accelerator",
    "devices": "devices",
    "num_nodes": "num_nodes",
    "strategy": "strategy",
    "precision": "precision",
    "max_epochs": "max_epochs",
    "max_steps": "max_steps",
    "callbacks": "callbacks",
    "logger": "loggers",
    "accumulate_grad_batches": "accumulate",
    "default_root_dir": "work_dir",
}
"""The Trainer's arguments that are top-level keys here."""

REFUSED = {
    "enable_checkpointing": "the top-level key 'checkpoint'",
    "fast_dev_run": "engine train --check",
    "barebones": "'loggers: []' and 'trainer: {enable_progress_bar: false}'",
}
"""The arguments that must stay at their default, and what to use instead."""

# Those of Lightning's defaults for the arguments above that are not None.
_DEFAULTS: dict[str, Any] = {
    "accelerator": "auto",
    "devices": "auto",
    "num_nodes": 1,
    "strategy": "auto",
    "max_steps": -1,
    "logger": True,
    "accumulate_grad_batches": 1,
    "enable_checkpointing": True,
    "fast_dev_run": False,
    "barebones": False,
}
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_ACCELERATORS = {"CPUAccelerator": "cpu", "CUDAAccelerator": "cuda", "MPSAccelerator": "mps"}
_ENVIRONMENTS = ("LightningEnvironment", "SLURMEnvironment", "TorchElasticEnvironment")
_DDP_NAME = re.compile(r"ddp(?:_spawn|_fork|_notebook)?(?:_find_unused_parameters_(true|false))?")
_DDP_OPTIONS = {
    "find_unused_parameters": "find_unused_parameters",
    "static_graph": "static_graph",
    "timeout": "timeout",
    "process_group_backend": "backend",
}
_DDP_TIMEOUT = 1800
_DDP_NULLS = (
    *_DDP_OPTIONS,
    *("accelerator", "parallel_devices", "cluster_environment", "checkpoint_io", "precision_plugin"),
    *("ddp_comm_state", "ddp_comm_hook", "ddp_comm_wrapper", "model_averaging_period"),
)
"""What LightningCLI prints as null for a DDPStrategy. Any other null stays, so that its key is checked."""


def uses_lightning_names(trainer: Node | None) -> bool:
    return trainer is not None and any(trainer.get(key) for key in (*OUR_KEYS, *REFUSED, "_target_"))


def is_default(argument: str, node: Node) -> bool:
    default = _DEFAULTS.get(argument)
    if isinstance(default, bool):
        return node.value is None or _flag(node) is default or node.value == default
    return node.value is None or (default is not None and str(node.value) == str(default))


def lightning_class(node: Node) -> str | None:
    """The name of the class, if a value names one of Lightning's or gives a bare name."""
    target = node.get("class_path") or node.get("_target_") or node
    if not isinstance(target.value, str):
        return None
    *place, name = re.split(r"[.:]", target.value)
    return name if not place or place[0] in ("lightning", "pytorch_lightning", "lightning_fabric") else None


def translate_trainer(section: Node, base: Node) -> Iterator[tuple[str, Node]]:
    """Our top-level keys, with what is left of `trainer` among them. Null stands for the default."""
    if not isinstance(section.value, dict):
        yield "trainer", section
        return
    rest, problems = type(section.value)(), Problems()
    for argument, node in section.value.items():
        with problems.gathering():
            if argument in (*OUR_KEYS, *REFUSED):
                _fill_variables(node)
            if argument in OUR_KEYS:
                yield OUR_KEYS[argument], _setting(argument, node, base.get(OUR_KEYS[argument]))
                if argument == "max_steps" and not is_default(argument, node):
                    yield "max_steps_counts", replace(node, value="optimizer_steps", text=None)
            elif _is_passed_on(argument, node, base):
                rest[argument] = _without_environments(node) if argument == "plugins" else node
    problems.raise_any()
    if rest:
        yield "trainer", Node(rest, section.origin)


def _fill_variables(node: Node) -> None:
    """Fill in `${env:NAME}` early, since a setting's translation depends on its value, as for `devices: "0,1"`."""
    if type(node.value) is str and "${env:" in node.value and "${config:" not in node.value:
        with contextlib.suppress(ConfigError):  # It is reported later, if no override takes its place.
            interpolate(node, Budget())


def _is_passed_on(argument: str, node: Node, base: Node) -> bool:
    if argument == "_target_":
        if lightning_class(node) != "Trainer":
            raise node.origin.error("the engine builds Lightning's own Trainer. Remove this.")
        return False
    if argument == "model_registry" and node.value is not None:
        raise node.origin.error("the engine uploads no checkpoints. Set this to null, and upload the run's best.ckpt.")
    # A refused setting is passed on to be reported with the others, unless a later layer takes it back.
    # So is any other null, whose key may be a misspelt one.
    is_unset = argument in (*REFUSED, "model_registry") and is_default(argument, node)
    return not is_unset or base.get("trainer", argument) is not None


def _setting(argument: str, node: Node, earlier: Node | None) -> Node:
    if isinstance(node.value, Reference | Append):
        return node
    if is_default(argument, node):
        return replace(node, value=None)
    if argument == "accelerator":
        return replace(node, value=_ACCELERATORS.get(lightning_class(node) or "", node.value))
    if argument == "devices" and isinstance(node.value, str) and re.fullmatch(r"\s*(\d+\s*,\s*)+\d*\s*", node.value):
        return Node([Node(int(index), node.origin) for index in re.findall(r"\d+", node.value)], node.origin)
    if argument == "strategy":
        return _strategy(node, earlier)
    if argument == "logger" and _flag(node) is False:
        return Node([], node.origin)
    if argument in ("logger", "callbacks"):
        return _slot_list(node, earlier)
    return node


def _flag(node: Node) -> bool | None:
    return _FLAGS.get(str(node.value).lower()) if isinstance(node.value, bool | str) else None


def _slot_list(node: Node, earlier: Node | None) -> Node:
    if isinstance(node.value, str | Live) or node.get("class_path") or node.get("_target_"):
        return Node([node], node.origin)
    if not (isinstance(node.value, dict) and earlier and isinstance(earlier.value, list) and earlier.value):
        return node
    names = [name.value for item in earlier.value if (name := item.get("name"))]
    if all(str(key).isdecimal() or key in names for key in node.value):
        items = {str(key): with_arguments(item, SLOT_KEYS) for key, item in node.value.items()}
    else:  # In LightningCLI, `trainer.callbacks.patience=5` goes to the last of the list.
        items = {str(len(earlier.value) - 1): with_arguments(node, own_keys=set())}
    return Node(Patch(items), node.origin)


def read_ddp_alias(strategy: Node) -> None:
    """Lightning's names for DDP, such as ddp_find_unused_parameters_true, become ours with its option. In place."""
    name = strategy.get("name")
    if name is None or not isinstance(name.value, str) or not (match := _DDP_NAME.fullmatch(name.value)):
        return
    name.value = "ddp"
    if match[1]:
        arguments = strategy.value.setdefault("args", Node({}, strategy.origin.child("args")))
        if isinstance(arguments.value, dict):
            arguments.value.setdefault("find_unused_parameters", Node(match[1] == "true", name.origin))


def _strategy(node: Node, earlier: Node | None) -> Node:
    """Lightning's ways to ask for DDP all become the ddp plugin, because the engine starts the ranks itself."""
    name = lightning_class(node)
    if name and name != "fsdp" and name.startswith(("deepspeed", "fsdp")):
        raise node.origin.error(f"{name} shards the model in a way that the engine cannot save. Use fsdp.")
    if match := _DDP_NAME.fullmatch(name or ""):
        find_unused = {"true": True, "false": False}.get(match[1])
        is_set = find_unused is not None or (earlier and earlier.get("args", "find_unused_parameters"))
        return _ddp(node, {"find_unused_parameters": Node(find_unused, node.origin)} if is_set else {})

    slot = merge(None, with_arguments(node, SLOT_KEYS), ("strategy",))
    arguments = dict(given.children()) if (given := slot.get("args")) else {}
    is_patch = isinstance(node.value, dict) and not slot.get("name")
    was_ddp = is_patch and earlier is not None and earlier.nearest("name").value == "ddp"
    if not node.children().keys() & SLOT_KEYS:
        arguments.pop("start_method", None)
        if "timeout" in arguments and not was_ddp and _seconds(arguments["timeout"]).value == _DDP_TIMEOUT:
            del arguments["timeout"]
        chosen = {key: value for key, value in arguments.items() if value.value is not None or key not in _DDP_NULLS}
        if was_ddp or (name == "DDPStrategy" and chosen.keys() <= _DDP_OPTIONS.keys()):
            options = {_DDP_OPTIONS.get(key, key): value for key, value in chosen.items()}
            if "timeout" in options:
                options["timeout"] = _seconds(options["timeout"])
            return _ddp(node, options)
    if given:
        given.value = arguments
    return slot


def _ddp(written: Node, options: dict[str, Node]) -> Node:
    slot = {"name": Node("ddp", written.origin)}
    if options:
        slot["args"] = Node(options, written.origin)
    return Node(slot, written.origin)


def _seconds(timeout: Node) -> Node:
    """LightningCLI prints a timedelta as 0:30:00."""
    try:
        return Node(TypeAdapter(timedelta).validate_python(timeout.plain()).total_seconds(), timeout.origin)
    except ValidationError:
        return timeout  # The check of its type reports it.


def _without_environments(plugins: Node) -> Node:
    kept = []
    for plugin in plugins.value if isinstance(plugins.value, list) else [plugins]:
        if (name := lightning_class(plugin)) in _ENVIRONMENTS:
            notice(plugin.origin.problem(f"{name} is left out. The engine finds torchrun's and SLURM's ranks itself."))
        else:
            kept.append(plugin)
    if isinstance(plugins.value, list) or not kept:
        return Node(Append(kept) if isinstance(plugins.value, Append) else kept, plugins.origin)
    return plugins
