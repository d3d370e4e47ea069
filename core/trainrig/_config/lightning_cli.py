"""Translates the layers of a LightningCLI config into ours. Each value keeps the place where it was written."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from trainrig._base.errors import Problems, listed
from trainrig._base.terminal import notice
from trainrig._config.lightning_trainer import lightning_class, translate_trainer, uses_lightning_names
from trainrig._config.limits import Budget
from trainrig._config.merge import CLASS_KEYS, SLOT_KEYS, merge, with_arguments
from trainrig._config.schema import LIGHTNING_CLI_KEYS, ConfigKeys, DataKeys, OptimizerKeys
from trainrig._config.tree import Live, Node, is_split

_OTHER_SUBCOMMANDS = ("validate", "test", "predict")
_ONLY_IN_LIGHTNING_CLI = ("fit", *LIGHTNING_CLI_KEYS)
TOP_LEVEL_KEYS = (*_ONLY_IN_LIGHTNING_CLI, *_OTHER_SUBCOMMANDS, "subcommand", "verbose")
"""Those that are translated away, so that no plugin's section can have their names."""
_SECTIONS = ("fit", "trainer", "model", "data", "optimizer", "lr_scheduler")
_OWN_KEYS = {"model": SLOT_KEYS, "data": {*DataKeys.model_fields}, "optimizer": {*OptimizerKeys.model_fields}}
_COLON_PATH = re.compile(r"(.+\.py|[\w.]+):[A-Za-z_][\w.]*")
_REGISTERED_NAME = re.compile(r"([\w-]+/)?[a-z][\w-]*")
_NAMING_OVERRIDES = {
    ("model",): "model=package.module.Class",
    ("data", "module"): "data=package.module.Class",
    ("optimizer",): "optimizer=torch.optim.Adam",
    ("schedulers", 0): "lr_scheduler=torch.optim.lr_scheduler.StepLR",
}


def is_lightning_cli(files: Sequence[Node], overrides: Sequence[Node]) -> bool:
    """Whether the files hold something that only LightningCLI reads."""
    files = [_with_dotted_keys_nested(file) for file in files]
    for file in files:
        if uses_lightning_names(file.get("trainer")) or any(file.get(key) for key in _ONLY_IN_LIGHTNING_CLI):
            return True
        if any(file.get(subcommand, section) for subcommand in _OTHER_SUBCOMMANDS for section in _SECTIONS):
            return True
    if any(_is_our_model(file.get("model")) for file in files):
        return False
    if any((data := layer.get("data")) and isinstance(data.value, str) for layer in overrides):
        return True
    is_model_named_later = any(_names_class(layer.get("model")) for layer in overrides)
    if is_model_named_later and any(_may_be_arguments(file.get("model")) for file in files):
        return True
    return any(_lacks_class(file, key) for file in files for key in _OWN_KEYS)


def has_class_path_sections(files: Sequence[Node]) -> bool:
    """Whether `model` or `data` has a `class_path`. Such files are read as ours, and take overrides in both forms."""
    return any(file.get(section, "class_path") for file in files for section in ("model", "data"))


def fit_layers(file: Node) -> list[Node]:
    """The file's top level, and then its `fit` section."""
    keys = dict(_with_dotted_keys_nested(file).value)
    fit = keys.pop("fit", None)
    # `test: true` is no section, but a flag for a script of the user's.
    sections = [key for key in _OTHER_SUBCOMMANDS if key in keys and isinstance(keys[key].value, dict | None)]
    others = [key for key in sections if keys.pop(key).value is not None]
    if others and fit is None:
        message = "this section is for another subcommand, and there is no 'fit' section. Give the file for fit."
        raise file.nearest(others[0]).origin.error(message)
    if others:
        unused = f"only the section 'fit' is read, and not {listed(others)}."
        notice(file.origin.problem(f"{unused} Give those settings as overrides when you evaluate the run."))
    if fit is not None and not isinstance(fit.value, dict | None):
        raise fit.origin.error("should be a mapping.")
    keys.pop("subcommand", None)
    layers = [Node(keys, file.origin)]
    if fit is not None and fit.value:
        layers.append(_with_dotted_keys_nested(fit))
    for layer in layers:
        for _, node in layer.walk():
            node.origin = replace(node.origin, paths_from_cwd=True)
    return layers


