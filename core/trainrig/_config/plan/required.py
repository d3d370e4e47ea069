"""`required_plugins`: those without which a config must not run."""

import re
from collections.abc import Iterator

from trainrig._base.errors import suggest
from trainrig._config.tree import Node
from trainrig._registry.catalogue import PROVIDERS, install_command
from trainrig._registry.registry import Registry


def unmet_requirements(listing: list[Node], registry: Registry) -> Iterator[str]:
    for node in listing:
        if isinstance(node.value, str) and (problem := _unmet(node.value, registry)):
            yield node.origin.problem(problem)


def _unmet(requirement: str, registry: Registry) -> str | None:
    from packaging.specifiers import InvalidSpecifier, SpecifierSet
    from packaging.version import InvalidVersion

    malformed = f"should be a plugin's name, with or without versions, such as team>=1.2. It is {requirement!r}."
    if not (match := re.fullmatch(r"(\w[\w.-]*)(.*)", requirement.strip())):
        return malformed
    try:
        name, wanted = match[1], SpecifierSet(match[2])
    except InvalidSpecifier:
        return malformed
    found = [each for each in registry.plugins if _plain(name) in map(_plain, each.names)]
    if not found and (ours := _plain(name).removeprefix("trainrig_")) in PROVIDERS.values():
        return f"the plugin {name} is not installed: {install_command(ours)}"
    if not found:
        hint = suggest(name, [each.name for each in registry.plugins])
        return f"the plugin {name} is not installed. Install {name}{wanted}, or mend the name. {hint}"
    for plugin in found:
        if plugin.status != "ok":
            return f"the plugin {plugin.name} is {plugin.status}: {plugin.detail}"
        if wanted and plugin.version is None:
            return f"the plugin {name} is a file of this config, and has no version. Write {name} alone."
        try:
            fits = not wanted or wanted.contains(plugin.version or "", prereleases=True)
        except InvalidVersion:
            fits = False
        if not fits:
            return f"the plugin {name} has the version {plugin.version}. Install {plugin.distribution}{wanted}."
    return None


def _plain(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()
