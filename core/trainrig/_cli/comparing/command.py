"""Finds the runs, picks and orders them, and shows them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from trainrig._base.errors import listed
from trainrig._base.terminal import notice, say
from trainrig._cli.comparing import formats, selection
from trainrig._cli.comparing.entries import Entry, listed_runs, means
from trainrig._cli.comparing.labels import name_of
from trainrig._cli.comparing.plot import check_plot_file, write_plot
from trainrig._cli.comparing.table import show_table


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
        entries = means(runs, [keys.find(word, "--mean-over", keys.settings) for word in words], everything)
        _mention_gaps(entries, base)
    if sort:
        word, mode = selection.split_mode(sort)
        key = keys.find(word, "--sort", keys.metrics, keys.settings)
        metric = key if key in keys.metrics else None
        entries = selection.by_metric(entries, key, mode) if metric else selection.by_setting(entries, key, mode)

    if plot and not entries:
        notice(f"There is no run to draw, so {plot} is not written.")
    elif plot:
        write_plot(entries, base, metric, plot)
    if form == "json":
        formats.print_json(entries)
    elif form == "csv":
        formats.print_csv(entries)
    elif entries:
        show_table(entries, base, metric)
    else:
        say(f"None of the {len(everything)} runs fits --where." if everything else f"There are no runs in {work_dir}.")


def _mention_gaps(entries: Sequence[Entry], base: Path) -> None:
    """Such as a test that only some of the seeds have had."""
    for entry in entries:
        counts = {name: sum(name in run.record.metrics for run in entry.counted) for name in entry.metrics}
        if gaps := [f"{name} over {count}" for name, count in counts.items() if count < len(entry.counted)]:
            notice(f"{name_of(entry, base)} has {len(entry.counted)} runs, but is a mean of {listed(gaps, 3)}.")
