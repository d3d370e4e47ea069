"""`--plot`."""

import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainrig import ConfigError, notice, printable, refuse_own_file, writing_output
from trainrig._builtin.comparing.entries import Curve, Entry, differing_by_name
from trainrig._builtin.comparing.labels import name_of, short_keys, short_value

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMATS = (".png", ".svg", ".pdf")
_MOST_NAMED = 10
_LONGEST_LABEL = 70


def check_plot_file(file: Path) -> None:
    if file.suffix.lower() not in _FORMATS:
        raise ConfigError(f"--plot: the file's name ends in .png, .svg or .pdf, unlike {file}.")
    refuse_own_file(file, "--plot")
    if find_spec("matplotlib") is None:
        raise ConfigError("--plot needs matplotlib, which trainrig's extra 'plot' brings: pip install matplotlib")


def write_plot(entries: Sequence[Entry], base: Path, metric: str | None, file: Path) -> None:
    import matplotlib

    # Users' text is neither TeX nor mathtext, and stays text in an SVG.
    as_text: Any = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}
    with matplotlib.rc_context(as_text), warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always", UserWarning)
        drawn = figure(entries, base, metric)
        try:
            with writing_output(file) as stream:
                drawn.savefig(stream, format=file.suffix.lower()[1:], dpi=150, bbox_inches="tight")
        except OSError as error:
            raise ConfigError(f"--plot: cannot write {file}: {error.strerror}.") from None
    for complaint in complaints[:1]:  # It repeats itself for each letter that its font lacks.
        notice(f"matplotlib: {complaint.message}")


def figure(entries: Sequence[Entry], base: Path, metric: str | None) -> "Figure":
    """The first entries get a colour and a name each, and the others are grey."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    metric = metric or next(filter(None, (entry.headline for entry in entries)), None)
    curves = [(entry, curve) for entry in entries if (curve := Curve.of(entry, metric)).points]
    if not curves:
        raise ConfigError(f"--plot: none of these runs has a curve of {metric or 'a loss'}. Name another with --sort.")
    if len(curves) < len(entries):
        notice(f"{len(entries) - len(curves)} of {len(entries)} have no curve of {metric}, and are not in the plot.")
    drawn, keys = Figure(figsize=(7, 4.2)), differing_by_name(entries)
    axes, lines, labels = drawn.add_subplot(), [], []
    for index, (entry, curve) in enumerate(curves):
        steps, means, is_named = list(curve.points), list(curve.points.values()), index < _MOST_NAMED
        colour, marker = f"C{index}" if is_named else "0.8", "o" if len(steps) == 1 else ""
        layer = 3 - index / len(curves)
        (line,) = axes.plot(steps, [each.value for each in means], color=colour, marker=marker, zorder=layer)
        if is_named and len(entry.counted) > 1:
            low, high = ([each.value + sign * (each.spread or 0) for each in means] for sign in (-1, 1))
            axes.fill_between(steps, low, high, color=colour, alpha=0.2, linewidth=0)
        if index <= _MOST_NAMED:
            lines.append(line)
            labels.append(_label(entry, base, keys) if is_named else f"{len(curves) - _MOST_NAMED} more")
    axes.set(xlabel="step", ylabel=printable(metric))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    title = "mean ± standard deviation" if any(len(entry.counted) > 1 for entry, _ in curves) else None
    legend = axes.legend(lines, ["-"] * len(lines), title=title, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for text, label in zip(legend.get_texts(), labels, strict=True):  # A label that starts with _ would be left out.
        text.set(text=label, fontsize="small")
    return drawn


def _label(entry: Entry, base: Path, keys: dict[Path, list[str]]) -> str:
    folder = entry.first.folder.parent
    short = short_keys(keys[folder])
    settings = [f"{short[key]}={short_value(entry.settings[key])}" for key in short if key in entry.settings]
    name = name_of(entry, folder if len(keys) == 1 else base)
    label = printable(f"{name}  {' '.join(settings)}".strip()).replace("\n", " ")
    return label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 1]}…"
