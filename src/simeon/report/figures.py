"""The reports' figures."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from simeon.federation.record import Record

# Okabe and Ito's colours, which stay apart under colour blindness.
_COLOURS = "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"
_OURS, _ATTACKER = "#0072B2", "#B3261E"
_BLUES = LinearSegmentedColormap.from_list("weights", ["#FFFFFF", "#5B9BD0", "#08264D"])
_WEIGHTS = _BLUES.with_extremes(bad="#D9D9D9")
_MAX_LABELS = 50
STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.hashsalt": "simeon",
    "text.parse_math": False,  # a "$" in someone's name stays a "$"
}


def new(width: float, height: float) -> Figure:
    return Figure(figsize=(width, height), layout="constrained")


def embedded(figure: Figure) -> str:
    """A data URI, so that the page stands alone."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def styled() -> Any:
    return mpl.rc_context(STYLE)


def draw_curves(axes: Axes, curves: Mapping[str, Mapping[int, float]], label: str) -> None:
    """One line a rule, of a measure by round."""
    others, lines = iter(_COLOURS * len(curves)), []
    for number, (name, curve) in enumerate(curves.items()):
        colour, marker = _OURS if name == "simeon" else next(others), "o" if len(curve) == 1 else ""
        style = "--" if number % 2 else "-"  # so that a line shows through the next, where they coincide
        lines += axes.plot(list(curve), list(curve.values()), style, color=colour, marker=marker, lw=1.8)
    axes.set(xlabel="round", ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if "loss" not in label and all(0 <= value <= 1 for curve in curves.values() for value in curve.values()):
        axes.set_ylim(0, 1)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y", alpha=0.25)
    axes.legend(lines, list(curves), frameon=False, fontsize=8)


def clients_of(record: Record) -> list[str]:
    return sorted(
        {client for r in record.rounds for client in [*(r.weights or ()), *r.rejected, *r.attackers]}
    )


def draw_weights(axes: Axes, record: Record) -> None:
    """Clients down, rounds across; an equal share is mid-blue, none is white, and absence is grey."""
    clients, rounds = clients_of(record), record.rounds
    place = {client: i for i, client in enumerate(clients)}
    # A record may lack rounds, as a holder's does for those that it missed.
    by_number = {entry.number: entry for entry in rounds}
    first = min(1, *by_number)
    last = max(by_number)
    grid = np.full((len(clients), last - first + 1), np.nan, np.float32)
    for number, entry in by_number.items():
        weights = entry.weights or {}
        for client, weight in (dict.fromkeys(entry.rejected, 0.0) | weights).items():
            grid[place[client], number - first] = weight * len(weights)
    extent = first - 0.5, last + 0.5, len(clients) - 0.5, -0.5
    image = axes.imshow(grid, _WEIGHTS, vmin=0, vmax=2.5, aspect="auto", interpolation="none", extent=extent)
    shown: Sequence[int] = range(0, len(clients), -(-len(clients) // _MAX_LABELS))
    attackers = {client for entry in rounds for client in entry.attackers}
    names = [("attacker  " if clients[i] in attackers else "") + clients[i][:32] for i in shown]
    axes.set_yticks(shown, names, fontsize=7.5)
    for i, text in zip(shown, axes.get_yticklabels(), strict=True):
        text.set_color(_ATTACKER if clients[i] in attackers else "black")
    axes.set_xlabel("round")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[:].set_visible(True)
    bar = axes.figure.colorbar(image, ax=axes, ticks=[0, 1, 2], label="weight", aspect=30)
    bar.ax.set_yticklabels(["none", "equal", "double"])


def weights_height(record: Record) -> float:
    return 1 + 0.15 * min(len(clients_of(record)), _MAX_LABELS)
