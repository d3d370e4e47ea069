"""Runs a function on several ranks, in processes that are forked from the test's own and so import nothing."""

import os
import pickle
import signal
import socket
import sys
import tempfile
import time
import traceback
from pathlib import Path


def on_ranks(size, work, *arguments, seconds=240):
    """What `work(*arguments)` returned on each rank. Every run that it trains joins the same process group."""
    import torch._dynamo  # noqa: F401 (the first optimizer would import it, on every rank)

    import trainrig._stages.run  # noqa: F401

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        files, living = [Path(folder, str(rank)) for rank in range(size)], {}
        sys.stdout.flush()
        try:
            for rank, file in enumerate(files):
                if (pid := os.fork()) == 0:
                    _be_rank(rank, size, port, file, work, arguments)
                living[pid] = rank
            _wait(living, files, time.monotonic() + seconds)
        finally:
            for pid in living:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
        return [pickle.loads(file.read_bytes()) for file in files]


def _be_rank(rank, size, port, file, work, arguments):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    status = 1
    try:
        if size > 1:
            os.environ.update({name: str(value) for name, value in place.items()})
            os.environ["GLOO_SOCKET_IFNAME"] = socket.if_nameindex()[0][1]
        file.write_bytes(pickle.dumps(work(*arguments)))
        status = 0
    except BaseException:
        file.write_text(traceback.format_exc())
    finally:
        os._exit(status)


def _wait(living, files, deadline):
    while living:
        assert time.monotonic() < deadline, f"ranks {sorted(living.values())} hang"
        time.sleep(0.005)
        for pid in list(living):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended and (file := files[rank := living.pop(pid)]) and status:
                raise AssertionError(f"rank {rank} failed:\n{file.read_text() if file.exists() else status}")
