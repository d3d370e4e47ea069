"""The config as it is shown and stored: plain data, with no keys, tokens or live objects."""

import copy
import io
from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

from trainrig._base.errors import dotted
from trainrig._base.secrets import is_private
from trainrig._config.secrets import placeholders
from trainrig._config.tree import KeyPath, Live, Node
from trainrig._config.yaml_reader import scalar

LIVE, SETTINGS = "live_object", "settings"


def recorded(tree: Node, start: KeyPath = ()) -> Any:
    """Plain data in which each secret and withheld value has become an `${env:NAME}` that can supply it again."""
    hidden = placeholders(tree, start)

    def plain(node: Node, path: KeyPath) -> Any:
        if isinstance(node.value, dict):
            return {key: plain(child, (*path, key)) for key, child in node.value.items()}
        if isinstance(node.value, list):
            return [plain(child, (*path, index)) for index, child in enumerate(node.value)]
        if isinstance(node.value, Live):
            # The config's secrets are known only by now.
            settings = {key: each for key, each in node.value.settings.items() if not is_private(str(each))}
            return {LIVE: node.value.label} | ({SETTINGS: copy.deepcopy(settings)} if settings else {})
        return hidden.get(path, node.value)

    return plain(tree, start)


def live_keys(tree: Node) -> list[str]:
    return [dotted(path).removesuffix(".name") for path, node in tree.walk() if isinstance(node.value, Live)]


def flattened(value: Any, path: KeyPath = ()) -> dict[str, Any]:
    """Each leaf under its dotted key."""
    if isinstance(value, Mapping) and value:
        items = list(value.items())
    elif isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        items = list(enumerate(value))
    else:
        return {dotted(path): value}
    return {key: leaf for name, item in items for key, leaf in flattened(item, (*path, name)).items()}


class _Representer(SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> Any:
        is_plain = data.isprintable() and isinstance(scalar(data), str)
        return self.represent_scalar("tag:yaml.org,2002:str", data, None if is_plain else '"')


_Representer.add_representer(str, _Representer.represent_str)


def as_yaml(data: Any) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.default_flow_style, yaml.allow_unicode, yaml.width = False, True, 4096
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.indent(sequence=4, offset=2)
    text = io.StringIO()
    yaml.dump(data, text)
    return text.getvalue()
