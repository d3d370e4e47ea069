"""Writes down what a `Watch` has seen change, but for caches and whatever else belongs to this process alone."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from types import FunctionType, GeneratorType, MethodType
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from trainrig._state import walk
from trainrig._state.baseline import CONTENTS, Node
from trainrig._state.encoding import Encoder, address
from trainrig._state.hooks import Hook
from trainrig._state.references import reference_to
from trainrig._state.transient import Placeholders, may_guard
from trainrig._state.walk import Kind, kind_of
from trainrig._state.watch import Cause, Holder, Watch, changed_slots, hooks_in

Saved = Mapping[str, Any]
"""`entries` has one for each slot, and `table` the rows that their values refer to."""
HOOK, LAYER = "(hook)", "(layer)"
"""The keys of entries that are no attribute."""
_EMPTY_LAYER = frozenset(vars(torch.nn.Module()))
NOTHING: Saved = {"entries": [], "table": []}


class _Found(NamedTuple):
    holder: Holder
    node: Node
    key: str

    @property
    def place(self) -> tuple[str, str, str]:
        return self.holder.key, self.node.path, self.key

    @property
    def value(self) -> Any:
        return self.node.get(self.key)


def changed_state(watch: Watch, *, is_within_epoch: bool) -> Saved:
    """Its tensors are the objects' own."""
    holders = watch.look("training", at_values=True)
    watch.free_what_was_let_go(holders)
    exempt = watch.exempt()
    stateful = [each for each in holders if each.has_state_dict and id(each.value) not in exempt]
    return _encoded(watch, holders, _to_save(watch, holders, exempt), stateful, is_within_epoch=is_within_epoch)


def changes_by(watch: Watch, cause: Cause) -> Saved:
    """A copy of what has changed since the last look."""
    holders = watch.look(cause, at_values=True)
    found = [x for x in _to_save(watch, holders, watch.exempt()) if watch.changes[x.node, x.key].cause == cause]
    return _encoded(watch, holders, found, copies=True)


def outline(watch: Watch, cause: Cause = "training") -> Saved:
    """A copy of the state, for running a hook again as it runs now. Large values are left to a later state."""
    holders = watch.look(cause, at_values=True)
    found = _to_save(watch, holders, watch.exempt())
    is_foreign = watch.foreign_to(holders) if found else walk.never
    large = [each.place for each in found if walk.is_large(each.value, is_foreign)]
    return {**_encoded(watch, holders, [x for x in found if x.place not in large], copies=True), "large": large}


def _to_save(watch: Watch, holders: Sequence[Holder], exempt: Collection[int]) -> list[_Found]:
    watch.count_named_as_changed(holders)
    _note_views_and_iterators(watch, holders, exempt)
    found: dict[tuple[int, str], _Found] = {}
    for holder in holders if watch.changes else ():
        slots = [slot for slot in changed_slots(watch.baseline(holder)) if id(slot[0].value) not in exempt]
        # What loading a batch fills, once it is large, is a cache. So is whatever says how full that is.
        fetched = [slot for slot in slots if watch.changes[slot].is_by_fetch]
        cache = fetched if any(walk.is_large(node.get(key)) for node, key in fetched) else []
        for node, key in slots:
            if (node, key) not in cache and not watch.is_left_out(holder.label_of(node, key)):
                found.setdefault((id(node.value), key), _Found(holder, node, key))
    return [each for each in found.values() if not (_is_derived(each) or is_registered(each.node, each.key))]


def _note_views_and_iterators(watch: Watch, holders: Sequence[Holder], exempt: Collection[int]) -> None:
    """A tensor may have come to share the model's memory. An iterator or a table is replaced, not filled."""
    memory = None
    for baseline in map(watch.baseline, holders):
        for node in baseline.watched:
            if node.kind is Kind.TENSOR and not (node.is_data or node.changed):
                memory = _memory(watch.landmarks()) if memory is None else memory
                if address(node.value) in memory:
                    watch.note(node, CONTENTS)
            elif node.kind in (Kind.ITERATOR, Kind.TABLE) and node.changed and id(node.value) not in exempt:
                path, _, key = node.path.rpartition(".")
                if (parent := baseline.nodes.get(path)) and parent.has_keys and parent.get(key) is node.value:
                    baseline.drop(node.path)
                    watch.note(parent, key)


