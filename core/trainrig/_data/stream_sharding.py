"""Finds out whether a stream shards itself among workers or ranks. One that never asks which it is on cannot."""

import os
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from trainrig._base.errors import ConfigError
from trainrig._data.held import held_by, is_users_code, outline
from trainrig._state.digest import digest

Sharing = Literal["own", "dealt", "from rank 0"]
"""Each rank has a shard of its own; each reads the same batches and keeps every Nth; or rank 0 reads for all."""

_RANK = re.compile(r"(^|_)(rank|procid|process_index)($|_)", re.IGNORECASE)
_LEAVES_SIGHT = (BaseProcess.start.__code__, subprocess.Popen.__init__.__code__)
_READS_ENVIRONMENT = type(os.environ).__getitem__.__code__


class ShardingEvidence(NamedTuple):
    """What one rank has seen of its stream by the first batch."""

    first_batch: str
    attributes: str
    asks_for_rank: bool


def sharing_of(ranks: list[ShardingEvidence], local_size: int, name: str, is_sharded: bool | None) -> Sharing:
    """`local_size` is the number of ranks on the first machine, and `is_sharded` is what the config says."""
    if len({each.first_batch for each in ranks}) == 1:
        return "dealt"
    if is_sharded is not None:
        return "own" if is_sharded else "from rank 0"
    if any(each.asks_for_rank for each in ranks) or len({each.attributes for each in ranks}) > 1:
        return "own"
    if len({each.first_batch for each in ranks[:local_size]}) > 1:  # These see the same files, so it is chance.
        return "from rank 0"
    raise ConfigError(
        f"data.sharded: {name} gives each machine other batches, but never asks for its rank. If each machine has a "
        "part of the data, set data.sharded: true. If they all have the same data, set it to false."
    )


def attributes_digest(stream: Any) -> str:
    """Differs between ranks whose streams were given their rank or a part of the files. Order does not count."""
    parts = held_by(stream)
    return digest([sorted(outline(parts)), [_chosen_seed(part) for part in parts]])


def _chosen_seed(part: object) -> object:
    """A seed from the system's entropy is larger than those that people give."""
    seed: Any = part.initial_seed() if isinstance(part, torch.Generator) else None
    if isinstance(part, np.random.Generator):
        seed = getattr(part.bit_generator.seed_seq, "entropy", None)
    return None if isinstance(seed, int) and seed >= 2**32 else seed


@contextmanager
def watching_for_rank(on_asked: Callable[[], None]) -> Iterator[None]:
    """New threads are watched too. Code that starts a process counts as asking, since it may do so out of sight."""
    before, in_threads, is_over = sys.gettrace(), threading.gettrace(), False

    def on_call(frame: FrameType, event: str, argument: object) -> None:
        if is_over:  # A thread that has outlived the watch.
            sys.settrace(in_threads)
        elif _may_ask_for_rank(frame):
            sys.settrace(None)
            on_asked()

    threading.settrace(on_call)
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(before)
        threading.settrace(in_threads)
        is_over = True


def _may_ask_for_rank(frame: FrameType) -> bool:
    code = frame.f_code
    if code is _READS_ENVIRONMENT:
        return bool(_RANK.search(str(frame.f_locals["key"])))
    names = (code.co_name, *code.co_names) if is_users_code(code, frame.f_globals) else (code.co_name,)
    is_ours = str(frame.f_globals.get("__name__")).startswith("trainrig.")
    return code in _LEAVES_SIGHT or (not is_ours and any(map(_RANK.search, names)))


def watch_worker_info(on_read: Callable[[str], None]) -> None:
    """From now on, hear of each attribute that is read from this worker's `get_worker_info()`."""

    def read(info: object, name: str) -> Any:
        on_read(name)
        return object.__getattribute__(info, name)

    info = get_worker_info()
    watched = type("WorkerInfo", (type(info),), {"__slots__": (), "__getattribute__": read})
    object.__setattr__(info, "__class__", watched)