def translate(layer: Node, base: Node, *, arguments_first: bool) -> Node:
    """One layer in our form. `base` is the layers below it, merged.

    With `arguments_first`, `data.batch_size` is the DataModule's argument where it has one, and not our key.
    """
    ours, problems = dict(layer.value), Problems()
    theirs = {key: ours.pop(key) for key in (*LIGHTNING_CLI_KEYS, "trainer") if key in ours}
    if (verbose := ours.get("verbose")) and verbose.value is True:  # The config of `test` has it.
        del ours["verbose"]
    for key in _OWN_KEYS.keys() & ours.keys():
        ours[key] = _section(key, layer, base, arguments_first)
    for key, node in theirs.items():
        with problems.gathering():
            for own_key, setting in _settings(key, node, base):
                _add(ours, own_key, setting)
    problems.raise_any()
    # A null for one of our keys only matters where it takes back an earlier layer's value.
    idle = {key for key in ConfigKeys.model_fields if key in ours and ours[key].value is None and not base.get(key)}
    return Node({key: node for key, node in ours.items() if key not in idle}, layer.origin)


def require_classes(tree: Node) -> None:
    """Refuse a section that has arguments and no class. Any layer may name the class, so call it after merging."""
    problems = Problems()
    for path, override in _NAMING_OVERRIDES.items():
        slot = tree.get(*path)
        fix = f"LightningCLI gets it from the script. Name it with an override: {override}"
        if slot is None and path == ("model",):
            problems.add(tree.origin.problem(f"no class is named for the model. {fix}"))
        elif slot is not None and _is_unnamed(slot):
            problems.add(slot.origin.problem(f"this section names no class. {fix}"))
    problems.raise_any()


def finish_scheduler(tree: Node) -> None:
    """Make `lr_scheduler` act as LightningCLI's does, once all its arguments are known."""
    slot = tree.get("schedulers", 0)
    if slot is None or "lr_scheduler" not in slot.origin.key:
        return
    name, arguments = slot.get("name"), slot.get("args")
    if name is None or arguments is None:
        return
    if monitor := arguments.get("monitor"):
        slot.value["monitor"] = monitor
        if lightning_class(name) == "ReduceLROnPlateau":  # LightningCLI's is torch's, plus a place for the monitor.
            name.value = "torch.optim.lr_scheduler.ReduceLROnPlateau"
            del arguments.value["monitor"]
            arguments.value.setdefault("mode", Node("min", monitor.origin))  # Ours would follow the metric.
    epochs, steps = arguments.get("epochs"), arguments.get("steps_per_epoch")
    lacks_total = str(name.value).endswith("OneCycleLR") and arguments.get("total_steps") is None
    if lacks_total and epochs and steps and type(epochs.value) is type(steps.value) is int:
        # Otherwise the engine would supply total_steps, which goes before these two.
        arguments.value["total_steps"] = Node(epochs.value * steps.value, epochs.origin)


def _settings(key: str, node: Node, base: Node) -> Iterator[tuple[str, Node]]:
    """Our top-level keys for one of LightningCLI's. Null stands for Lightning's default."""
    if key == "trainer":
        yield from translate_trainer(node, base)
    elif key == "seed_everything":
        is_flag = str(node.value).lower() in ("true", "false", "yes", "no")
        yield "seed", replace(node, value=None) if is_flag else node
    elif key == "lr_scheduler":
        yield "schedulers", _schedulers(node, base.get("schedulers", 0))
    elif key == "weights_only" and not isinstance(node.value, bool | None):
        raise node.origin.error("should be true, false or null.")
    elif key == "weights_only" and node.value is False:
        yield "checkpoint", Node({"unsafe": Node(True, node.origin)}, node.origin)
    elif key == "ckpt_path" and node.value is not None:
        raise node.origin.error(
            "a run resumes only from its own folder. Set this to null, and use --resume to continue a run, "
            "or start_from=FILE to start a new one from a checkpoint's weights."
        )


def _add(ours: dict[str, Node], key: str, setting: Node) -> None:
    written = ours.get(key)
    if written is None or written.value is None:
        ours[key] = setting
    elif key == "checkpoint" and not written.get("unsafe"):
        ours[key] = merge(written, setting, (key,))
    elif setting.value is not None:
        raise setting.origin.error(f"this repeats {written.origin.key}. Keep one.")


def _schedulers(section: Node, earlier: Node | None) -> Node:
    if section.value is None:
        return section
    slot = merge(earlier, with_arguments(section, own_keys=set()), ("schedulers", 0))
    if isinstance(slot.value, dict):  # LightningCLI steps every scheduler once an epoch, even OneCycleLR.
        slot.value.setdefault("interval", Node("epoch", section.origin))
    return Node([slot], section.origin)


