"""Notes which attributes of a fit's objects have changed since they were built, and what changed them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any, Literal, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset
from torch.utils.hooks import RemovableHandle

from trainrig._state import walk
from trainrig._state.baseline import ABSENT, CONTENTS, Baseline, Node
from trainrig._state.compiled import uncompiled_name
from trainrig._state.hooks import Hook, users_hooks
from trainrig._state.stripped import bare_name
from trainrig._state.walk import ATOMS

Cause = Literal["setup", "load", "start", "epoch", "fetch", "training"]
"""What ran before a look: `setup` while the weights are still the constructor's, the hooks that load a checkpoint,
those that start a fit or an epoch, the loading of a batch, or anything else."""
RUN_AGAIN = ("setup", "load", "start", "epoch")
_LATE = ("epoch", "training")
Slot = tuple[Node, str]
"""An attribute, a dict's entry, or the contents of a container."""
_MOST_PARTS_SEARCHED = 100_000


class Holder(NamedTuple):
    """An object to observe, such as one module, a callback or a data set."""

    key: str
    """What another process knows it by."""
    label: str
    """What users know it by."""
    value: object
    is_data: bool = False
    is_new: bool = False
    """Whether another process would build it with other contents."""
    has_state_dict: bool = False
    """Whether it has one that Lightning does not save."""

    def label_of(self, node: Node, key: str) -> str:
        return (self.label + node.path_to(key).replace("._hparams", ".hparams")).removeprefix(".")


@dataclass(frozen=True, kw_only=True)
class Change:
    """The latest change to one slot."""

    cause: Cause
    look: int
    step: int
    as_made: Baseline | None = None
    """Of a value that a hook has made, for as long as nothing in it has changed."""
    is_by_fetch: bool = False
    replaces_function: bool = False
    is_restored: bool = False
    guards: list[Any] | None = None
    """For a restored flag: what it guarded in the earlier process."""


