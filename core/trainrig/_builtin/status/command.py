"""Shows where a run stands, once or until it ends."""

import json
import math
import time
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.text import Text

from trainrig import Run, console
from trainrig._builtin.status.facts import Curve, facts_of
from trainrig._builtin.status.screen import lines_of

_SECONDS_BETWEEN_LOOKS = 1.0
_SECONDS_BETWEEN_LOG_ENTRIES = 30.0


def status(
    run: Annotated[Path, typer.Argument(help="A run's folder, or that of its name for the newest version.")],
    watch: Annotated[bool, typer.Option("--watch", help="Follow it until it ends, with a curve.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON. With --watch, a line at a time.")] = False,
) -> None:
    """Show how far a run has come, and where its time went."""
    opened, screen = Run.open(run), console()
    redraws = watch and not as_json and screen.is_terminal and not screen.is_dumb_terminal
    drawn, shown_at = 0, -math.inf
    while True:
        began = time.monotonic()
        is_held = watch and opened.is_live  # A resume has the run for a while before it shows as running.
        facts, curve = facts_of(opened)
        is_last = not watch or not (is_held or facts["status"] == "running")
        if as_json:
            print(json.dumps(facts, indent=None if watch else 2, allow_nan=False), flush=True)
        elif redraws or is_last or began - shown_at >= _SECONDS_BETWEEN_LOG_ENTRIES:
            drawn, shown_at = _draw(facts, curve if watch else None, drawn, redraws=redraws, is_last=is_last), began
        if is_last:
            return
        time.sleep(max(_SECONDS_BETWEEN_LOOKS, 5 * (time.monotonic() - began)))  # A long history is slow to read.


def _draw(facts: dict[str, Any], curve: Curve | None, drawn: int, *, redraws: bool, is_last: bool) -> int:
    """Draw over the last frame's `drawn` lines, and return this one's count. Ctrl-C could not unhide a cursor."""
    screen = console()
    height = max(screen.height - 2, 1) if redraws else None  # For the cursor, and the line that Ctrl-C adds.
    lines = lines_of(facts, curve, screen.width - 1, height, is_ascii=screen.options.ascii_only)
    with screen.capture() as styled:
        screen.print(Text("\n").join(lines), soft_wrap=True)
    if redraws:
        up = f"\r\x1b[{drawn}A" if drawn else ""
        print(up + styled.get().replace("\n", "\x1b[K\n") + "\x1b[J", end="", flush=True)
    else:
        print(styled.get(), end="" if is_last else "\n", flush=True)
    return len(lines)
