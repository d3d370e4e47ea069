"""Whether two slots that are written differently give the same component with the same options."""

from typing import Any

from pydantic import BaseModel

from trainrig._config.validate import without_null_options
from trainrig._registry.component import KEEP_VARIABLES
from trainrig._registry.kinds import kind_for_slot
from trainrig._registry.registry import Entry, Registry
from trainrig._registry.usage import with_defaults


def is_same_slot(kind: str, old: Any, new: Any, registry: Registry) -> bool:
    """Both are in the long form, as plain data. The registry has kept the components of the run that has `old`."""
    if (of := kind_for_slot(kind)) is None or not (isinstance(old, dict) and isinstance(new, dict)):
        return False
    before, now = (_meant(of.name, each, registry) for each in (old, new))
    if len(now) != 1 or now[0] not in before:
        return False
    try:
        return bool(_options(now[0], old.get("args") or {}) == _options(now[0], new.get("args") or {}))
    except ValueError:  # A placeholder has no type, or the plugin no longer takes what the run had.
        return False


def _meant(kind: str, slot: dict[str, Any], registry: Registry) -> list[Entry]:
    if isinstance(name := slot.get("name"), str):
        return registry.matching(kind, name)
    is_default = kind == "optimizer" and not (name or slot.get("ref"))
    return registry.best_defaults(kind) if is_default else []


def _options(entry: Entry, args: dict[str, Any]) -> BaseModel | dict[str, Any]:
    model, kept = entry.component.options, entry.kept_defaults
    if model is None:
        return kept | {key: value for key, value in args.items() if value is not None}
    # An option that the plugin has dropped does not count, if the run had it at its default.
    args = {key: x for key, x in args.items() if key in model.model_fields or key not in kept or kept[key] != x}
    return model.model_validate(with_defaults(without_null_options(args, model), model, kept), context=KEEP_VARIABLES)
