"""Checks structure, names and options, and reports every problem at once."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from trainrig._base.errors import ConfigError, Problems, dotted
from trainrig._base.terminal import notice
from trainrig._config.calls import read_call
from trainrig._config.environment import changed_variables, variables_named, withhold_variables
from trainrig._config.lightning_trainer import read_ddp_alias
from trainrig._config.merge import stage_trees
from trainrig._config.plan.class_names import resolve_class_names
from trainrig._config.plan.conflicts import conflicts
from trainrig._config.plan.defaults import append_to_defaults, apply_recorded_defaults
from trainrig._config.plan.earlier import keep_components
from trainrig._config.plan.plan import Plan, StagePlan
from trainrig._config.plan.required import unmet_requirements
from trainrig._config.plan.sections import check_sections, sections_by_name
from trainrig._config.plan.slots import Slot, brought_callbacks, component_slot, read_slot, the_default
from trainrig._config.plan.unfilled import unfilled_paths
from trainrig._config.record import LIVE
from trainrig._config.resolve import check_urls, imports_of, references, resolve
from trainrig._config.schema import RECORDS, ConfigKeys, SchedulerKeys, SlotKeys, StageKeys, sections_in
from trainrig._config.secrets import remember_secrets, secrets_in_names
from trainrig._config.sources import Layers, merged
from trainrig._config.tree import Node, is_split, slot_kind
from trainrig._config.validate import schema_data, unknown_nulls, validate
from trainrig._folder.storage import open_urls_with
from trainrig._registry.frozen import frozen
from trainrig._registry.imports import file_of, import_root, project
from trainrig._registry.registry import Registry


def plan_of(
    layers: Layers, like: Registry | None = None, make: Callable[[Node, Registry | None], Plan] | None = None
) -> Plan:
    """Merge the layers, and plan them with `make` or `make_plan`. Hints join its error, or are shown as notices."""
    config = merged(layers)
    try:
        plan = (make or make_plan)(config.tree, like)
    except ConfigError as error:
        error.args += tuple(config.hints)
        raise
    for hint in config.hints:
        notice(hint)
    return plan


def make_plan(tree: Node, like: Registry | None = None) -> Plan:
    """Resolve and check a merged config, with no target imported. `like` lends its plugins, which saves time."""
    tree, problems = tree.copy(), Problems()
    resolve(tree, problems)
    withhold_variables(tree)
    remember_secrets(tree)
    for problem in (*changed_variables(tree), *secrets_in_names(tree)):
        problems.add(problem)
    _require_live_objects(tree)
    if (strategy := tree.get("strategy")) and strategy.plain() == {"name": "auto"}:
        del tree.value["strategy"]
    elif strategy:
        read_ddp_alias(strategy)

    plugins = _existing(tree.items_at("plugins"), problems)
    files = _existing([node for node in references(tree) if file_of(node.value)], problems)
    files += _imported_files(tree, problems)
    folders = [frozen(Path(node.value)) for node in tree.items_at("python_path") if isinstance(node.value, str)]
    roots = tuple(dict.fromkeys([*map(import_root, files + plugins), *folders]))
    with project(roots):
        registry = Registry(plugins, like)
    for plugin in registry.plugins:
        if plugin.distribution is None and plugin.status in ("broken", "incompatible"):
            place = tree.nearest("plugins").origin
            problems.add(place.problem(f"{plugin.name} is {plugin.status}: {plugin.detail}"))
    for problem in unmet_requirements(tree.items_at("required_plugins"), registry):
        problems.add(problem)
    if tree.origin.run:
        keep_components(registry, tree.origin.run)
    append_to_defaults(tree, registry)
    sections = sections_by_name(registry)
    with problems.gathering():
        own = {key: value for key, value in schema_data(tree).items() if key not in sections and key not in RECORDS}
        keys = validate(ConfigKeys, tree, own, sections)
    nulls = list(unknown_nulls(ConfigKeys, tree, sections))
    check_sections(tree, registry, problems)
    has_urls = check_urls(tree, registry, problems)
    resolve_class_names(tree, registry, problems)
    for _, node in tree.walk():
        with problems.gathering():
            read_call(node)

    merged_stages = stage_trees(tree)
    apply_recorded_defaults(tree, merged_stages, registry, problems)
    top = _Slots(tree, registry, problems)
    model, strategy_slot, loggers = top.one("model"), top.one("strategy"), top.several("loggers")
    stages = [_Slots(stage, registry, problems) for stage in merged_stages]
    for stage in stages:
        stage.check_all()
    for problem in (*nulls, *conflicts(tree, merged_stages, registry), *unfilled_paths(tree)):
        problems.add(problem)
    with variables_named(tree):
        problems.raise_any()

    assert model is not None
    whole = [model, *filter(None, [strategy_slot]), *loggers]
    plans = tuple(stage.stage_plan(index, whole, alone=not keys.stages) for index, stage in enumerate(stages))
    problems.raise_any()
    if has_urls:
        open_urls_with(registry, sections_in(tree.plain()))
    return Plan(keys, tree, registry, roots, model, strategy_slot, loggers, plans)


def _existing(nodes: list[Node], problems: Problems) -> list[Path]:
    files = []
    for node in nodes:
        if isinstance(node.value, str):
            file = frozen(file_of(node.value) or Path(node.value))
            if file.is_file():
                files.append(file)
            else:
                problems.add(node.origin.problem(f"there is no file {file}. Paths start at the config's folder."))
    return files


def _imported_files(tree: Node, problems: Problems) -> list[Path]:
    files = []
    for node in imports_of(tree):
        if node.value.endswith(".py"):
            files.append(node)
        elif not all(part.isidentifier() for part in node.value.split(".")):
            problems.add(node.origin.problem(f"should be package.module or file.py. It is {node.value!r}."))
    return _existing(files, problems)


def _require_live_objects(tree: Node) -> None:
    if needed := [path for path, node in tree.walk() if LIVE in node.children()]:
        keys = ", ".join(dotted(path).removesuffix(".name") for path in needed)
        raise ConfigError(
            f"this run was built from live Python objects, and needs them again: {keys}. "
            "Pass them as a mapping, as in Run.open(folder).test({'model': model})."
        )


class _Slots:
    """Reads the slots of one stage, or of the top level."""

    def __init__(self, tree: Node, registry: Registry, problems: Problems) -> None:
        self.tree, self._registry, self._problems = tree, registry, problems

    def one(self, *path: str | int) -> Slot | None:
        node, kind = self.tree.get(*path), slot_kind(path)
        if node is not None and kind is not None:
            with self._problems.gathering():
                if path[0] == "data" and str(path[1]).startswith("val_"):
                    validate(SlotKeys, node, schema_data(node))
                return read_slot(kind, node, self._registry)
        return None

    def several(self, section: str) -> tuple[Slot, ...]:
        if self.tree.get(section) is None:
            return self.defaults(section.removesuffix("s"))
        return tuple(filter(None, (self.one(section, i) for i in range(len(self.tree.items_at(section))))))

    def defaults(self, kind: str) -> tuple[Slot, ...]:
        found = []
        for entry in self._registry.usable(kind):
            if entry.component.default:
                with self._problems.gathering():
                    found.append(component_slot(entry, self.tree.origin.child(f"the default {kind}")))
        return tuple(found)

    def default_sampler(self) -> Slot | None:
        origin = self.tree.origin.child("the default sampler")
        return component_slot(entry, origin) if (entry := the_default("sampler", self._registry, origin)) else None

    def check_all(self) -> None:
        for path, _ in self.tree.walk():
            if path[:1] not in (("model",), ("strategy",), ("loggers",)):
                self.one(*path)

    def stage_plan(self, index: int, whole: list[Slot], alone: bool) -> StagePlan:
        """`whole` has the run's own slots, which may bring callbacks. `alone` means that the config has no `stages`."""
        own = {key: value for key, value in schema_data(self.tree).items() if key in StageKeys.model_fields}
        keys = validate(StageKeys, self.tree, own)
        data = self.tree.get("data")
        splits = {key: self.one("data", key) for key in (data.children() if data else ()) if is_split(key)}
        metrics = {name: self.one("metrics", name) for name in keys.metrics}
        has_order = keys.sampler or keys.data.shuffle is not None
        schedulers, weight_by = self.several("schedulers"), self.one("weight_by")
        if not keys.schedulers:  # Any that there are, are plugins' defaults.
            keys = keys.model_copy(update={"schedulers": [SchedulerKeys() for _ in schedulers]})
        plan = StagePlan(
            name=keys.name or ("main" if alone else f"stage{index + 1}"),
            index=index,
            keys=keys,
            tree=self.tree,
            loss=self.one("loss"),
            weight_by=weight_by.name if weight_by and weight_by.kind == "count" else weight_by,
            metrics={name: slot for name, slot in metrics.items() if slot},
            splits={name: slot for name, slot in splits.items() if slot},
            data_module=self.one("data", "module"),
            collate=self.one("data", "collate"),
            train_collate=self.one("data", "train_collate"),
            sampler=self.one("sampler") if has_order else self.default_sampler(),
            optimizer=self.one("optimizer"),
            schedulers=schedulers,
            callbacks=self.several("callbacks"),
        )
        callbacks = [*plan.callbacks, *brought_callbacks([*whole, *plan.slots()], self._registry)]
        return replace(plan, callbacks=tuple(sorted(callbacks, key=lambda s: s.component.order if s.component else 0)))
