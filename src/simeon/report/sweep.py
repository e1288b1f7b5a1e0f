"""The report of a sweep: worst-case heat maps, curves, and every cell as CSV."""

import csv
import io
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from simeon.report import figures
from simeon.report.outcomes import Outcome, Row, averaged, worst
from simeon.report.pages import write_page
from simeon.storage import write_text

CSV_FILE = "results.csv"


def _text(value: str) -> str:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value


def _csv(rows: Sequence[Row]) -> str:
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow([
        "scenario", "attack", "rule", "seed", "accuracy", "control_accuracy", "loss_points",
        "backdoor", "control_backdoor", "attackers_weight", "alarms", "skipped_rounds",
    ])  # fmt: skip
    for row in rows:
        run, control = row.outcome, row.control
        numbers = [
            row.seed, run.accuracy[-1], control.accuracy[-1], row.loss,
            run.backdoor, control.backdoor, run.attackers_share, run.alarms, run.skipped,
        ]  # fmt: skip
        texts = map(_text, (row.scenario, row.attack, row.rule))
        writer.writerow([*texts, *("" if number is None else round(number, 4) for number in numbers)])
    return "\ufeff" + buffer.getvalue()  # without the mark, Excel misreads names outside ASCII


def _shade(points: float) -> str:
    """White for no harm, to deep red for 50 points."""
    heat = min(max(points, 0) / 50, 1) ** 0.5
    return f"background:hsl(8 75% {100 - 58 * heat:.0f}%);color:{'#fff' if heat > 0.75 else '#111'}"


def _mean_accuracy(runs: Sequence[Outcome]) -> dict[int, float]:
    """By round, over the runs that were measured in it."""
    by_round = defaultdict(list)
    for run in runs:
        for number, accuracy in zip(run.rounds, run.accuracy, strict=True):
            by_round[number].append(accuracy)
    return {number: fmean(by_round[number]) for number in sorted(by_round)}


def _worst_curves(rows: Sequence[Row], attacks: dict[str, tuple[str, float]]) -> str:
    """Each rule under its own worst attack, and the control, as means over seeds."""
    outcomes = {
        rule: [row.outcome for row in rows if (row.rule, row.attack) == (rule, attack)]
        for rule, (attack, _) in attacks.items()
    }
    outcomes["honest clients alone"] = list({row.seed: row.control for row in rows}.values())
    curves = {rule: _mean_accuracy(runs) for rule, runs in outcomes.items()}
    figure = figures.new(8, 3)
    figures.draw_curves(figure.subplots(), curves, "test accuracy")
    return figures.embedded(figure)


def write_sweep_report(folder: Path, rows: Sequence[Row]) -> Path:
    write_text(folder / CSV_FILE, _csv(rows))
    losses, gains = averaged(rows, "loss"), averaged(rows, "backdoor_gain")
    with figures.styled():
        curves = {
            scenario: _worst_curves([row for row in rows if row.scenario == scenario], attacks)
            for scenario, attacks in worst(losses).items()
        }
    return write_page(
        folder,
        "sweep.html",
        cells=len(rows),
        seeds=sorted({row.seed for row in rows}),
        rules=list(dict.fromkeys(row.rule for row in rows)),
        losses=losses,
        gains=gains,
        worst=worst,
        curves=curves,
        shade=_shade,
    )
