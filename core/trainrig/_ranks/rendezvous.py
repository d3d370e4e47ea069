"""torchrun keeps its store through a restart, where the new ranks would find the addresses of the dead ones.

Its agents may count the restarts differently. So each rank leaves a fresh token, and rank 0 answers that token with the
name of this attempt.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed import Store


def store_of_attempt(store: Store, rank: int, size: int, wait: Callable[[str], None]) -> Store:
    """A part of the store that has nothing of an earlier attempt's. All ranks call it.

    `wait` is told which ranks are missing. It sleeps a little, or raises.
    """
    from torch.distributed import PrefixStore

    return PrefixStore(_gather(store, size, wait) if rank == 0 else _report(store, rank, wait), store)


def _gather(store: Store, size: int, wait: Callable[[str], None]) -> str:
    attempt, missing = f"trainrig/{uuid.uuid4().hex}", list(range(1, size))
    while missing := [rank for rank in missing if not store.check([f"{attempt}/has/{rank}"])]:
        for rank in missing:
            if store.check([f"trainrig/token/{rank}"]):
                store.set(store.get(f"trainrig/token/{rank}").decode(), attempt)
        shown = ", ".join(map(str, missing[:16])) + (f" and {len(missing) - 16} more" if missing[16:] else "")
        wait(f"rank{'s' if missing[1:] else ''} {shown} of {size}")
    return attempt


def _report(store: Store, rank: int, wait: Callable[[str], None]) -> str:
    token = f"trainrig/{uuid.uuid4().hex}"
    store.set(f"trainrig/token/{rank}", token)
    while not store.check([token]):
        wait("rank 0")
    attempt = store.get(token).decode()
    store.set(f"{attempt}/has/{rank}", "")
    return attempt
