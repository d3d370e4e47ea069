"""Finds the runs, picks and orders them, and shows them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from trainrig._cli.comparing import formats, selection
from trainrig._cli.comparing.entries import Entry, listed_runs, means
from trainrig._cli.comparing.plot import check_plot_file, write_plot
from trainrig._cli.comparing.table import show_table
from trainrig._terminal import say


def show_runs(
    work_dir: Path,
    *,
    sort: str | None,
    conditions: Sequence[str],
    mean_over: Sequence[str],
    form: Literal["table", "json", "csv"],
    plot: Path | None,
) -> None:
    if plot:
        check_plot_file(plot)
    base = work_dir.resolve()
    runs = everything = listed_runs(base)
    keys, metric = selection.Keys(everything), None
    if not everything:  # There are no keys to check the flags against.
        sort, conditions, mean_over = None, (), ()
    for condition in conditions:
        runs = selection.where(runs, condition, keys)
    entries = [Entry([run], run.settings) for run in runs]
    if mean_over:
        words = [word for each in mean_over for word in each.split(",")]
        entries = means(runs, [keys.find(word, "--mean-over", keys.settings) for word in words])
    if sort:
        key = keys.find(sort, "--sort", keys.metrics, keys.settings)
        metric = key if key in keys.metrics else None
        entries = selection.by_metric(entries, key) if metric else selection.by_setting(entries, key)

    if plot:
        write_plot(entries, base, metric, plot)
    if form == "json":
        formats.print_json(entries)
    elif form == "csv":
        formats.print_csv(entries)
    elif entries:
        show_table(entries, base, metric)
    else:
        say(f"None of the {len(everything)} runs fits --where." if everything else f"There are no runs in {work_dir}.")
