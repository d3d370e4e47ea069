"""Leaves the process without waiting for anything."""

import os
import sys
from contextlib import suppress
from typing import NoReturn


def exit_at_once(status: int) -> NoReturn:
    """Loader workers go too."""
    try:
        if multiprocessing := sys.modules.get("multiprocessing"):
            for child in multiprocessing.active_children():
                child.kill()
        if os.isatty(1):
            with suppress(OSError):
                os.write(1, b"\x1b[?25h\n")  # The progress bar hides the cursor.
    finally:
        os._exit(status)
