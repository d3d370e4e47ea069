"""A device type for torch, `fake`, that keeps a GPU's rules in the host's memory.

Mixing devices raises, it has a generator of its own, and whatever would make the host wait is counted. It has no
streams, fused optimizers or collectives. torch lets a process register such a type once, and for good.
"""

import ctypes
import sys
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME = "fake"
aten = torch.ops.aten
waits = Counter()
"""By what was done, and by the line of ours or Lightning's that did it."""
transfers = Counter()
"""By direction, and by the kind of the host's memory."""
generator = torch.Generator()
_pinned = weakref.WeakSet()


class Module(_DummyBackendModule):
    """`torch.fake`."""

    selected = None
    queued_seconds = clock = 0.0
    """A model may queue work, which moves this clock once the host waits."""

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def manual_seed_all(self, seed):
        generator.manual_seed(seed)

    def set_device(self, index):
        self.selected = index

    def synchronize(self):
        _wait("synchronize")


module = Module()


def _wait(what):
    frame = sys._getframe()
    while frame.f_back and not any(each in frame.f_code.co_filename for each in ("/trainrig/", "/lightning/pytorch/")):
        frame = frame.f_back
    waits[f"{what} in {frame.f_code.co_filename}:{frame.f_lineno}"] += 1
    module.clock, module.queued_seconds = module.clock + module.queued_seconds, 0.0


class _DLPackHead(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("device_type", ctypes.c_int32), ("device_index", ctypes.c_int32))


_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_DLPACKS_NUMBER_FOR_IT = 12


def _on_device(tensor):
    """The same memory under another label. DLPack is the one way to give a storage a device from Python."""
    capsule = torch._C._to_dlpack(torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()))
    head = _DLPackHead.from_address(_address_in(capsule, b"dltensor"))
    head.device_type, head.device_index = _DLPACKS_NUMBER_FOR_IT, 0
    whole = torch._C._from_dlpack(capsule)
    return aten.as_strided_.default(whole, tensor.shape, tensor.stride(), tensor.storage_offset())


def _on_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not isinstance(value, torch.Tensor) or value.is_cpu:
        return value
    view = torch.empty(value.shape if value.numel() == 0 else 0, dtype=value.dtype)
    if value.numel():
        storage = value.untyped_storage()
        memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), view.device, storage.nbytes())
        view.set_(memory, value.storage_offset(), value.shape, value.stride())
    return view


@contextmanager
def _own_generator():
    hosts = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


def _run(operator, *args, **kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    is_indexing = "index" in operator.__name__  # A GPU takes indices from the host, and waits only for a mask.
    if not is_indexing and any(each.is_cpu and each.dim() for each in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got {NAME}:0 and cpu")
    is_read = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(operator.tags)
    if is_read and (not is_indexing or any(each.dtype == torch.bool for each in tensors)):
        _wait(operator.__name__)
    given = []

    def argument(value):
        given.append((_on_host(value), value))
        return given[-1][0]

    def result(value):
        if not isinstance(value, torch.Tensor):
            return value
        original = next((each for view, each in given if view is value), None)
        if original is None:
            return _on_device(value)
        if original.shape != value.shape:  # An `out=` that was resized.
            original.data = _on_device(value)
        return original

    with _own_generator() if torch.Tag.nondeterministic_seeded in operator.tags else nullcontext():
        return tree_map(result, operator(*tree_map(argument, args), **tree_map(argument, kwargs)))


def _copy(source, target, non_blocking=False):
    if source.is_cpu != target.is_cpu:
        host, direction = (source, "to device") if source.is_cpu else (target, "to host")
        transfers[direction, "pinned" if host.untyped_storage() in _pinned else "pageable"] += 1
        if target.is_cpu or not non_blocking:
            _wait(f"a copy {direction}")
    _on_host(target).copy_(_on_host(source))
    return target


def _resize(tensor, size, memory_format=None):
    if tensor.shape != tuple(size):
        tensor.data = _on_device(torch.empty(size, dtype=tensor.dtype))
    return tensor


def _pin_memory(tensor):
    if not tensor.is_cpu:
        raise RuntimeError("only dense CPU tensors can be pinned")
    copy = tensor.clone()
    _pinned.add(copy.untyped_storage())
    return copy


def _needs_own_kernel(name):
    """torch would compose these from `out=` forms, or send them to hooks that only C++ can fill."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    is_composed = has_kernel(name, "CPU") and has_kernel(name, "CompositeExplicitAutogradNonFunctional")
    return is_composed or name in ("aten::convolution", "aten::convolution_backward")


_setup_privateuseone_for_python_backend(NAME, module)
torch.autograd.set_multithreading_enabled(False)
torch.Tensor.pin_memory = _pin_memory
_libraries = [torch.library.Library(namespace, "IMPL") for namespace in ("_", "aten")]
_libraries[0].fallback(_run, "PrivateUse1")
_kernels = {aten._copy_from.default: _copy, aten.resize_.default: _resize}
for _view in (aten.as_strided, aten.view, aten._reshape_alias, aten.unfold):
    _keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    _kernels[_view.default] = lambda *args, _op=_view.default, _keys=_keys, **kw: _op.redispatch(_keys, *args, **kw)
for _name in filter(
    _needs_own_kernel, (each for each in torch._C._dispatch_get_all_op_names() if each[:6] == "aten::")
):
    _packet, _, _overload = _name[6:].partition(".")
    _operator = getattr(getattr(aten, _packet), _overload or "default")
    _kernels.setdefault(_operator, lambda *args, _op=_operator, **kwargs: _run(_op, *args, **kwargs))
for _operator, _kernel in _kernels.items():
    _libraries[1].impl(_operator, _kernel, "PrivateUse1")