class Watch:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        """Where tensors go that were saved from any other than the CPU."""
        self.holders: Callable[[], Sequence[Holder]] = list
        self.landmarks: Callable[[], Mapping[str, object]] = dict
        """The parameters, the optimizers and such. They are saved elsewhere, and attributes may refer to them."""
        self.exempt: Callable[[], Collection[int]] = tuple
        """The ids of what finds its place by other means, as a stream's parts do."""
        self.patterns: Sequence[str] = ()
        """Names to save whole, and with `!`, names to leave out."""
        self.folders: Mapping[str, str] = {}
        """Paths into these follow them when they move."""
        self.step = 0
        """The boundaries that training has passed in this process."""
        self.changes: dict[Slot, Change] = {}
        self.hooks = 0
        """How many the user's code has registered on the model."""
        self.looks_with_new_hooks: set[int] = set()
        self.late_hooks: dict[int, int] = {}
        """By its id, the look that found each hook which is younger than the start of training."""
        self.restored_hooks: list[RemovableHandle] = []
        self.late_layers: set[int] = set()
        """The ids of the modules that training has put into the model."""
        self._baselines: dict[int, Baseline] = {}
        self._kept: set[int] = set()
        self._looks = self._hooks_ever = 0
        self._has_let_go = False

    def look(self, cause: Cause, *, at_values: bool = False, within: Sequence[object] = ()) -> Sequence[Holder]:
        """Note what has changed since the last look. Arrays' values and long lists are read only if asked for,
        everywhere or `within` some holders.
        """
        holders, is_any_new = self.holders(), False
        read = {id(node.value) for x in within if id(x) in self._baselines for node in self._baselines[id(x)].watched}
        self._looks += 1
        for holder in holders:
            baseline = self._baselines.get(id(holder.value))
            is_any_new |= baseline is None
            for node in baseline.watched if baseline else ():
                for key, before in node.look(at_values=at_values or id(node.value) in read).items():
                    self.note(node, key, cause, before)
        if is_any_new:
            self._add(holders, cause)
        if self._hooks_ever != RemovableHandle.next_id:
            hooks = hooks_in(holders)
            if new := [each.id for each in hooks if each.id >= self._hooks_ever]:
                self.looks_with_new_hooks.add(self._looks)
                self.late_hooks |= dict.fromkeys(new if cause in _LATE else (), self._looks)
            self._hooks_ever, self.hooks = RemovableHandle.next_id, len(hooks)
        return holders

    def note(self, node: Node, key: str, cause: Cause = "training", before: Any = ABSENT) -> None:
        earlier = self.changes.get((node, key))
        self._has_let_go |= earlier is None and before is not ABSENT and type(before) not in ATOMS
        node.changed.add(key)
        self.changes[node, key] = Change(
            cause=cause,
            look=self._looks,
            step=self.step,
            as_made=self.baseline_of_value(node.get(key)) if cause in RUN_AGAIN else None,
            is_by_fetch=(cause == "fetch" and node.is_data) or bool(earlier and earlier.is_by_fetch),
            replaces_function=earlier.replaces_function if earlier else callable(before),
        )

    def baseline(self, holder: Holder) -> Baseline:
        return self._baselines[id(holder.value)]

    def baseline_of_value(self, value: Any) -> Baseline:
        def is_foreign(part: Any) -> bool:
            return id(part) in self._baselines or type(part) is torch.nn.Parameter

        return Baseline([value], is_foreign, is_data=False)

    def is_as_made(self, slot: Slot) -> bool:
        change = self.changes[slot]
        if change.as_made and any(node.look(at_values=True) for node in change.as_made.watched):
            change = self.changes[slot] = replace(change, as_made=None)
        return change.as_made is not None

    def foreign_to(self, holders: Sequence[Holder]) -> Callable[[Any], bool]:
        """Tells the objects at which the walk through any one holder stops."""
        others = {id(each.value) for each in holders} | set(map(id, self.landmarks().values()))
        return lambda part: id(part) in others

    def count_data_as_built(self, *, with_large_values: bool) -> None:
        """Forgets that the latest hooks made data sets and set flags beside them, as a new process does so again."""
        holders, is_foreign = self.holders(), None
        for baseline in map(self.baseline, holders):
            if not (made := [slot for slot in changed_slots(baseline) if self.changes[slot].look == self._looks]):
                continue
            is_foreign = is_foreign or self.foreign_to(holders)
            data = [(node, key) for node, key in made if _is_data(node.get(key), is_foreign, with_large_values)]
            flags = [(node, key) for node, key in made if data and type(node.get(key)) is bool]
            for node, key in (*data, *flags):
                self.count_as_built(baseline, node, key, is_foreign)

    def count_as_built(self, baseline: Baseline, node: Node, key: str, is_foreign: Callable[[Any], bool]) -> None:
        node.changed.discard(key)
        self.changes.pop((node, key), None)
        if path := node.path_to(key):
            baseline.add(path, node.get(key), is_foreign, is_data=node.is_data)

    def forget_all_but(self, kept: Collection[object]) -> None:
        """Between fits, so that their objects can be freed. Those that are kept may become holders again later."""
        self._kept = set(map(id, kept))
        self._keep(self._kept)
        self.holders, self.landmarks, self.exempt = list, dict, tuple

    def free_what_was_let_go(self, holders: Sequence[Holder]) -> None:
        """A baseline would otherwise keep the memory of what the user's code has replaced."""
        if not self._has_let_go:
            return
        self._has_let_go, is_foreign = False, self.foreign_to(holders)
        for holder in (each for each in holders if not each.is_data):

            def skips(part: Any, own: object = holder.value) -> bool:
                return part is not own and (is_foreign(part) or issubclass(type(part), Dataset))

            parts = walk.parts([holder.value, walk.own_dict(holder.value)], skips)  # The walk enters no logger.
            if len(alive := list(islice(parts, _MOST_PARTS_SEARCHED))) < _MOST_PARTS_SEARCHED:
                self.baseline(holder).drop_all_but(set(map(id, alive)))
        self._keep(self._baselines)

    # `checkpoint.attributes`.

    def is_named(self, label: str) -> bool:
        return any(fnmatchcase(label, each) for each in self.patterns)

    def is_left_out(self, label: str) -> bool:
        names = [each[1:] for each in self.patterns if each.startswith("!")]
        return any(fnmatchcase(label, each + end) for each in names for end in ("", ".*", "[[]*"))

    def count_named_as_changed(self, holders: Sequence[Holder]) -> None:
        for holder, node, key in self._attributes(holders) if any(x[:1] != "!" for x in self.patterns) else ():
            if self.is_named(holder.label_of(node, key)) and node.path in self.baseline(holder).nodes:
                self.baseline(holder).drop(node.path_to(key))
                if key not in node.changed:
                    self.note(node, key)

    def unmatched_patterns(self) -> list[tuple[str, list[str]]]:
        """Each with the names that it could have meant."""
        found = self._attributes(self.holders() if self.patterns else ())
        names = [holder.label_of(node, key) for holder, node, key in found]
        return [(x, names) for x in self.patterns if not any(fnmatchcase(name, x.removeprefix("!")) for name in names)]

    def _attributes(self, holders: Sequence[Holder]) -> list[tuple[Holder, Node, str]]:
        nodes = [(holder, node) for holder in holders for node in self.baseline(holder).watched if node.has_keys]
        return [(holder, node, key) for holder, node in nodes for key in node.entries() if key not in node.ignored]

    def _add(self, holders: Sequence[Holder], cause: Cause) -> None:
        self._keep(self._kept | {id(each.value) for each in holders})
        is_foreign = self.foreign_to(holders)
        # Modules often share one config, which need not be looked at once for each.
        of_modules = [each for each in self._baselines.values() if isinstance(each.holder, torch.nn.Module)]
        taken = {id(node.value) for each in of_modules for node in each.nodes.values()}
        for holder in (each for each in holders if id(each.value) not in self._baselines):
            is_module = isinstance(holder.value, torch.nn.Module)
            is_new = holder.is_new or (is_module and cause in _LATE)
            self.late_layers |= {id(holder.value)} if is_new and is_module else set()

            def skips(part: Any, is_new: bool = is_new, taken: Collection[int] = taken if is_module else ()) -> bool:
                return is_new or is_foreign(part) or id(part) in taken

            baseline = self._baselines[id(holder.value)] = Baseline(holder.value, skips, is_data=holder.is_data)
            taken.update(id(node.value) for node in baseline.nodes.values() if is_module)
            root = baseline.nodes[""]
            for key in (root.entries().keys() - root.ignored if root.has_keys else [CONTENTS]) if is_new else ():
                self.note(root, key)

    def _keep(self, ids: Collection[int]) -> None:
        self._baselines = {key: each for key, each in self._baselines.items() if key in ids}
        self.late_layers &= self._baselines.keys()
        self.changes = {slot: self.changes[slot] for each in self._baselines.values() for slot in changed_slots(each)}


