"""Which of a script's processes this is, long before they have found each other. It imports no torch.

Every rank runs the whole script, and only the first one's process owns the run folder. The others take part in the fits
that all ranks share, and learn from the first where the run stands.
"""

import json
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cache

_VARIABLE = "TRAINRIG_PARENT"
_SECONDS_BETWEEN_LOOKS = 0.25
_training = threading.Event()


def launched_rank() -> int:
    """As far as a launcher has told. The process groups come much later than the script's first random number."""
    env = os.environ
    if parent() is None and "RANK" in env:
        return int(env["RANK"])
    if "LOCAL_RANK" in env or "NODE_RANK" in env:  # Lightning's own launcher, on at most so many devices a node.
        return int(env.get("NODE_RANK", 0)) * 1000 + int(env.get("LOCAL_RANK", 0))
    return int(env.get("SLURM_PROCID", 0))


@dataclass(frozen=True)
class Parent:
    """The process from which Lightning has started the script again, once for each further device."""

    pid: int
    resumed: Mapping[str, str | None]
    """The folder that each of its runs has resumed, by name. By now it may have made a newer one."""


@contextmanager
def telling_children(resumed: Mapping[str, str | None]) -> Iterator[None]:
    os.environ[_VARIABLE] = json.dumps(asdict(Parent(os.getpid(), resumed)))
    try:
        yield
    finally:
        os.environ.pop(_VARIABLE, None)


@cache
def parent() -> Parent | None:
    """The first call also ties this process to that parent."""
    if (text := os.environ.get(_VARIABLE)) is None:
        return None
    found = Parent(**json.loads(text))
    if os.getpid() == found.pid:
        return None
    if os.getppid() != found.pid and _is_alive(found.pid):  # A rank has started this process, and it is none itself.
        return None
    threading.Thread(target=_end_with, args=(found.pid,), name="parent", daemon=True).start()
    return found


@contextmanager
def needing_parent() -> Iterator[None]:
    """Around training. After it a child may outlive its parent, as it does under the stock Trainer."""
    _training.set()
    try:
        yield
    finally:
        _training.clear()


def _is_alive(pid: int) -> bool:
    import psutil

    with suppress(psutil.Error):
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return False


def _end_with(pid: int) -> None:
    """A rank that waits for a dead one would hold its device until torch's timeout, half an hour later."""
    has_met = False
    while os.getppid() == pid:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        has_met = has_met or _has_met_others()
    if _training.is_set() or not has_met:
        os._exit(1)


def _has_met_others() -> bool:
    return bool(getattr(sys.modules.get("torch.distributed"), "is_initialized", bool)())
