"""Alternating runs, and tables of medians with their spread."""

import gc
import os
import pty
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, contextmanager


@contextmanager
def on_a_terminal():
    """Output goes to a terminal that nobody looks at, so that every progress bar is really drawn."""
    reader, writer = pty.openpty()
    drain = subprocess.Popen(["cat"], stdin=reader, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    sys.stdout.flush()
    saved = {number: os.dup(number) for number in (1, 2)}
    try:
        for number in saved:
            os.dup2(writer, number)
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        for number, original in saved.items():
            os.dup2(original, number)
        drain.kill()
        drain.wait()
        for descriptor in (reader, writer, *saved.values()):
            os.close(descriptor)


def timed(work):
    def measure():
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return measure


def alternate(contenders, rounds, warm_up=True):
    """Each contender returns its seconds. They take turns, each time in a new folder."""
    seconds = {name: [] for name in contenders}
    for _ in range(rounds + warm_up):
        for name, measure in contenders.items():
            gc.collect()
            with tempfile.TemporaryDirectory() as folder, chdir(folder), on_a_terminal():
                seconds[name].append(measure())
    return {name: values[warm_up:] for name, values in seconds.items()}


def table(title, seconds, unit, scale, against):
    """Ratios are medians of the ratios within each round."""
    print(f"\n### {title}\n")
    print(f"| | {unit} | range |" + "".join(f" ratio to {name} |" for name in against))
    print("|---" * (3 + len(against)) + "|")
    for name, values in seconds.items():
        low, middle, high = (f"{pick(values) * scale:.4g}" for pick in (min, statistics.median, max))
        ratios = [statistics.median(a / b for a, b in zip(values, seconds[other], strict=True)) for other in against]
        print(f"| {name} | {middle} | {low} to {high} |" + "".join(f" {r:.3g} |" for r in ratios), flush=True)
