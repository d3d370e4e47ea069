"""What looks after a run from outside its training thread, so that a run which hangs can be seen and ended."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from trainrig._base.errors import GaveUp
from trainrig._base.terminal import say
from trainrig._processes.abort import Abort, run_for_at_most
from trainrig._processes.signals import StopSignals
from trainrig._processes.stalls import Watchdog, stack_of
from trainrig._ranks.world import World


@dataclass(frozen=True)
class Supervision:
    abort: Abort
    signals: StopSignals
    watchdog: Watchdog


@contextmanager
def supervised(stall_seconds: float | None, world: World) -> Iterator[Supervision]:
    abort, signals, thread = Abort(), StopSignals(alone=world.size == 1), threading.get_ident()
    watchdog = Watchdog(stall_seconds, world, abort)

    def give_up(number: int) -> None:
        stack = f"Stack of rank {world.rank} (most recent call last):\n{stack_of(thread)}"
        run_for_at_most(1, lambda: say(stack, stderr=True))
        abort.end(GaveUp(number, *abort.place()))

    with abort.installed(), signals.listening(give_up), watchdog.watching():
        yield Supervision(abort, signals, watchdog)
