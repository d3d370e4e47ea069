"""Turns objects into plain values and tensors, which load with `weights_only=True`, and back.

An atom stands for itself. Anything else is a tuple of a tag and its details. Whatever could be shared or changed in
place is a row of a table, and `("row", index)` refers to it.

Each tag that `Encoder` writes has its case in `Decoder`, and is part of the checkpoints' format. The decoder also gets
`present`, the value that the resuming process has in the same place, which it may fill so that references to it hold.
"""

import ast
import gc
import io
import itertools
import pickle
import sys
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Container, Mapping
from datetime import datetime
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from trainrig._base.errors import ConfigError
from trainrig._base.secrets import hide_secrets
from trainrig._state import walk
from trainrig._state.baseline import ABSENT
from trainrig._state.digest import digest
from trainrig._state.generators import new_generator, plain_state, set_plain_state, type_of_generator
from trainrig._state.hooks import Hook
from trainrig._state.references import Missing, code_at, looked_up, place_of_code, reference_to
from trainrig._state.transient import CLOCKS, Placeholders, clock_of, looks_like_token
from trainrig._state.walk import ATOMS, Kind, kind_of, per_class

LOST = ("lost",)
"""For what cannot be saved, such as an open file, a lock or a lambda."""
_NUMBERS = frozenset({type(None), bool, int, float})
_FEWEST_STACKED = 8


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, set_apart: Callable[[Any], int | None]) -> None:
        super().__init__(file, protocol=4)
        self._set_apart = set_apart

    def persistent_id(self, part: Any) -> int | None:
        return self._set_apart(part)

    def reducer_override(self, value: Any) -> Any:
        """From Python 3.14 on, a counter does not pickle. Its text still has its place and its step."""
        if type(value) is not itertools.count or sys.version_info < (3, 14):
            return NotImplemented
        return itertools.count, ast.literal_eval(repr(value).removeprefix("count")[:-1] + ",)")


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, part_at: Callable[[int], Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._part_at = part_at

    def persistent_load(self, place: int) -> Any:
        return self._part_at(place)


class Encoder:
    def __init__(self, names: Mapping[int, Any], memory: Mapping[Any, Any], texts: Placeholders, copies: bool) -> None:
        """`names` has, by id, the objects that another process can find. `memory` has the model's tensors."""
        self._names, self._memory, self._texts, self._copies = names, memory, texts, copies
        self.table: list[Any] = []
        self._rows: dict[int, tuple[int, Any]] = {}
        self.lost: list[Any] = []
        """Each object that could not be saved."""
        self.hooks: Mapping[int, Hook] = {}
        """By id, those that are saved. Their handles stand for them."""
        self.hides_tokens = False
        """For a value that a hook makes again: whether to leave out any text that could be a credential."""

    def encode(self, value: Any, owner: type) -> Any:
        """`owner` is the class of the object that holds it."""
        cls = type(value)
        if cls is str:
            return self._text(value)
        if cls is int and value in self._names:
            return "id", self._names[value]
        if cls in (int, float) and (clock := clock_of(value, owner)):
            return "clock", clock, CLOCKS[clock]() - value
        if cls in ATOMS:
            return value
        if value is ABSENT:
            return ("absent",)
        if cls is RemovableHandle and value.id in self.hooks:
            value = self.hooks[value.id]
        if id(value) in self._names:
            return "known", self._names[id(value)]
        if id(value) not in self._rows:
            self._rows[id(value)] = len(self.table), value  # It is kept, so that its id stays its own.
            self.table.append(None)
            self.table[self._rows[id(value)][0]] = self.contents(value, owner)
        return "row", self._rows[id(value)][0]

    def contents(self, value: Any, owner: type) -> Any:
        cls, kind = type(value), kind_of(type(value))
        if cls is Hook:
            target, function = self.encode(value.target, owner), self.encode(value.function, owner)
            return "hook", target, value.table, function, value.options
        if kind in (Kind.LIST, Kind.DICT, Kind.TUPLE):
            setting: Any = value.default_factory if isinstance(value, defaultdict) else None
            setting = value.maxlen if isinstance(value, deque) else setting
            fields = self._fields(value, walk.own_dict(value))
            items = self._items(walk.items(value), owner, may_stack=kind is not Kind.DICT)
            return "container", reference_to(cls), items, self.encode(setting, owner), fields
        if kind is Kind.OBJECT and walk.is_client(value):
            return self._lose(value)
        if kind is Kind.OBJECT and not _pickles_itself(cls):
            return "object", reference_to(cls), self._fields(value, walk.attributes(value))
        if kind is Kind.TENSOR and cls in (torch.Tensor, torch.nn.Parameter):
            return self._tensor(value)
        if (cls is np.ndarray or issubclass(cls, np.generic)) and value.dtype.kind in "biufcSUmM" and value.itemsize:
            data = _packed(value.tobytes())
            return "array", value.dtype.str, value.shape if kind is Kind.ARRAY else None, data, value.base is not None
        if kind is Kind.GENERATOR:
            return "generator", type_of_generator(value), plain_state(value)
        if kind is Kind.OF_THE_RUN or issubclass(cls, np.memmap) or hasattr(cls, "to_local"):
            return self._lose(value)
        return self._other(value, owner)

    def _other(self, value: Any, owner: type) -> Any:
        cls = type(value)
        if cls is MethodType:
            return "method", self.encode(value.__self__, owner), value.__name__
        if cls is partial:
            return "partial", self.encode([value.func, value.args, value.keywords], owner)
        if cls is weakref.ref and (target := value()) is not None:
            return "weakref", self.encode(target, owner)
        if cls is CellType:
            return "cell", self.encode(next(iter(gc.get_referents(value)), ABSENT), owner)
        if cls is bytes and len(value) < 10_000 and self._text(text := value.decode("latin-1")) != text:
            return "bytes", self._text(text)
        if cls is FunctionType and not reference_to(value)[0]:
            return self._nested_function(value, owner)
        if cls is torch.device:
            return "device", value.type == "cpu"
        if cls is datetime and clock_of(value.timestamp(), owner):
            return "moment", time.time() - value.timestamp(), self.encode(value.tzinfo, owner)
        if cls in (FunctionType, BuiltinFunctionType, ModuleType) or issubclass(cls, type):
            return ("global", found) if (found := reference_to(value))[0] else self._pickled(value, owner)
        if issubclass(cls, Enum) and reference_to(cls)[0] and value.name in cls.__members__:  # No union of flags.
            return "global", (cls.__module__, f"{cls.__qualname__}.{value.name}")
        return self._pickled(value, owner)

    def _nested_function(self, function: FunctionType, owner: type) -> Any:
        """The user's own, and the one that a scheduler puts on its optimizer."""
        module = str(function.__globals__.get("__name__"))
        is_users = not (walk.is_library(module) or module.startswith(walk.FRAMEWORKS))
        if not (is_users or module.startswith("torch.optim")) or (place := place_of_code(function)) is None:
            return self._lose(function)
        parts = [function.__defaults__, function.__closure__, function.__kwdefaults__, vars(function)]
        return "function", place, self.encode(parts, owner)

    def _text(self, text: str) -> Any:
        pieces = self._texts.split(text)
        if any(hide_secrets(x) != x or (self.hides_tokens and looks_like_token(x)) for x in pieces[::2]):
            return self._lose(text)
        return text if len(pieces) == 1 else ("text", pieces)

    def _items(self, items: list[Any], owner: type, *, may_stack: bool) -> Any:
        classes = set(map(type, items))
        if len(items) > 1000 and classes <= _NUMBERS:
            return items
        # A file has an entry for each tensor, so a list of every step's loss would be slow to write.
        if may_stack and len(items) >= _FEWEST_STACKED and classes == {torch.Tensor} and self._can_stack(items):
            return "stacked", self._tensor(torch.stack([each.detach() for each in items]))
        return [self.encode(each, owner) for each in items]

    def _can_stack(self, tensors: list[torch.Tensor]) -> bool:
        """Small ones of one form, of which only the values matter: none is trained, repeated or held elsewhere."""
        forms = {(each.layout, each.dtype, each.device, each.is_nested or each.shape) for each in tensors}
        if len(forms) > 1 or tensors[0].layout != torch.strided or walk.bytes_in(tensors[0]) >= 2**14:
            return False
        return len(set(map(id, tensors))) == len(tensors) and not any(
            id(x) in self._names or address(x) in self._memory or (x.requires_grad and x.is_leaf) for x in tensors
        )

    def _fields(self, thing: Any, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.encode(each, type(thing)) for name, each in fields.items()}

    def _tensor(self, tensor: torch.Tensor) -> Any:
        if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
            return self._lose(tensor)
        traits = type(tensor) is torch.nn.Parameter, tensor.requires_grad and tensor.is_leaf
        if name := self._memory.get(address(tensor)):
            return "view", name, *traits
        values, gradient = tensor.detach(), tensor.grad if traits[1] else None
        more = tensor._base is not None, None if gradient is None else self._tensor(gradient)
        return "tensor", values.clone() if self._copies else values, tensor.is_cpu, *traits, *more

    def _pickled(self, value: Any, owner: type) -> Any:
        """What only its own class can take apart. Texts, tensors and known objects within it are kept as elsewhere."""
        buffer, inner = io.BytesIO(), []

        def set_apart(part: Any) -> int | None:
            is_named = id(part) in self._names or kind_of(type(part)) is Kind.OF_THE_RUN
            is_text = type(part) is str and self._text(part) != part
            if part is value or not (is_named or is_text or type(part) in (torch.Tensor, torch.nn.Parameter)):
                return None
            inner.append(self.encode(part, owner))
            return len(inner) - 1

        try:
            _Pickler(buffer, set_apart).dump(value)
        except Exception:  # Each class refuses in its own way, and the caller is told by `lost`.
            return self._lose(value)
        return "pickle", _packed(buffer.getvalue()), inner

    def _lose(self, value: Any) -> Any:
        self.lost.append(value)
        return LOST


class Decoder:
    def __init__(
        self,
        table: list[Any],
        find: Callable[[Any], Any],
        known: Container[int],
        texts: Placeholders,
        device: torch.device,
        *,
        is_trusted: bool,
    ) -> None:
        """`find` gives the object that the encoder had a name for. Only a trusted table may name classes."""
        self._table, self._find, self._known, self._texts, self._device = table, find, known, texts, device
        self._is_trusted = is_trusted
        self._made: dict[int, Any] = {}
        self._filled: set[int] = set()
        self.register: Callable[[Hook, dict[str, bool], Any], Any] = lambda hook, options, present: present
        self.keeps_number: Callable[[Any, Any], bool] = lambda saved, present: False

    def decode(self, saved: Any, present: Any = ABSENT, *, in_place: bool = False) -> Any:
        """`present` is what this process has in that place. It stands in for what is lost, and may be filled."""
        if type(saved) is not tuple:
            return present if in_place and self.keeps_number(saved, present) else saved
        match saved:
            case ("row", index):
                if index not in self._made:
                    is_free = in_place and id(present) not in self._filled and id(present) not in self._known
                    try:
                        self._made[index] = self._contents(self._table[index], present, is_free, index)
                    except Missing:
                        self._made.pop(index, None)
                        raise
                return self._made[index]
            case ("known", name):
                return self._find(name)
            case ("id", name):
                return id(self._find(name))
            case ("clock", clock, age):
                return CLOCKS[clock]() - age
            case ("text", pieces) if (text := self._texts.join(pieces)) is not None:
                return text
            case ("absent",):
                return ABSENT
        return self._stand_in(present)

    def fill(self, present: Any, saved: Any) -> None:
        """Give a container, an array or a generator the saved contents, since others may refer to it."""
        if (made := self._contents(saved, present, True, None)) is present:
            return
        if not (isinstance(made, np.ndarray) and walk.may_hold(present, made, may_be_view=True)):
            raise Missing
        present[...] = made  # An array of objects or of records, which has been pickled.

    def load_into(self, present: Any, saved: Any, label: str) -> None:
        """Only if it has another state by now. Many samplers take a loaded one for a place within their next pass."""
        if digest(walk.require_stateful(present, label).state_dict()) != digest(state := self.decode(saved)):
            present.load_state_dict(state)

    def empty_layer(self, reference: Any, present: Any) -> Any:
        """A module of that class, made without its constructor, or `present` if that is of the class already."""
        if _is_instance(present, reference):
            return present
        layer = object.__new__(self._class(reference))
        torch.nn.Module.__init__(layer)
        return layer

    def tag_of(self, saved: Any) -> str | None:
        return None if type(saved) is not tuple else self._row(saved)[0]

    def length_of(self, saved: Any) -> int | None:
        """Of a saved container or array."""
        match self._row(saved):
            case ("container", _, ("stacked", (_, values, *_)), *_) | ("tensor", values, *_):
                return walk.length_of(values)
            case ("container", _, items, *_):
                return len(items)
            case ("array", _, (length, *_), *_):
                return int(length)
        return None

    def _row(self, saved: Any) -> Any:
        return self._table[saved[1]] if type(saved) is tuple and saved[0] == "row" else saved

    def _stand_in(self, present: Any) -> Any:
        if present is ABSENT or present is None:
            raise Missing
        return present

    def _contents(self, saved: Any, present: Any, in_place: bool, index: int | None) -> Any:
        match saved:
            case ("container", reference, items, setting, fields):
                return self._container(reference, items, setting, fields, present, in_place, index)
            case ("object", reference, fields):
                thing = self._blank(reference, present, in_place, index)
                return self._with_fields(thing, fields, present, in_place)
            case ("tensor", values, is_on_host, is_parameter, trains, is_view, gradient):
                values = values.to("cpu" if is_on_host else self._device, copy=True)
                keeps_memory = index is None or (is_view and getattr(present, "_base", None) is not None)
                tensor = _tensor(values, present if in_place else None, is_parameter, trains, keeps_memory)
                if trains:
                    tensor.grad = gradient and self._contents(gradient, ABSENT, False, None)
                return tensor
            case ("view", name, is_parameter, trains):
                return _tensor(self._find(name).data, present if in_place else None, is_parameter, trains)
            case ("array", dtype, shape, data, is_view):
                array = np.frombuffer(_unpacked(data), dtype).reshape(shape or ())
                if shape is None or not (
                    in_place and walk.may_hold(present, array, may_be_view=is_view or index is None)
                ):
                    return array[()] if shape is None else array.copy()
                present[...] = array
                return present
            case ("generator", kind, state):
                is_like = in_place and kind_of(type(present)) is Kind.GENERATOR and type_of_generator(present) == kind
                set_plain_state(generator := present if is_like else new_generator(kind), state)
                return generator
            case ("bytes", text):
                return self.decode(text).encode("latin-1")
            case ("weakref", target):
                return weakref.ref(self.decode(target))
            case ("cell", contents):
                self._made[index or 0] = cell = CellType()
                if contents != ("absent",):
                    cell.cell_contents = self.decode(contents)
                return cell
            case ("device", is_host):
                return torch.device("cpu") if is_host else self._device
            case ("moment", age, zone):
                return datetime.fromtimestamp(time.time() - age, self.decode(zone))
            case ("lost",):
                return self._stand_in(present)
        return self._with_code(saved, present, in_place)

    def _with_code(self, saved: Any, present: Any, in_place: bool) -> Any:
        self._require_trust()
        match saved:
            case ("global", reference):
                return looked_up(reference)
            case ("method", holder, name):
                return getattr(self.decode(holder), name, None) or self._stand_in(present)
            case ("hook", target, table, function, options):
                return self.register(Hook(-1, self.decode(target), table, self.decode(function)), options, present)
            case ("function", place, parts):
                code, names = code_at(*place)
                if in_place and type(present) is FunctionType and present.__code__ is code:
                    return present
                defaults, closure, keywords, attributes = self.decode(parts)
                if len(closure or ()) != len(code.co_freevars):  # It has been edited.
                    raise Missing
                made = FunctionType(code, names, None, defaults, closure)
                made.__kwdefaults__, made.__dict__ = keywords, attributes
                return made
            case ("partial", parts):
                function, arguments, keywords = self.decode(parts)
                return partial(function, *arguments, **keywords)
        _, data, inner = saved
        return _Unpickler(_unpacked(data), lambda place: self.decode(inner[place])).load()

    def _container(
        self, reference: Any, items: Any, setting: Any, fields: Any, present: Any, in_place: bool, index: int | None
    ) -> Any:
        before = walk.items(present) if _is_instance(present, reference) else []
        cls = type(present) if _is_instance(present, reference) else self._class(reference)
        if issubclass(cls, tuple):
            values = self._items(items, before, in_place)
            is_struct = hasattr(
                cls, "n_sequence_fields"
            )  # Such as the result of `topk`, which only its class can make.
            return cls(values) if is_struct else tuple.__new__(cls, values)
        container = self._blank(reference, present, in_place, index)
        if isinstance(container, defaultdict):
            container.default_factory = self.decode(setting, getattr(present, "default_factory", None))
        elif isinstance(container, deque) and container.maxlen != setting:
            deque.__init__(container, (), setting)
        is_nested = in_place and index is not None
        if isinstance(container, dict):
            keys, earlier = [self.decode(each) for each in items[: len(items) // 2]], dict(walk.pairs(before))
            before = [earlier.get(key, ABSENT) for key in keys]
            walk.refill(container, keys + self._items(items[len(keys) :], before, is_nested))
        else:
            walk.refill(container, self._items(items, before, is_nested))
        return self._with_fields(container, fields, present, in_place)

    def _items(self, saved: Any, before: list[Any], in_place: bool) -> list[Any]:
        if type(saved) is tuple:
            return [each.clone() for each in self._contents(saved[1], ABSENT, False, None)]
        before = before + [ABSENT] * (len(saved) - len(before))
        return [self.decode(each, old, in_place=in_place) for each, old in zip(saved, before, strict=False)]

    def _blank(self, reference: Any, present: Any, in_place: bool, index: int | None) -> Any:
        is_like = _is_instance(present, reference)
        cls = type(present) if is_like else self._class(reference)
        base: Any = next((each for each in walk.CONTAINERS if issubclass(cls, each)), object)
        thing = present if is_like and in_place else base.__new__(cls)
        self._filled.add(id(thing))
        if index is not None:
            self._made[index] = thing  # It may hold itself.
        return thing

    def _with_fields(self, thing: Any, fields: Mapping[str, Any], present: Any, in_place: bool) -> Any:
        before = dict(walk.attributes(present)) if type(present) is type(thing) else {}
        for name, each in fields.items():
            try:
                walk.set_attribute(thing, name, self.decode(each, before.get(name, ABSENT), in_place=in_place))
            except Missing:
                if name not in before:
                    raise
                walk.set_attribute(thing, name, before[name])
        return thing

    def _class(self, reference: Any) -> Any:
        if reference[0] not in ("builtins", "collections") or not issubclass(
            looked_up(reference), (*walk.CONTAINERS, tuple)
        ):
            self._require_trust()
        return looked_up(reference)

    def _require_trust(self) -> None:
        if not self._is_trusted:
            raise ConfigError(
                "the checkpoint holds objects that training made, and it is not this run's own, so loading them could "
                "run code. If you trust the file, set checkpoint.unsafe: true."
            )


def address(tensor: torch.Tensor) -> Any:
    """The same for two tensors that are one piece of memory."""
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not is_dense or tensor.is_nested or not tensor.numel():
        return None
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _tensor(
    values: torch.Tensor, present: Any, is_parameter: bool, trains: bool, keeps_memory: bool | None = None
) -> Any:
    """`present` with these values, or a new tensor if it cannot take them.

    With `keeps_memory` they are copied into its memory. With None it must share that of `values`, which are a model's.
    """
    if type(present) not in (torch.Tensor, torch.nn.Parameter) or present.layout != values.layout or present.grad_fn:
        return torch.nn.Parameter(values, trains) if is_parameter else values.requires_grad_(trains)
    is_alike = (present.shape, present.dtype, present.device) == (values.shape, values.dtype, values.device)
    if keeps_memory and is_alike and not present.is_inference() and 0 not in present.stride():
        present.detach().copy_(values)
    elif not (is_alike and keeps_memory is not None and present.layout == torch.strided and present.equal(values)):
        present.requires_grad_(False).data = values
    return present.requires_grad_(trains)


@per_class
def _pickles_itself(cls: type) -> bool:
    """Whether a library's class has its own way. torch's are taken apart here, so that they can be filled in place."""
    own = [
        each
        for each in cls.__mro__[:-1]
        if walk.is_library(each.__module__) and not each.__module__.startswith("torch.")
    ]
    return any(name in vars(each) for each in own for name in ("__getstate__", "__reduce__", "__reduce_ex__"))


def _is_instance(present: Any, reference: tuple[str | None, str]) -> bool:
    return type(present).__qualname__ == reference[1] and present is not ABSENT


def _packed(data: bytes) -> Any:
    return data.hex() if len(data) <= 256 else torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _unpacked(data: Any) -> bytes:
    return bytes.fromhex(data) if isinstance(data, str) else bytes(data.numpy())


def spelled_out(saved: Any, table: list[Any], within: frozenset[int] = frozenset()) -> Any:
    """With the rows that it refers to in place of their numbers, so that two processes' values can be compared."""
    match saved:
        case ("row", int(index)) if type(saved) is tuple:
            return None if index in within else spelled_out(table[index], table, within | {index})
        case dict():
            return {key: spelled_out(each, table, within) for key, each in saved.items()}
        case list() | tuple():
            return [spelled_out(each, table, within) for each in saved]
    return saved
