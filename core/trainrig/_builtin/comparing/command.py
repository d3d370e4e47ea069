"""Finds the runs, picks and orders them, and shows them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from trainrig import ConfigError, listed, listed_runs, local_path, notice, say
from trainrig._builtin.comparing import formats, selection
from trainrig._builtin.comparing.entries import Entry, means
from trainrig._builtin.comparing.labels import name_of
from trainrig._builtin.comparing.plot import check_plot_file, write_plot
from trainrig._builtin.comparing.table import show_table


def runs(
    work_dir: Annotated[str, typer.Argument(help="Or the folder of one name.")] = "runs",
    sort: Annotated[
        str | None, typer.Option(metavar="METRIC", help="The best first, or as in METRIC:max. A setting sorts upwards.")
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUE",
            help="Only these runs, by a setting, a metric, name, version, status or step. Also !=, <, <=, > and >=.",
        ),
    ] = None,
    mean_over: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="Average the runs that differ only in this, such as seed.")
    ] = None,
    as_json: Annotated[
        bool,
        typer.Option(
            "--json",
            help="Print a list of objects with folder, name, version, status, step, metrics, best, settings, parent, "
            "error and job. A mean adds spread and runs. NaN is null.",
        ),
    ] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, escaped so that no spreadsheet runs it.")] = False,
    plot: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Draw the sorted or else the monitored metric as .png, .svg or .pdf, with the first ten runs named. "
            "It needs the extra plot.",
        ),
    ] = None,
) -> None:
    """List and compare the runs in a folder."""
    if as_json and as_csv:
        raise ConfigError("--json and --csv both print the runs. Give one.")
    if plot:
        check_plot_file(plot)
    base = local_path(work_dir).resolve()
    runs = everything = listed_runs(base)
    keys, metric = selection.Keys(everything), None
    if not everything:  # There are no keys to check the flags against.
        sort = where = mean_over = None
    for condition in where or ():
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
    if as_json:
        formats.print_json(entries)
    elif as_csv:
        formats.print_csv(entries)
    elif entries:
        show_table(entries, base, metric)
    else:
        say(f"None of the {len(everything)} runs fits --where." if everything else f"There are no runs in {work_dir}.")


def _mention_gaps(entries: Sequence[Entry], base: Path) -> None:
    """Tell of a metric that only some runs of a mean have, as when only some of the seeds were tested."""
    for entry in entries:
        counts = {name: sum(name in run.record.metrics for run in entry.counted) for name in entry.metrics}
        if gaps := [f"{name} over {count}" for name, count in counts.items() if count < len(entry.counted)]:
            notice(f"{name_of(entry, base)} has {len(entry.counted)} runs, but is a mean of {listed(gaps, 3)}.")
