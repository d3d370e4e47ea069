"""Starts child processes and ends them, so that none outlives a parent that is killed. It is public, for plugins."""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, wait

from trainrig._base.import_hooks import collection_paused

_PR_SET_PDEATHSIG = 1


class ChildProcess(subprocess.Popen[bytes]):
    """Runs `python -m module *arguments`, for a module that calls `connect_to_parent`. A `with` block closes it.

    The child has a session of its own, so the terminal's Ctrl-C reaches only the parent, which decides what to send on.

    It is a `subprocess.Popen`, whose `connection` is a multiprocessing connection. It does not work on Windows, and nor
    do `kill_process_group` and `forks_can_use_devices`.
    """

    def __init__(
        self, module: str, *arguments: str, env: Mapping[str, str] | None = None, stdout: int | None = None
    ) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        with theirs:
            command, kept = [sys.executable, "-P", "-m", module, *arguments, str(theirs.fileno())], [theirs.fileno()]
            # Nothing is written to its stdin. That pipe closes when we end, even by SIGKILL, and so tells the child.
            super().__init__(
                command, env=env, stdin=subprocess.PIPE, stdout=stdout, pass_fds=kept, start_new_session=True
            )
        with suppress(ConnectionError):  # It has died already, which its exit status shows.
            self.connection.send(sys.path)

    def close(self, *, with_group: bool = True) -> None:
        """Kill the child and, unless told not to, the rest of its process group. Then reap it and close its pipes."""
        if with_group:
            kill_process_group(self.pid)
        self.kill()
        self.connection.close()
        super().__exit__(None, None, None)

    def __exit__(self, *_: object) -> None:
        self.close()


def connect_to_parent(*, end_with_it: bool = True) -> Connection:
    """Call it once, at the start of a `ChildProcess`. It takes over the parent's `sys.path`.

    `end_with_it` does what `end_with_parent` does. Without it no thread starts, and the child must leave by itself
    when the connection raises EOFError.
    """
    connection = Connection(int(sys.argv.pop()))
    os.set_inheritable(connection.fileno(), False)
    if end_with_it:
        _watch_parent([os.dup(0)])
    else:
        with open(os.devnull) as nothing:  # Code that reads stdin would otherwise wait for ever.
            os.dup2(nothing.fileno(), 0)
    sys.path[:] = connection.recv()
    return connection


def end_with_parent() -> None:
    """Call it at the start of a process from `os.fork` or `multiprocessing`.

    A thread ends this process once its parent has ended. If it leads a process group, the whole group is killed.
    """
    parent = multiprocessing.parent_process()
    _watch_parent([parent.sentinel] if parent else [])


def _watch_parent(pipes: list[int]) -> None:
    """A pipe that closes tells us at once. But the parent's forks may hold it open, so we also poll the parent's id."""
    parent_id = os.getppid()

    def watch() -> None:
        while os.getppid() == parent_id and not wait(pipes, 0.5):
            pass
        if sys.platform != "win32":
            kill_process_group(os.getpid())
        os._exit(1)

    threading.Thread(target=watch, name="parent", daemon=True).start()
    if sys.platform == "linux":  # That thread cannot run while this process is stopped.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGCONT))


def kill_process_group(leader: int) -> None:
    """Kill the group that the process with this id leads or has led, such as a rank and its loader workers."""
    with suppress(ProcessLookupError, PermissionError):  # None is left. macOS gives the second for a group of zombies.
        os.killpg(leader, signal.SIGKILL)


def import_training_libraries() -> None:
    """Import what every run needs, which takes seconds, in a process that will train or be forked later."""
    with collection_paused():
        for name in ("lightning.pytorch", "torch._dynamo"):  # torch imports its compiler with the first optimizer.
            import_module(name)


def forks_can_use_devices() -> bool:
    """Whether a fork of this process could still use CUDA or an Intel GPU. It imports torch.

    Only a fork can tell: `is_available()`, or counting MIG slices, starts the driver while `is_initialized()` is False.
    """
    import torch

    if torch.cuda.is_initialized() or torch.xpu.is_initialized():
        return False
    for kind in (torch.cuda, torch.xpu):
        if (child := os.fork()) == 0:
            os._exit(kind._is_in_bad_fork())
        if os.waitpid(child, 0)[1] and kind.device_count():  # Counting spoils forks also where it finds no GPU.
            return False
    return True
