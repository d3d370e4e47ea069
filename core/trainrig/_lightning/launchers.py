"""Lightning's own launchers, which start a script's other ranks."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from lightning.fabric.strategies.launchers.subprocess_script import _ChildProcessObserver
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher, subprocess_script

from trainrig._lightning.interception import wrap

_observers: list[_ChildProcessObserver] = []


def patch_subprocesses(
    starting: Callable[[], AbstractContextManager[object]], words: Callable[[], Sequence[str]]
) -> None:
    """`words` come between Python and the script in each child's command."""

    def start(stock: Any, launcher: Any) -> None:
        with starting():
            stock(launcher)

    def basic_command(stock: Any) -> list[str]:
        return [sys.executable, *words(), *stock()[1:]]

    def hydras_command(stock: Any, local_rank: int) -> tuple[list[str], str]:
        command, folder = stock(local_rank)
        return [sys.executable, *words(), *command[1:]], folder

    wrap(_SubprocessScriptLauncher, "_call_children_scripts", start)
    wrap(subprocess_script, "_basic_subprocess_cmd", basic_command)
    wrap(subprocess_script, "_hydra_subprocess_cmd", hydras_command)
    wrap(_ChildProcessObserver, "run", lambda stock, observer: (_observers.append(observer), stock(observer)))


def expect_children_to_end() -> None:
    """Lightning answers a child's exit status with SIGKILL for all, and the run's end would then go unrecorded."""
    while _observers:
        _observers.pop()._child_processes = []
