"""Makes the names in a config mean what they meant to a run, whatever has been installed or upgraded since."""

from dataclasses import replace

from trainrig._folder.record import RunRecord
from trainrig._registry.kinds import KINDS, kind_for_slot
from trainrig._registry.registry import Entry, Registry
from trainrig._registry.usage import Usage


def keep_components(registry: Registry, run: RunRecord) -> None:
    """Change the registry, so that the run's names, defaults and options win over those of today's plugins."""
    if not run.components:
        return _keep_plugins(registry, run)
    for usage in run.components:
        kind = kind_for_slot(usage.kind)
        if kind and usage.plugin is None and usage.name.isidentifier():  # The config's `imports` have given it.
            registry.forget(kind.name, usage.name)
        elif usage.plugin and (entry := successor(usage, registry)):
            component = replace(entry.component, default=usage.is_default)
            if usage.name not in component.names:
                component = replace(component, aliases=[*component.aliases, usage.name])
            registry.keep(replace(entry, component=component, earlier=(*(entry.earlier or ()), usage)))
        elif kind and usage.plugin:
            for owner in ("", f"{usage.plugin}/", f"{usage.distribution}/"):
                registry.lost[kind.name, owner + usage.name] = absence(usage, registry)


def successor(usage: Usage, registry: Registry) -> Entry | None:
    """What stands for a run's component here: by its plugin and its name or an alias, or else by its target."""
    kind = kind_for_slot(usage.kind)
    listed = registry.entries(kind.name) if kind else []
    # A plugin that wraps the hook may have taken the component out of the list.
    given = [Entry(of, each, plugin) for plugin in registry.plugins for of, each in plugin.components]
    candidates = [*listed, *(each for each in given if kind and each.kind == kind.name)]
    own = [each for each in candidates if each.plugin.name == usage.plugin]
    own = own or [each for each in candidates if each.plugin.names & {usage.plugin, usage.distribution}]
    alike = [each for each in listed if each.component.target == usage.target]
    renamed = [each for each in alike if each in own and each.earlier is None]
    found = [
        *(each for each in own if each.component.name == usage.name),
        *(each for each in own if usage.name in each.component.aliases),
        *(renamed if len(renamed) == 1 else ()),
        *(each for each in alike if usage.name in each.component.names),
    ]
    return next(iter(found), None)


def absence(usage: Usage, registry: Registry) -> str:
    """Why a run's component has no successor, and the fix."""
    opening = f"the run was trained with the {usage.kind} {usage.name!r} of the plugin {usage.source}"
    plugin = next((each for each in registry.plugins if each.name == usage.plugin), None)
    if plugin and plugin.status != "ok":
        return f"{opening}, which is {plugin.status}: {plugin.detail}"
    if usage.distribution is None:
        return f"{opening}, a file that the config's plugins no longer have, or that no longer gives it. Put it back."
    fix = f"Install {'=='.join([usage.distribution, *usage.versions[-1:]])}"
    if plugin is None:
        return f"{opening}, which is not installed. {fix}."
    return f"{opening}, and {plugin.version} has none of that name. {fix}, or give it aliases=[{usage.name!r}]."


def _keep_plugins(registry: Registry, run: RunRecord) -> None:
    """A run of trainrig 0.2 tells only which plugins there were. Among defaults, their order decided."""
    for kind in KINDS:
        known = [each for each in registry.entries(kind) if each.plugin.name in run.plugins]
        rivals = [each for each in known if each.component.default and (kind != "strategy" or each.component.launcher)]
        losers = {"optimizer": rivals[:-1], "sampler": rivals[1:], "strategy": rivals[1:]}.get(kind, [])
        for entry in known:
            registry.keep(replace(entry, earlier=None if entry in losers else ()))
