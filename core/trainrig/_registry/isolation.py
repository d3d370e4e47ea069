"""The guard around a plugin's code: its import, and each call of one of its hooks. It imports no torch."""

import ctypes
import os
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import NamedTuple

from trainrig._base.errors import Interrupted
from trainrig._base.import_hooks import when_imported
from trainrig._base.signals import signals_kept
from trainrig._base.stdout import output_to_stderr
from trainrig._registry.contracts import Device

_SEED_VARIABLES = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS")
"""Lightning's `seed_everything` sets them, and a run follows them."""
_MT19937_BYTES = 4 * (624 + 1)
"""The words of Python's or NumPy's global generator, and its position among them."""
_HAS_BARE_TWISTER = sys.implementation.name == "cpython" and (
    random.Random.__bases__[0].__basicsize__ - object.__basicsize__ in range(_MT19937_BYTES, _MT19937_BYTES + 8)
)
"""Whether Python's generator is those bytes after an object's header, with no room for a pointer or a lock."""


class PluginFailed(Exception):
    """Says what the plugin has raised, which is its cause."""


class _Training(NamedTuple):
    thread: int
    device: Device
    device_index: int


_trainings: dict[object, _Training] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_trainings.clear)  # A fork cannot use the device.


@contextmanager
def isolated(*, has_stdout: bool = False) -> Iterator[None]:
    """What the block raises becomes `PluginFailed`, unless a signal is the reason. What it prints goes to stderr."""
    with signals_kept(), state_kept(), nullcontext() if has_stdout else output_to_stderr():
        try:
            yield
        except Interrupted:  # Of a run or an evaluation that the plugin has started.
            raise
        except BaseException as error:
            raise PluginFailed(_described(error)) from error


@contextmanager
def state_kept() -> Iterator[None]:
    """Leave the working folder and the global generators as they were found."""
    with ExitStack() as undo:
        with suppress(FileNotFoundError):  # It has been deleted.
            undo.callback(_return_to, os.getcwd())
        own = [each for each in list(_trainings.values()) if each.thread == threading.get_ident()]
        if own or not _trainings:  # Otherwise we would take back what the training thread draws meanwhile.
            for _, device, index in own:
                undo.enter_context(device_generator_kept(device, index))
            for name in _SEED_VARIABLES:
                undo.callback(set_variable, name, os.environ.get(name))
            undo.callback(keep_python())
            # The block may be the first to import them.
            when_imported("numpy.random", lambda: undo.callback(keep_numpy()))
            when_imported("torch", partial(_keep_torch, undo))
        yield


@contextmanager
def device_generator_kept(device: Device, index: int) -> Iterator[None]:
    """Restore the device's generator, but only if the block drew from it: setting it reseeds cuDNN's dropout."""
    state = device.rng_state(index)
    try:
        yield
    finally:
        if state is not None and (now := device.rng_state(index)) is not None and not state.equal(now):
            device.set_rng_state(state, index)


@contextmanager
def training_on(device: Device, index: int) -> Iterator[None]:
    """Tells `state_kept` that this thread trains, and with which device's generator."""
    _trainings[key := object()] = _Training(threading.get_ident(), device, index)
    try:
        yield
    finally:
        _trainings.pop(key, None)


def keep_python() -> Callable[[], None]:
    """Gives what puts its generator back. `getstate` makes an object of each word, too slowly for each batch."""
    if not _HAS_BARE_TWISTER:
        return partial(random.setstate, random.getstate())
    generator = vars(random)["_inst"]
    address, gaussian = id(generator) + object.__basicsize__, generator.gauss_next
    words = ctypes.string_at(address, _MT19937_BYTES)

    def put_back() -> None:
        ctypes.memmove(address, words, _MT19937_BYTES)
        generator.gauss_next = gaussian

    return put_back


def keep_numpy() -> Callable[[], None]:
    """Gives what puts its generator back. `get_state` and `set_state` copy by the word, too slowly for each batch."""
    module = sys.modules["numpy.random"]
    generator = module.get_bit_generator()
    if type(generator) is not module.MT19937:
        return partial(module.set_state, module.get_state(legacy=False))
    address = generator.ctypes.state_address
    words = ctypes.string_at(address, _MT19937_BYTES)
    gaussian = module.standard_normal()  # They are made in pairs. If one was left over, no word is used.
    was_left_over = ctypes.string_at(address, _MT19937_BYTES) == words

    def put_back() -> None:
        module.set_bit_generator(generator)  # It forgets any that is left over.
        ctypes.memmove(address, words, _MT19937_BYTES)
        if was_left_over:
            module.set_state({**module.get_state(legacy=False), "has_gauss": 1, "gauss": gaussian})

    put_back()
    return put_back


def _keep_torch(undo: ExitStack) -> None:
    torch = sys.modules["torch"]
    seed, state, has_grad = torch.initial_seed(), torch.get_rng_state(), torch.is_grad_enabled()

    @undo.callback
    def put_back() -> None:
        if torch.initial_seed() != seed:  # Seeding reaches every device, also one that is not in use yet.
            torch.manual_seed(seed)
        torch.set_rng_state(state)
        torch.set_grad_enabled(has_grad)


def set_variable(variable: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(variable, None)
    else:
        os.environ[variable] = value


def _return_to(folder: str) -> None:
    with suppress(FileNotFoundError):
        if os.getcwd() == folder:
            return
    with suppress(FileNotFoundError):
        os.chdir(folder)


def _described(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"it called sys.exit({error.code!r})"
    try:
        return f"{type(error).__name__}: {error}".removesuffix(": ")
    except Exception:  # Its `__str__` is the plugin's code too.
        return type(error).__name__