def is_registered(node: Node, key: str) -> bool:
    """Whether it is a parameter, a buffer or a submodule here. It may have been an attribute, such as None, before."""
    return any(key in walk.own_dict(node.value).get(table, ()) for table in ("_parameters", "_buffers", "_modules"))


def _is_derived(found: _Found) -> bool:
    """Lightning's or our own patch, or the weight that pruning or `weight_norm` computes for each forward pass."""
    is_patch = type(found.value) is FunctionType and found.value.__module__.startswith(walk.FRAMEWORKS)
    is_patch |= type(found.value) is MethodType and found.key in ("log", "log_dict")
    is_unused = found.key == "_hparams" and not found.value  # Lightning makes it when it is first asked for.
    if is_patch or is_unused or found.key.startswith("__composable_api"):
        return True
    hooks = map(walk.own_dict, walk.own_dict(found.node.value).get("_forward_pre_hooks", {}).values())
    return any(found.key in (each.get("_tensor_name"), each.get("name")) for each in hooks)


def _encoded(
    watch: Watch,
    holders: Sequence[Holder],
    slots: Sequence[_Found],
    stateful: Sequence[Holder] = (),
    *,
    is_within_epoch: bool = False,
    copies: bool = False,
    hooks: Sequence[Hook] | None = None,
) -> Saved:
    if not (slots or stateful or watch.late_hooks or watch.late_layers):
        return NOTHING
    landmarks = watch.landmarks()
    encoder = Encoder(_names(watch, holders, landmarks), _memory(landmarks), Placeholders(watch.folders), copies)
    encoder.hooks = {each.id: each for each in hooks or ()}
    entries: list[dict[str, Any]] = []
    lost: dict[int, list[Any]] = {}
    for index, each in enumerate(slots):
        label, change, before = each.holder.label_of(*each[1:]), watch.changes[each[1:]], len(encoder.lost)
        owner = type(each.node.value if each.node.kind is Kind.OBJECT else each.holder.value)
        encoder.hides_tokens = change.cause in ("setup", "start") and watch.is_as_made(each[1:])
        if each.key == CONTENTS:
            value = encoder.contents(each.value, owner)
        elif watch.is_named(label) and walk.is_stateful(each.value):
            value = "state_dict", encoder.encode(each.value.state_dict(), owner)
        else:
            value = encoder.encode(each.value, owner)
        entries.append(_entry(each.place, label, value, change.cause, watch.is_as_made(each[1:]), change.is_by_fetch))
        lost |= {index: encoder.lost[before:]} if len(encoder.lost) > before else {}
    encoder.hides_tokens = False
    if hooks is None and (kept := _hooks_to_keep(watch, holders, [(slots[x], parts) for x, parts in lost.items()])):
        return _encoded(watch, holders, slots, stateful, is_within_epoch=is_within_epoch, copies=copies, hooks=kept)
    for entry, each in zip(entries, slots, strict=True):
        if type(each.value) is bool and not watch.is_named(entry["label"]):
            entry["guards"] = _guarded_by(watch, each, [slots[index] for index in lost])
    guarded = [place for entry in entries for place in entry.get("guards", ())]
    for index, parts in lost.items():
        entries[index]["unkept"] = _unkept(watch, slots[index], parts, is_within_epoch, slots[index].place in guarded)
    for holder in stateful:
        own = encoder.encode(walk.require_stateful(holder.value, holder.label).state_dict(), type(holder.value))
        entries.append(_entry((holder.key, "", CONTENTS), f"{holder.label}.state_dict()", ("state_dict", own)))
    entries += [_entry(("model.", "", HOOK), "a hook", encoder.encode(each, object)) for each in encoder.hooks.values()]
    return {"entries": [*_layers(watch, holders, encoder), *entries], "table": encoder.table}


