"""The report of one experiment: did training work, and who was trusted?"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from simeon.errors import FileError
from simeon.federation.goal import Goal
from simeon.federation.record import Record
from simeon.federation.recorder import RECORD_FILE
from simeon.privacy.soundness import IN_THE_CLEAR
from simeon.report import figures
from simeon.report.pages import write_page
from simeon.report.sites import MAX_METRICS, SiteTables, Suspect, find_suspects
from simeon.report.summary import Summary, main_goal, shown_metrics, worst_site_by_round

_CLASSIFIER_LABELS = {
    "accuracy": "Test accuracy",
    "backdoor": "Backdoor success",
    "unseen": "Backdoor on unseen images",
    "public accuracy": "Accuracy on public examples",
    "tuned": "Accuracy when fine-tuned",
}


@dataclass(frozen=True)
class _Run:
    """All that the page shows of the run under one rule."""

    record: Record
    summary: Summary
    suspects: list[Suspect]
    sites: SiteTables
    weights_image: str | None


def read_records(folder: Path) -> list[Record]:
    """Return each rule's record in the folder. Raises a FileError if there is none, or one is damaged."""
    records = []
    for path in sorted(folder.glob(f"*/{RECORD_FILE}")):
        record = Record.read(path)
        if not isinstance(record.header.get("rule"), str):
            raise FileError(f"the run record {path} is damaged: its header names no rule")
        records.append(record)
    if not records:
        raise FileError(f"{folder} holds no run and no sweep")
    return records


def write_run_report(folder: Path, records: Sequence[Record]) -> Path:
    """Write the report of an experiment's runs, one for each rule, into the folder. Return its path."""
    experiment = records[0].header.get("experiment")
    goal = main_goal(records)
    metrics = shown_metrics(records, MAX_METRICS)
    # A task's metrics are shown under the names that its author gave them.
    labels = {} if experiment and experiment.get("task") else _CLASSIFIER_LABELS
    runs = []
    charts = {}
    with figures.styled():
        for metric in metrics:
            if any(record.curve(metric) for record in records):
                charts[metric] = _draw_metric(records, metric, labels.get(metric, metric), goal)
        for record in records:
            image = _draw_weights(record)
            runs.append(_Run(record, Summary.of(record), find_suspects(record), SiteTables.of(record), image))
    return write_page(
        folder,
        "run.html",
        runs=runs,
        goal=goal,
        metrics=metrics,
        labels=labels,
        charts=charts,
        has_best_models=any(folder.glob("*/best.safetensors")),
        privacy=_rules_by_statement(records),
        experiment=experiment,
        setting=_describe(experiment) if experiment else None,
        settings=json.dumps(experiment, indent=2, ensure_ascii=False),
    )


def _draw_metric(records: Sequence[Record], metric: str, label: str, goal: Goal | None) -> str:
    """Return the chart of a metric under each rule. That of the main metric has the worst site's too."""
    curves = {}
    worst_sites = {}
    for record in records:
        rule = record.header["rule"]
        curve = record.curve(metric)
        if curve:
            curves[rule] = curve
        if curve and goal is not None and metric == goal.metric:
            worst_sites[rule] = {worst.round: worst.value for worst in worst_site_by_round(record, goal)}
    figure = figures.new(8, 3)
    figures.draw_curves(figure.subplots(), curves, metric, label, worst_sites)
    return figures.embedded(figure)


def _draw_weights(record: Record) -> str | None:
    if not any(entry.weights for entry in record.rounds):
        return None
    figure = figures.new(8, figures.weights_height(record))
    figures.draw_weights(figure.subplots(), record)
    return figures.embedded(figure)


def _rules_by_statement(records: Sequence[Record]) -> dict[tuple[str, ...], list[str]]:
    """Return each statement of who can learn what, with the rules for which it holds."""
    rules: dict[tuple[str, ...], list[str]] = {}
    for record in records:
        statement = tuple(record.header.get("privacy", [IN_THE_CLEAR]))
        rules.setdefault(statement, []).append(record.header["rule"])
    return rules


def _describe(experiment: Mapping[str, Any]) -> str:
    """Return two sentences: who trains what, and who attacks."""
    clients = experiment["clients"]
    attackers = experiment["attackers"]
    data = experiment.get("data")  # a task of the user's has none
    population = clients["count"] + clients["late"] + attackers["sybils"]
    if data is None or experiment.get("task"):
        workload = f"{population} sites, with the task {Path(experiment['task']).name}."
    elif data["partition"] == "iid":
        workload = f"{population} clients, {data['name']} data."
    else:
        workload = f"{population} clients, {data['name']} data with the {data['partition']} partition."
    malicious = attackers["count"] + attackers["sybils"]
    if malicious and not attackers["absent"]:
        return f"{workload} The attack is {experiment['attack']['name']}, by {malicious} of them."
    return f"{workload} No attack is staged."
