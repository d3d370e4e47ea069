"""Lightning's own launchers, which start a script's other ranks, and its requeueing under SLURM."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch.distributed as dist
from lightning.fabric.strategies.launchers.subprocess_script import _ChildProcessObserver
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ddp
from lightning.pytorch.strategies.launchers import (
    _MultiProcessingLauncher,
    _SubprocessScriptLauncher,
    subprocess_script,
)
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector

from trainrig._base.errors import RunFailed
from trainrig._lightning.interception import intercepted, wrap
from trainrig._lightning.patches import patched
from trainrig._ranks.rendezvous import store_of_attempt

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

    def observe(stock: Any, observer: _ChildProcessObserver) -> None:
        _observers.append(observer)
        stock(observer)

    wrap(_SubprocessScriptLauncher, "_call_children_scripts", start)
    wrap(subprocess_script, "_basic_subprocess_cmd", basic_command)
    wrap(subprocess_script, "_hydra_subprocess_cmd", hydras_command)
    wrap(_ChildProcessObserver, "run", observe)


def patch_multiprocessing(lending: Callable[[Trainer, Any], AbstractContextManager[Any]]) -> None:
    """`lending` gets the function that each new process is to call, and gives the one that it does call."""

    def launch(stock: Any, launcher: Any, function: Any, *arguments: Any, trainer: Any = None, **keywords: Any) -> Any:
        is_ours = trainer is not None and not (trainer.fast_dev_run or trainer.barebones)
        with lending(trainer, function) if is_ours else nullcontext(function) as lent:
            return stock(launcher, lent, *arguments, trainer=trainer, **keywords)

    wrap(_MultiProcessingLauncher, "launch", launch)


def meeting_afresh() -> AbstractContextManager[None]:
    """Around a DDP strategy's start. Under torchrun, the stock one often fails to connect after a restart."""
    stock = vars(ddp)["_init_dist_connection"]

    def connect(environment: Any, backend: str, **options: Any) -> None:
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and not (
            dist.is_initialized() or "store" in options
        ):
            rank, size, timeout = environment.global_rank(), environment.world_size(), options["timeout"]
            timeout = timeout or dist.default_pg_timeout
            deadline = time.monotonic() + timeout.total_seconds()

            def wait(for_whom: str) -> None:
                if time.monotonic() > deadline:
                    raise RunFailed(f"rank {rank} has waited {timeout} for {for_whom}. See that all have been started.")
                time.sleep(0.05)

            store = dist.TCPStore(environment.main_address, environment.main_port, size, False, timeout)
            options["store"] = store_of_attempt(store, rank, size, wait)
        stock(environment, backend, **options)

    return patched(ddp, "_init_dist_connection", connect)


def patch_requeueing(will_resume: Callable[[Trainer], bool], job_requeues_itself: Callable[[], bool]) -> None:
    """At SLURM's warning, Lightning writes an `hpc_ckpt` file, from which any later fit starts, and requeues.

    A run that will resume from its own checkpoint gets no such file. A job that requeues itself gets none of this.
    """

    def register(stock: Any, connector: Any) -> None:
        environment = connector.trainer._accelerator_connector.cluster_environment
        with patched(environment, "auto_requeue", False) if job_requeues_itself() else nullcontext():
            stock(connector)

    def requeue(stock: Any, connector: Any, *arguments: Any) -> None:
        unsaved = intercepted(connector.trainer, "save_checkpoint", lambda *_, **__: None)
        with unsaved if will_resume(connector.trainer) else nullcontext():
            stock(connector, *arguments)

    def choose_file(stock: Any, connector: Any, state_fn: Any, ckpt_path: Any, *more: Any, **named: Any) -> Any:
        unseen = intercepted(connector, "_hpc_resume_path", lambda stock: None)
        with unseen if ckpt_path is None and job_requeues_itself() else nullcontext():
            return stock(connector, state_fn, ckpt_path, *more, **named)

    wrap(_SignalConnector, "register_signal_handlers", register)
    wrap(_SignalConnector, "_slurm_sigusr_handler_fn", requeue)
    wrap(_CheckpointConnector, "_parse_ckpt_path", choose_file)


def expect_children_to_end() -> None:
    """Lightning answers a child's exit status with SIGKILL for all, and the run's end would then go unrecorded."""
    while _observers:
        _observers.pop()._child_processes = []