def _hooks_to_keep(watch: Watch, holders: Sequence[Holder], lost: list[tuple[_Found, list[Any]]]) -> list[Hook]:
    """Those that training has registered, unless with something lost, whose maker will register them again."""
    looks = {watch.changes[x[1:]].look for x, parts in lost if any(type(each) is not RemovableHandle for each in parts)}
    hooks = hooks_in(holders) if watch.late_hooks else []
    return [each for each in hooks if each.id in watch.late_hooks and watch.late_hooks[each.id] not in looks]


def _layers(watch: Watch, holders: Sequence[Holder], encoder: Encoder) -> Iterator[dict[str, Any]]:
    """Those that training has put in, such as another loss or a teacher. The state dict has their weights."""
    for holder in (each for each in holders if id(each.value) in watch.late_layers):
        layer: Any = holder.value
        if not watch.is_left_out(holder.label):
            own = {key: each for key, each in vars(layer).items() if key not in _EMPTY_LAYER}
            value = "layer", reference_to(type(layer)), encoder.encode(own, type(layer))
            has_weights = any(True for x in layer.modules() for _ in (*x.parameters(False), *x.buffers(False)))
            tensors = {"parameters": list(layer._parameters), "buffers": list(layer._buffers)}
            yield _entry((holder.key, "", LAYER), holder.label, value) | tensors | {"has_weights": has_weights}


def _entry(
    place: object,
    label: str,
    value: Any,
    cause: Cause = "training",
    is_as_made: bool = False,
    is_by_fetch: bool = False,
) -> dict[str, Any]:
    facts = {"cause": cause, "is_as_made": is_as_made, "is_by_fetch": is_by_fetch}
    return {"place": place, "label": label, "value": value, **facts}


def _guarded_by(watch: Watch, flag: _Found, lost: Sequence[_Found]) -> list[Any]:
    """What could not be saved, and changed with the flag: places, and the number of hooks."""
    change, owner = watch.changes[flag[1:]], type(flag.node.value)
    if change.guards is not None:
        return change.guards
    guarded: list[Any] = [
        each.place
        for each in lost
        if watch.changes[each[1:]].look == change.look
        and may_guard(
            owner, flag.key, flag.value, each.node.path_to(each.key), is_same_holder=each.holder is flag.holder
        )
    ]
    if change.look in watch.looks_with_new_hooks and may_guard(owner, flag.key, flag.value, None, is_same_holder=True):
        guarded.append(watch.hooks)
    return guarded


def _unkept(watch: Watch, found: _Found, lost: list[Any], is_within_epoch: bool, is_guarded: bool) -> str | None:
    """What in this value bears on the result, and is not made again by the hooks that a resume runs."""
    change = watch.changes[found[1:]]
    iterators = [each for each in lost if kind_of(type(each)) is Kind.ITERATOR]
    is_open = any(type(each) is not GeneratorType or each.gi_suspended for each in iterators)
    if is_open and change.as_made is None and (change.cause != "epoch" or is_within_epoch):
        return "an iterator that training has advanced"
    is_swapped = change.replaces_function and type(found.value) is FunctionType and not is_guarded
    if is_swapped and change.cause == "training" and change.step < watch.step:
        return "a function that training has made"
    return None


def _names(watch: Watch, holders: Sequence[Holder], landmarks: Mapping[str, object]) -> dict[int, Any]:
    """By id, what another process can find each object by."""
    names: dict[int, Any] = {}
    for holder in reversed(holders):
        names |= {id(x.value): (holder.key, x.path) for x in watch.baseline(holder).nodes.values() if x.has_identity}
    names |= {id(each.value): (each.key, "") for each in holders}
    return names | {id(each): (None, name) for name, each in landmarks.items()}


def _memory(landmarks: Mapping[str, object]) -> dict[Any, Any]:
    tensors = ((name, each) for name, each in landmarks.items() if isinstance(each, torch.Tensor))
    return {at: (None, name) for name, each in tensors if (at := address(each))}