def changed_slots(baseline: Baseline) -> Iterator[Slot]:
    return ((node, key) for node in baseline.watched if node.changed for key in node.changed_keys())


def hooks_in(holders: Sequence[Holder]) -> list[Hook]:
    return list(users_hooks(each.value for each in holders if isinstance(each.value, torch.nn.Module)))


def holders_of_modules(root: object, key: str, label: str) -> list[Holder]:
    """One for each, by its name without the wrappers of `torch.compile`. Anything else is one holder."""
    if not isinstance(root, torch.nn.Module):
        return [] if root is None else [Holder(key, label, root)]
    found = [(uncompiled_name(path), each) for path, each in root.named_modules() if "_orig_mod" not in each._modules]
    return [Holder(f"{key}.{path}", f"{label}.{path}".strip("."), each) for path, each in found]


def tensors_of(model: torch.nn.Module, key: str) -> dict[str, object]:
    """As landmarks, by names that pruning and compiling do not change."""
    return {bare_name(name): each for name, each in (*model.named_parameters(key), *model.named_buffers(key))}


def _is_data(value: Any, is_foreign: Callable[[Any], bool], with_large_values: bool) -> bool:
    def is_of_data(part: Any) -> bool:
        return issubclass(type(part), Dataset | DataLoader)

    held = islice(walk.parts(value, lambda part: is_foreign(part) and not is_of_data(part)), 200)
    return any(map(is_of_data, held)) or (with_large_values and walk.is_large(value, is_foreign))
