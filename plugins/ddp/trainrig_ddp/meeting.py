"""Where ranks that torchrun, SLURM or Kubernetes has started find each other, and what they say while they wait."""

from __future__ import annotations

import os
import re
import shutil
import socket
import subprocess
import time
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING

from trainrig import ConfigError, RunFailed, notice, store_of_attempt
from trainrig_ddp.interface import choose_interface

if TYPE_CHECKING:
    import torch.distributed as dist

_SECONDS_BEFORE_TELLING = 30


def meet(rank: int, size: int, timeout: timedelta, *, has_several_nodes: bool = False) -> dist.Store:
    """A store in which all ranks are, and which has nothing of an earlier attempt's."""
    import torch.distributed as dist

    host, port = _place()
    waiter = _Waiter(rank, f"{host}:{port}", timeout)
    is_server = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if rank == 0:
        _mention_if_torchrun_dies_of_warning()
    while not is_server and (trouble := _why_unreachable(host, port)):
        waiter.wait(f"rank 0 ({trouble})")
    try:
        store = dist.TCPStore(host, port, size, is_server, timeout, wait_for_workers=False, multi_tenant=True)
    except dist.DistNetworkError as error:
        if not is_server:
            raise
        cause = str(error).partition("\n")[0]
        raise ConfigError(f"rank 0 cannot listen on port {port}: {cause}. Set MASTER_PORT to a free one.") from None
    own_store = store_of_attempt(store, rank, size, waiter.wait)
    if has_several_nodes:
        choose_interface(own_store, rank, size, host)
    return own_store


class _Waiter:
    def __init__(self, rank: int, place: str, timeout: timedelta) -> None:
        self._rank, self._place, self._limit = rank, place, timeout.total_seconds()
        self._began, self._tells_after = time.monotonic(), min(_SECONDS_BEFORE_TELLING, self._limit / 2)

    def wait(self, for_whom: str) -> None:
        waited = time.monotonic() - self._began
        if waited > self._limit:
            raise RunFailed(
                f"rank {self._rank} has waited {self._limit:g} s at {self._place} for {for_whom}. See that all have "
                "been started, and can reach that address. MASTER_ADDR and MASTER_PORT choose another."
            )
        if waited > self._tells_after:
            self._tells_after *= 2
            notice(f"Rank {self._rank} has waited {int(waited)} s at {self._place} for {for_whom}.")
        time.sleep(min(0.02 + waited / 50, 1))


def _why_unreachable(host: str, port: int) -> str | None:
    """torch would wait in C, where it says nothing and hears no signal."""
    try:
        socket.create_connection((host, port), timeout=5).close()
    except OSError as error:
        return error.strerror or str(error)
    return None


def _place() -> tuple[str, int]:
    """Under SLURM: the step's first node, at a port that follows from the numbers of the job and the step."""
    env = os.environ
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST")
    if not nodes and "SLURM_PROCID" not in env and not (env.get("MASTER_ADDR") and env.get("MASTER_PORT")):
        raise ConfigError("RANK and WORLD_SIZE are set, so MASTER_ADDR and MASTER_PORT must say where the ranks meet.")
    number = int(env.get("SLURM_JOB_ID", 0)) + 101 * int(env.get("SLURM_STEP_ID", 0))
    port = env.get("MASTER_PORT") or str(15000 + number % 10000)
    if not port.isdecimal() or not 0 < int(port) < 2**16:
        raise ConfigError(f"MASTER_PORT should be a number from 1 to 65535. It is {port!r}.")
    return env.get("MASTER_ADDR") or _address_of_first(nodes or "127.0.0.1"), int(port)


def _address_of_first(nodes: str) -> str:
    """A node's name in SLURM need not be one that resolves. A container may lack scontrol, and then it has to."""
    first = re.match(r"(?:[^,[]|\[[^]]*])*", nodes)
    name = re.sub(r"\[([0-9]+)[^]]*]", r"\1", first[0] if first else nodes)
    if shutil.which("scontrol") and ("SLURM_STEP_ID" in os.environ or "SLURM_JOB_ID" in os.environ):
        with suppress(subprocess.TimeoutExpired):
            answer = subprocess.run(["scontrol", "show", "node", name], capture_output=True, text=True, timeout=30)
            if address := re.search(r"\bNodeAddr=(\S+)", answer.stdout):
                return address[1]
    return name


def _mention_if_torchrun_dies_of_warning() -> None:
    env = os.environ
    is_handled = "SIGUSR1" in env.get("TORCHELASTIC_SIGNALS_TO_HANDLE", "")
    if "TORCHELASTIC_RUN_ID" in env and "SLURM_STEP_ID" in env and not is_handled:
        notice(
            "If this job has --signal=USR1, that signal ends torchrun before the run has saved. Give torchrun "
            "--signals-to-handle=SIGTERM,SIGINT,SIGUSR1, or start the ranks with srun alone."
        )
