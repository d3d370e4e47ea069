"""Puts saved attributes back, in place wherever others may refer to them."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from trainrig._state import hooks, walk
from trainrig._state.baseline import ABSENT, CONTENTS, Node
from trainrig._state.encoding import Decoder
from trainrig._state.grown import Growth
from trainrig._state.references import Missing
from trainrig._state.saving import HOOK, LAYER, Saved, is_registered
from trainrig._state.transient import Placeholders, is_deadline
from trainrig._state.walk import ATOMS
from trainrig._state.watch import RUN_AGAIN, Change, Watch, hooks_in

Entry = Mapping[str, Any]
Takes = Callable[[Entry], bool]


def takes_all(entry: Entry) -> bool:
    return True


@dataclass(frozen=True, kw_only=True)
class Rules:
    """How the process that restores differs from the one that saved."""

    has_new_settings: bool = False
    """Then the numbers that its own hooks have derived win."""
    lengths: Sequence[tuple[int, int]] = ()
    """The steps and the epochs before and now, where they differ."""
    is_older: bool = False
    """Whether the state is from before this process's hooks, so that whatever they have set stays."""
    is_trusted: bool = True
    """Whether it may name classes and functions, and hold pickles."""
    growth: Growth | None = None
    """Has the weights of the layers that training has put in. Without it, those that have any stay out."""


def restore(watch: Watch, saved: Saved, rules: Rules, takes: Takes = takes_all) -> None:
    if entries := list(filter(takes, saved["entries"])):
        layers, entries = ([x for x in entries if (x["place"][2] == LAYER) is wanted] for wanted in (True, False))
        for entry in layers:
            _Restorer(watch, saved["table"], rules).put_layer_back(entry)
        if any(each["place"][2] == HOOK for each in entries):
            while watch.restored_hooks:  # They are from an earlier state, and refer to its objects.
                watch.restored_hooks.pop().remove()
        restorer = _Restorer(watch, saved["table"], rules)
        # Hooks refer to attributes, and flags depend on hooks.
        for entry in sorted(entries, key=lambda each: (bool(each.get("guards")), each["place"][2] == HOOK)):
            restorer.put_back(entry)
        watch.look("training")


def restore_outline(watch: Watch, outline: Saved, later: Saved, rules: Rules, takes: Takes = takes_all) -> None:
    """`later` has the values that were too large for it."""
    large = set(outline.get("large", ()))
    restore(watch, later, rules, lambda entry: entry["place"] in large and takes(entry))
    restore(watch, outline, rules, takes)


def holders_restored_by(watch: Watch, entries: Iterable[Entry]) -> set[str]:
    """Their keys. What several hold, as a model and a sampler may a generator, is saved under the first alone."""
    places = [each["place"] for each in entries]
    baselines = {each.key: watch.baseline(each) for each in watch.holders()}
    nodes = [baselines[key].nodes.get(path) for key, path, _ in places if key in baselines]
    values = {id(each.value) for each in nodes if each}
    sharing = {key for key, each in baselines.items() if any(id(node.value) in values for node in each.watched)}
    return sharing | {each[0] for each in places}


