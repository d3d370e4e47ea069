"""`engine sweep`."""

import os
from typing import Annotated

import typer

from trainrig_sweep import _sweep


def sweep(
    sources: Annotated[
        list[str], typer.Argument(metavar="CONFIG... [KEY=A,B...]", help="Commas list the values to try.")
    ],
    resume: Annotated[bool, typer.Option("--resume", help="Continue or join the newest sweep, if any.")] = False,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Resume, and run what failed again.")] = False,
) -> None:
    """Train a grid of settings, or the search in the config's sweep section."""
    if _sweep.sweep(*sources, resume=resume, retry_failed=retry_failed).status == "interrupted":
        raise typer.Exit(os.EX_TEMPFAIL)