def _section(key: str, layer: Node, base: Node, arguments_first: bool) -> Node:
    """`model`, `data` or `optimizer`, with the arguments that stand directly in it moved to their place."""
    section: Node = layer.value[key]
    if key == "data" and isinstance(section.value, str):
        return Node({"module": section}, section.origin)
    if not isinstance(section.value, dict) or _is_our_section(key, layer, base):
        return section
    earlier = base.get("data", "module") if key == "data" else base.get(key)
    earlier_arguments = earlier.get("args") if earlier else None
    is_written_out = layer.origin.source != "override" and (earlier is None or bool(_foreign_keys(section, key)))
    own_keys = set(_OWN_KEYS[key])
    if arguments_first and is_written_out and key != "optimizer":
        own_keys &= {"module"}  # Every key is an argument, even one called `name` or `batch_size`.
    elif arguments_first and earlier_arguments:
        own_keys -= earlier_arguments.children().keys()
    return with_arguments(section, own_keys)


def _is_our_section(key: str, layer: Node, base: Node) -> bool:
    """Whether the section is in our form already, as it may be beside LightningCLI's other keys."""
    if key != "data":
        is_ours = _is_our_model if key == "model" else _is_our_slot
        return is_ours(layer.get(key)) and not base.get(key, "args", "name")
    earlier = base.get("data")
    if earlier and any(is_split(str(name)) for name in earlier.children()):
        return True
    return _has_our_splits(layer.value[key]) or (_is_our_model(layer.get("model")) and not base.get("data", "module"))


def _is_unnamed(slot: Node) -> bool:
    arguments = slot.get("args")
    if arguments and arguments.origin.key == "optimizer.args":
        return False  # That is our spelling, which adjusts the default optimizer.
    return arguments is not None and not (slot.get("name") or slot.get("ref"))


def _is_our_slot(slot: Node | None) -> bool:
    """Whether it names a target in a way that no argument called `name` would."""
    if slot is None:
        return False
    target = slot.get("name") or slot.get("ref") or slot
    if not isinstance(target.value, str):
        return isinstance(target.value, Live)
    is_long_form = "." in target.value and slot.children().keys() == {"name", "args"}
    return is_long_form or bool(_COLON_PATH.fullmatch(target.value))


def _is_our_model(slot: Node | None) -> bool:
    """As `_is_our_slot`, or a component's name. That is in lower case, where LightningCLI would name a class."""
    if slot is None:
        return False
    name = slot.value["name"].value if slot.children().keys() == {"name", "args"} else slot.value
    return _is_our_slot(slot) or (isinstance(name, str) and bool(_REGISTERED_NAME.fullmatch(name)))


def _names_class(slot: Node | None) -> bool:
    target = slot and (slot.get("class_path") or slot)
    return target is not None and isinstance(target.value, str)


def _may_be_arguments(model: Node | None) -> bool:
    """Whether a `model` section that is no valid slot would do as arguments, such as `name: resnet18`."""
    if model is None or not isinstance(model.value, dict) or model.value.keys() & CLASS_KEYS:
        return False
    name = model.get("name")
    is_only_a_word = name is not None and len(model.value) == 1 and not re.search(r"^[A-Z]|[.:]", str(name.value))
    return is_only_a_word or bool(_foreign_keys(model, "model"))


def _has_our_splits(data: Node) -> bool:
    return any(is_split(str(key)) and _is_our_slot(node) for key, node in data.children().items())


def _foreign_keys(section: Node, key: str) -> list[str]:
    known = _OWN_KEYS[key] | CLASS_KEYS
    return [name for name in section.children() if name not in known and not (key == "data" and is_split(str(name)))]


def _lacks_class(file: Node, key: str) -> bool:
    """Whether a section holds arguments directly, and cannot be one of ours with a misspelt key."""
    section = file.get(key)
    if section is None or not isinstance(section.value, dict) or section.value.keys() & CLASS_KEYS:
        return False
    name = section.get("name")
    if key == "data":
        names_target = section.get("module") is not None or _has_our_splits(section)
    elif key == "model":
        names_target = section.get("ref") is not None or (name is not None and "." in str(name.value))
    else:
        names_target = section.get("ref") is not None or name is not None
    return not names_target and bool(_foreign_keys(section, key))


def _with_dotted_keys_nested(layer: Node) -> Node:
    """LightningCLI reads `trainer.max_epochs: 3` in a file as it does on the command line."""
    nested = Node({}, layer.origin)
    for key, node in layer.children().items():
        first, *rest = str(key).split(".")
        if first not in _SECTIONS:
            nested.value[key] = node
            continue
        Budget().check_depth(node.origin, len(rest) + 1)
        for part in reversed(rest):
            node = Node({part: node}, node.origin)
        nested.value[first] = merge(nested.value[first], node, ("args",)) if first in nested.value else node
    return nested