class _Restorer:
    def __init__(self, watch: Watch, table: list[Any], rules: Rules) -> None:
        self._watch, self._rules = watch, rules
        self._holders, self._landmarks = watch.look("start"), watch.landmarks()
        watch.count_named_as_changed(self._holders)
        self._baselines = {each.key: watch.baseline(each) for each in self._holders}
        known = {id(node.value) for each in self._baselines.values() for node in each.nodes.values()}
        known |= set(map(id, self._landmarks.values()))
        texts = Placeholders(watch.folders)
        self._decoder = Decoder(table, self._find, known, texts, watch.device, is_trusted=rules.is_trusted)
        self._decoder.register = self._register
        self._unmatched_hooks = hooks_in(self._holders) if watch.hooks else []

    def put_layer_back(self, entry: Entry) -> None:
        parent, _, name = entry["place"][0].rpartition(".")
        holder, growth = self._node_at(parent if "." in parent else f"{parent}.", ""), self._rules.growth
        if holder is None or (entry.get("has_weights") and not (growth and growth.has_weights_for(entry["label"]))):
            return
        children = (of_parent := walk.own_dict(holder.value))["_modules"]
        before = dict(children)
        try:
            layer = children[name] = self._decoder.empty_layer(entry["value"][1], children.get(name))
            if layer is not before.get(name):
                layer._parameters.update(dict.fromkeys(entry.get("parameters", ())))
                layer._buffers.update(dict.fromkeys(entry.get("buffers", ())))
                if growth and entry.get("has_weights"):  # Its attributes may refer to them, as an LSTM's do.
                    growth.make_room()
                    self._landmarks = self._watch.landmarks()
                vars(layer).update(self._decoder.decode(entry["value"][2]))
                of_parent.pop(name, None)  # The None that stood for it.
        except Missing:  # Its class is local to a function, so only that code can make it.
            children.clear()
            children.update(before)
        self._watch.look("training")

    def _register(self, hook: hooks.Hook, options: dict[str, bool], present: Any) -> Any:
        """Registers a saved hook, unless the start hooks of this process have registered the same one."""
        for index, each in enumerate(self._unmatched_hooks):
            if each.target is hook.target and each.table == hook.table and hooks.is_alike(each.function, hook.function):
                del self._unmatched_hooks[index]
                return present
        self._watch.restored_hooks.append(handle := hooks.register(*hook[1:], options))
        return handle

    def put_back(self, entry: Entry) -> None:
        if entry["place"][2] == HOOK:
            with suppress(Missing):  # Then its flag stays behind, and the user's code registers it again.
                self._decoder.decode(entry["value"])
            return
        node, key, rules = self._node_at(*entry["place"][:2]), entry["place"][2], self._rules
        if node is None or self._watch.is_left_out(entry["label"]) or is_registered(node, key):
            return
        if not all(map(self._is_here, entry.get("guards", ()))):  # The flag would keep that from being made again.
            return
        present, saved, is_set_here = node.get(key), entry["value"], self._is_set_here(node, key)
        if is_set_here and (rules.is_older or self._has_last_word(node, key, entry)):
            return
        decoder = self._decoder
        decoder.keeps_number = lambda old, new: entry["cause"] in ("setup", "start") and _follows(old, new, rules)
        try:
            if decoder.tag_of(saved) == "state_dict":
                return decoder.load_into(present, saved[1], entry["label"])
            if key == CONTENTS:
                decoder.fill(present, saved)
            else:
                in_place = (is_set_here and entry["cause"] in RUN_AGAIN) or self._watch.is_named(entry["label"])
                node.set(key, decoder.decode(saved, present, in_place=in_place))
        except Missing:  # Such as an open file. The code that made it makes it again.
            return
        node.count_as_seen(key)
        self._watch.changes[node, key] = Change(
            cause=entry["cause"],
            look=self._watch.changes[node, key].look if is_set_here else 0,
            step=self._watch.step,
            as_made=self._watch.baseline_of_value(node.get(key)) if entry["is_as_made"] else None,
            is_by_fetch=entry["is_by_fetch"],
            is_restored=not (is_set_here and node.get(key) is present),
            guards=entry.get("guards"),
        )

    def _has_last_word(self, node: Node, key: str, entry: Entry) -> bool:
        """Whether what this process's hooks have made stays, since it is the same thing made for this process."""
        present, cause, saved, rules = node.get(key), entry["cause"], entry["value"], self._rules
        if self._decoder.tag_of(saved) in ("clock", "moment"):
            return present is not None
        if not entry["is_as_made"] or cause == "epoch" or present is ABSENT:
            return False
        if "load" in (cause, (cause_here := self._watch.changes[node, key].cause)):
            return cause_here == "load" and self._watch.is_as_made((node, key))
        if isinstance(present, os.PathLike) or (type(present) is str and os.path.isabs(present)):
            return True
        if type(present) in ATOMS:
            return cause == "setup" or rules.has_new_settings or (is_deadline(present) and is_deadline(saved))
        is_resized = bool(rules.lengths) and self._decoder.length_of(saved) not in (None, walk.length_of(present))
        return is_resized or (cause == "setup" and rules.has_new_settings)

    def _node_at(self, holder: str, path: str) -> Node | None:
        if (baseline := self._baselines.get(holder)) is None:
            return None
        root, key = baseline.nodes[""], re.split(r"[.\[]", f"{path}.")[1]
        if path not in baseline.nodes and key and self._is_set_here(root, key):  # A large value that `setup` has made.
            self._watch.count_as_built(baseline, root, key, self._watch.foreign_to(self._holders))
        return baseline.nodes.get(path)

    def _find(self, name: Any) -> Any:
        node = name[0] and self._node_at(*name)
        if (found := node.value if node else self._landmarks.get(name[1]) if name[0] is None else None) is None:
            raise Missing
        return found

    def _is_set_here(self, node: Node, key: str) -> bool:
        return (change := self._watch.changes.get((node, key))) is not None and not change.is_restored

    def _is_here(self, guarded: Any) -> bool:
        if isinstance(guarded, int):
            return len(hooks_in(self._holders)) >= guarded
        return bool((node := self._node_at(*guarded[:2])) and self._is_set_here(node, guarded[2]))


def _follows(old: Any, new: Any, rules: Rules) -> bool:
    """Whether a number that a hook has derived again differs from the saved one just as the fit's length does."""
    if type(old) not in (int, float) or type(new) not in (int, float) or not (old > 0 < new != old):
        return False
    for before, now in rules.lengths:
        ratio = now / before
        is_share = (new > old) == (ratio > 1) and abs(new - old * ratio) <= (ratio + 1 if new % 1 == 0 else new / 1e6)
        is_rate = math.isclose(new * ratio, old, rel_tol=1e-6)
        is_decay = math.isclose(math.log(new) * ratio, math.log(old), rel_tol=1e-6)
        if is_share or is_rate or is_decay or new - old == now - before:
            return True
    return False
