"""Leaves the process quickly."""

import gc
import os
import sys
from contextlib import suppress
from typing import NoReturn


def skip_last_collection() -> None:
    """Spare the second that Python would spend collecting torch's objects as it exits.

    Not if nanobind is loaded, as by triton: it would print each of its objects that is left.
    """
    if any(each.__module__ == "nanobind" for each in type.__subclasses__(type)):
        gc.unfreeze()
    else:
        gc.freeze()


def exit_at_once(status: int) -> NoReturn:
    """Exit with no cleanup, and kill the loader's workers."""
    try:
        if multiprocessing := sys.modules.get("multiprocessing"):
            for child in multiprocessing.active_children():
                child.kill()
        if os.isatty(1):
            with suppress(OSError):
                os.write(1, b"\x1b[?25h\n")  # The progress bar hides the cursor.
    finally:
        os._exit(status)
