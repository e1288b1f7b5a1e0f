"""Draw the docs' pictures from the results in ./runs: of both demos, and of the reduced paper sweeps."""

from pathlib import Path

from simeon.report import figures
from simeon.report.outcomes import read_rows
from simeon.report.run import read_records

HERE = Path(__file__).parent
RUNS = Path("runs")
PAPER_PANELS = [
    ("noise", "accuracy"),
    ("collusion", "accuracy"),
    ("backdoor", "accuracy"),
    ("backdoor", "backdoor"),
    ("sybils", "backdoor"),
    ("scaling", "backdoor"),
]
LABELS = {"accuracy": "test accuracy", "backdoor": "red cars called frogs"}


def draw_demo(name, picture, weights_under):
    """Draw a demo's accuracy under each rule, beside the weights under one of them."""
    records = {record.header["rule"]: record for record in read_records(RUNS / name)}
    curves = {}
    for rule, record in reversed(records.items()):
        curves["FedAvg" if rule == "mean" else rule] = record.curve("accuracy")
    figure = figures.new(10, 3.6)
    left, right = figure.subplots(1, 2, width_ratios=[2, 3])
    figures.draw_curves(left, curves, "accuracy", LABELS["accuracy"])
    figures.draw_weights(right, records[weights_under])
    figure.savefig(HERE / picture, dpi=110)


def draw_paper():
    """Draw each of the paper's experiments, with the rivals told the true number of attackers."""
    figure = figures.new(11, 5.6)
    for axes, (name, metric) in zip(figure.subplots(2, 3).flat, PAPER_PANELS, strict=True):
        rows = [row for row in read_rows(RUNS / f"paper-{name}-reduced") if "wrong" not in row.scenario]
        outcomes = {row.rule: row.outcome for row in rows} | {"control": rows[0].control}
        curves = {}
        for rule, outcome in outcomes.items():
            values = outcome.values if metric == outcome.metric else outcome.curves[metric]
            curves[rule] = dict(zip(outcome.rounds, values, strict=True))
        figures.draw_curves(axes, curves, metric, LABELS[metric])
        axes.set(title=name, ylim=(0, 0.6))
        axes.get_legend().set_visible(name == "scaling")
    figure.savefig(HERE / "paper.png", dpi=100)


with figures.styled():
    if (RUNS / "demo").exists():
        draw_demo("demo", "demo.png", weights_under="simeon")
    if (RUNS / "demo-private").exists():
        draw_demo("demo-private", "private.png", weights_under="simeon by committee")
    if (RUNS / "paper-noise-reduced").exists():
        draw_paper()
