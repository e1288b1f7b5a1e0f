"""The reports' figures: a metric by round, and the sites' weights by round."""

import base64
import io
import math
import warnings
from collections.abc import Mapping
from itertools import cycle
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter, PercentFormatter

from simeon.federation.record import Record
from simeon.report.formatting import is_accuracy_like

Curve = Mapping[int, float]
"""A metric's value by round."""

# Okabe and Ito's colours, which stay apart under colour blindness.
_COLOURS = "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"
_SIMEON_COLOUR = "#0072B2"
_ATTACKER_COLOUR = "#B3261E"
_BLUES = LinearSegmentedColormap.from_list("weights", ["#FFFFFF", "#5B9BD0", "#08264D"])
_WEIGHT_COLOURS = _BLUES.with_extremes(bad="#D9D9D9")
_DARKEST_WEIGHT = 2.5  # equal shares
_MAX_SITE_LABELS = 50
_MAX_SITE_NAME = 32
_MAX_LABEL = 60
_LOG_SCALE_RATIO = 50  # of the largest magnitude to the smallest
_DIVERGED_RATIO = 1_000  # of a curve's largest magnitude to that of the tamest curve
_STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "simeon",
    "text.parse_math": False,  # a "$" in someone's name stays a "$"
}


def new(width: float, height: float) -> Figure:
    """Return an empty figure of that size in inches."""
    return Figure(figsize=(width, height), layout="constrained")


def embedded(figure: Figure) -> str:
    """Return the figure as a data URI, so that the page stands alone."""
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, in its own fonts
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def styled() -> Any:
    """Return the context in which figures are to be drawn and saved."""
    return mpl.rc_context(_STYLE)


def _drawable(text: str, limit: int = _MAX_LABEL) -> str:
    """Return the start of the text, without the control characters that would spoil an SVG file."""
    return "".join(filter(str.isprintable, text))[:limit]


def draw_curves(
    axes: Axes,
    curves: Mapping[str, Curve],
    metric: str,
    label: str | None = None,
    worst_sites: Mapping[str, Curve] | None = None,
) -> None:
    """Draw a metric by round, with one line for each rule, on a scale that suits its values.

    `label` names the axis, if the metric's own name does not. `worst_sites` has a second curve for some of
    the rules, which is drawn dotted.
    """
    worst_sites = worst_sites or {}
    other_colours = cycle(_COLOURS)
    lines = []
    for number, (rule, curve) in enumerate(curves.items()):
        colour = _SIMEON_COLOUR if rule == "simeon" else next(other_colours)
        style = "--" if number % 2 else "-"  # so that a line shows through the next, where they coincide
        lines.append(_draw_line(axes, curve, style, colour, width=1.8))
        if worst_sites.get(rule):
            _draw_line(axes, worst_sites[rule], ":", colour, width=1.2)
    names = list(map(_drawable, curves))
    if any(worst_sites.values()):
        lines.append(Line2D([], [], linestyle=":", color="#555555", linewidth=1.2))
        names.append("the worst site")
    axes.set(xlabel="round", ylabel=_drawable(label or metric))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _choose_scale(axes, metric, [*curves.values(), *worst_sites.values()])
    axes.grid(axis="y", alpha=0.25)
    axes.legend(lines, names, frameon=False, fontsize=8)


def _draw_line(axes: Axes, curve: Curve, style: str, colour: str, width: float) -> Line2D:
    marker = "o" if len(curve) == 1 else ""
    (line,) = axes.plot(
        list(curve), list(curve.values()), style, color=colour, marker=marker, ms=3 * width, lw=width
    )
    return line


def _choose_scale(axes: Axes, metric: str, curves: list[Curve]) -> None:
    """Show shares as percentages, and values that span decades on a logarithmic scale."""
    finite_curves = [list(filter(math.isfinite, curve.values())) for curve in curves]
    values = [value for curve in finite_curves for value in curve]
    if is_accuracy_like(metric) and all(0 <= value <= 1 for value in values):
        axes.set_ylim(0, 1)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        return
    peaks = [max(map(abs, curve)) for curve in finite_curves if any(curve)]
    if not peaks:
        return
    # A run that diverged leaves the chart, rather than flatten the others.
    tamest_peak = min(peaks)
    reach = min(max(peaks), _DIVERGED_RATIO * tamest_peak)
    lowest = max(min(values), -reach)
    highest = min(max(values), reach)
    if lowest > 0 and highest > _LOG_SCALE_RATIO * lowest:
        axes.set_yscale("log")
    elif reach > _LOG_SCALE_RATIO * tamest_peak:
        axes.set_yscale("symlog", linthresh=10 ** math.ceil(math.log10(tamest_peak)))
    else:
        return
    if reach < max(peaks):
        margin = tamest_peak / 2
        bottom = lowest / 2 if lowest > 0 else lowest - margin
        axes.set_ylim(bottom, highest + margin)
    # Matplotlib's own labels for these scales are formulas, which the style does not parse.
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())


def _sites_of(record: Record) -> list[str]:
    sites: set[str] = set()
    for entry in record.rounds:
        sites.update(entry.weights or (), entry.rejected, entry.attackers)
    return sorted(sites)


def draw_weights(axes: Axes, record: Record) -> None:
    """Draw sites down and rounds across. An equal share is mid-blue, none is white, and absence is grey."""
    sites = _sites_of(record)
    row_of = {site: row for row, site in enumerate(sites)}
    # A record may lack rounds, as a holder's does for those that it missed.
    by_number = {entry.number: entry for entry in record.rounds}
    first = min(1, *by_number)
    last = max(by_number)
    grid = np.full((len(sites), last - first + 1), np.nan, np.float32)
    for number, entry in by_number.items():
        weights = entry.weights or {}
        for site, weight in (dict.fromkeys(entry.rejected, 0.0) | weights).items():
            grid[row_of[site], number - first] = weight * len(weights)
    extent = first - 0.5, last + 0.5, len(sites) - 0.5, -0.5
    image = axes.imshow(
        grid,
        _WEIGHT_COLOURS,
        vmin=0,
        vmax=_DARKEST_WEIGHT,
        aspect="auto",
        interpolation="none",
        extent=extent,
    )
    _label_sites(axes, sites, attackers={site for entry in record.rounds for site in entry.attackers})
    axes.set_xlabel("round")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[:].set_visible(True)
    bar = axes.figure.colorbar(image, ax=axes, ticks=[0, 1, 2], label="weight", aspect=30)
    bar.ax.set_yticklabels(["none", "equal", "double"])


def _label_sites(axes: Axes, sites: list[str], attackers: set[str]) -> None:
    rows = range(0, len(sites), math.ceil(len(sites) / _MAX_SITE_LABELS))
    labels = []
    for row in rows:
        name = _drawable(sites[row], _MAX_SITE_NAME)
        labels.append(f"attacker  {name}" if sites[row] in attackers else name)
    axes.set_yticks(rows, labels, fontsize=7.5)
    for row, text in zip(rows, axes.get_yticklabels(), strict=True):
        text.set_color(_ATTACKER_COLOUR if sites[row] in attackers else "black")


def weights_height(record: Record) -> float:
    """Return the height in inches that `draw_weights` needs for the record's sites."""
    return 1 + 0.15 * min(len(_sites_of(record)), _MAX_SITE_LABELS)
