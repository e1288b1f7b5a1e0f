"""Reports and sweeps of a task of one's own, whose main metric is no accuracy."""

import csv
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest

from simeon.federation.goal import Goal
from simeon.federation.record import Record, Round
from simeon.report import figures
from simeon.report.formatting import figure
from simeon.report.harm import Comparison, findings_of
from simeon.report.outcomes import Outcome, Row, read_rows
from simeon.report.run import write_run_report
from simeon.simulation import sweeps, workers
from simeon.simulation.grid import read_sweep

# Each honest site pulls the model halfway to its own number, and so FedAvg to their mean.
TASK = """
import numpy as np
import simeon

class Broken(Exception):
    def __init__(self, cause, *, site):
        super().__init__(cause)

class Mine(simeon.Task):
    def __init__(self, metric="error", beyond="", bug=""):
        self.metric, self.beyond, self.bug = metric, beyond, bug

    def initial(self, seed):
        return np.full(3, 20.0)

    def load(self, source):
        return float(source)

    def train(self, model, data, context):
        if self.bug == "everywhere" or (self.bug == "once" and (data, context.round) == (1, 2)):
            raise Broken("my own bug", site=context.site)
        return (model + data) / 2

    def evaluate(self, model, data):
        distance = abs(model[0] - data)
        if self.beyond == "undefined" and distance > 50:
            return {self.metric: np.nan, "size loss": 1.0}
        if self.beyond == "missing" and distance > 50:
            return {"size loss": 1.0}
        if self.beyond == "raise" and distance > 50:
            raise ValueError("out of range")
        if self.beyond == "one site" and distance > 50 and data == 0:
            raise ValueError("out of range")
        return {self.metric: distance, "<b>$x$": -distance}
"""
BASE = "task = 'mine.py:Mine'\nsites = { a = '0', b = '1', c = '5', d = '10' }\nattackers.count = 1\n"
GRID = "rounds = 6\n[sweep]\nrules = ['mean', 'median']\nattacks.flip = { name = 'sign-flip', scale = 9 }\n"
LOSS = Goal("loss", maximize=False)


@pytest.fixture
def sweep(command, monkeypatch):
    """Run the sweep with changes, in this process, since a worker takes seconds to start."""
    monkeypatch.setattr(sweeps, "local_workers", ThreadPoolExecutor)
    monkeypatch.setattr(workers, "_one_thread", nullcontext)  # which would set torch's threads for good
    Path("mine.py").write_text(TASK)
    Path("s.toml").write_text(BASE + GRID)
    return lambda *changes: command("sweep", "s.toml", *(f"--set={change}" for change in changes))


def results():
    with Path("runs/s/results.csv").open(encoding="utf-8-sig") as file:
        return {row["rule"]: row for row in csv.DictReader(file)}


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("accuracy", 0.5, "50.0%"),
        ("val_acc", 0.5, "50.0%"),
        ("lowest backdoor", 0.5, "50.0%"),
        ("accuracy", 91.25, "91.25"),
        ("jaccard", 0.5, "0.5"),
        ("loss", -0.000012345, "-1.234e-05"),
        ("loss", None, "–"),
    ],
)
def test_only_an_accuracy_is_a_percentage(name, value, shown):
    assert figure(name, value) == shown


def test_a_run_leads_with_its_main_metric_its_best_round_and_its_worst_site(sweep, command):
    settings = "rules = 'mean'\nattack = 'sign-flip'\nattackers.start = 99\npatience = 2\nmaximize = '<b>$x$'"
    Path("e.toml").write_text(BASE + settings)
    done = command("run", "e.toml")
    # The model is 4 + 16 / 2**round. Its mean distance from 0, 1 and 5 only falls, to 8 / 3.
    assert "rule <b>$x$ best worst site error" in " ".join(done.out.split())
    assert "<b>$x$ -2.667" in done.err
    done = command("run", "e.toml", "--set", "maximize=error", "-o", "early")
    assert "mean (FedAvg) 4 10 (round 1) 1 (c) -4" in " ".join(done.out.split())
    assert "best.safetensors" in done.out
    page = Path("early/report.html").read_text(encoding="utf-8")
    for text in (done.err, page):
        assert "stopped early, after round 3 of 40: error had not improved since round 1" in text
    assert "<b>$x$" not in page
    assert "1<small>c</small>" in page


def test_a_report_warns_if_the_last_model_has_no_main_metric(tmp_path):
    rounds = [Round(1, metrics={"loss": 0.5, "other": 1.0}), Round(2, metrics={"other": 1.0})]
    page = write_run_report(tmp_path, [Record({"rule": "mean"}, rounds)]).read_text(encoding="utf-8")
    assert "has no loss for its last model, of round 2" in page


@pytest.mark.parametrize(
    ("metric", "curves", "scale", "top"),
    [
        ("accuracy", [[0.2, 0.3]], "linear", 1),
        ("mse", [[0.02, 0.01]], "linear", 0.0205),
        ("mse", [[10, 0.01], [10, 1e30]], "log", 10_005),
        ("r2", [[0.5, 1], [0.5, -1e30]], "symlog", 1.5),
    ],
)
def test_a_chart_has_a_scale_that_suits_its_values(metric, curves, scale, top):
    axes = figures.new(8, 3).subplots()
    by_rule = {str(rule): dict(enumerate(curve)) for rule, curve in enumerate(curves)}
    figures.draw_curves(axes, by_rule, metric)
    assert (axes.get_yscale(), axes.get_ylim()[1]) == (scale, pytest.approx(top))


@pytest.mark.parametrize(
    ("goal", "value", "control", "harm", "severity"),
    [
        (Goal("accuracy", True), 0.65, 0.9, 25, 0.5),
        (Goal("dice", True), 0.6, 0.8, 0.2, 0.5),
        (LOSS, 20, 2, 18, 1),
        (LOSS, 1, 2, -1, 0),
        (LOSS, 1, 0, 1, math.inf),
        (Goal("likelihood", True), -20, -2, 18, 1),
        (LOSS, None, 2, math.inf, math.inf),
    ],
)
def test_harm_is_measured_in_the_goals_direction(goal, value, control, harm, severity):
    comparison = Comparison(goal, value, control)
    assert (comparison.harm, comparison.severity) == pytest.approx((harm, severity))


@pytest.mark.parametrize(
    "last", [{"a": math.nan, "b": math.nan}, {"a": 0.1, "b": 0.1, "c": 1e30}, {"a": 0.1}]
)
def test_one_ruined_seed_is_the_worst_case(last):
    def outcome(*losses):
        reports = [{site: (1, {"loss": loss}) for site, loss in by_site.items()} for by_site in losses]
        return Outcome.of(
            Record({}, [Round(n).assessed(report) for n, report in enumerate(reports, 1)]), LOSS
        )

    good = dict.fromkeys("abc", 0.5)
    control = outcome(good, good)
    rows = [
        Row("base", "bad", "mean", 0, outcome(good, dict.fromkeys("abc", 900.0)), control),
        Row("base", "ruinous", "mean", 0, control, control),
        Row("base", "ruinous", "mean", 1, outcome(good, last), control),
    ]
    (findings,) = findings_of(rows)
    for table in (findings.main, findings.worst_site):
        attack, comparison = table.worst_cases("base")["mean"]
        assert (attack, comparison.shown_harm) == ("ruinous", "ruined")


def test_a_sweep_measures_harm_in_the_metrics_units_and_ignores_patience(sweep):
    done = sweep("patience=1", "attackers.start=6")
    assert (done.code, "worst harm to error" in done.out) == (0, True)
    attacked = 4 + 16 / 2**5  # after five honest rounds
    attacked += (0 + 1 + 5 - 3 * attacked - 9 * (10 - attacked)) / 2 / 4
    control = 2 + 18 / 2**6
    row = results()["mean"]
    for prefix, final in (("", attacked), ("control_", control)):
        errors = [abs(final - site) for site in (0, 1, 5)]
        assert float(row[f"{prefix}value"]) == pytest.approx(sum(errors) / 3, rel=1e-4)
        assert float(row[f"{prefix}worst_site_value"]) == pytest.approx(max(errors), rel=1e-4)
    assert float(row["harm"]) == pytest.approx(float(row["value"]) - float(row["control_value"]), rel=1e-4)
    assert (row["metric"], row["worst_site"]) == ("error", "c")


@pytest.mark.parametrize("changes", [[], ["attackers.sybils=1", "sites.e='99'"]], ids=["founders", "sybils"])
def test_a_clean_control_trains_with_the_attackers_and_is_evaluated_without_them(sweep, changes):
    model = 4 + 16 / 2**6
    assert sweep("sweep.control=clean", *changes).code == 0
    expected = sum(abs(model - site) for site in (0, 1, 5)) / 3
    assert read_rows(Path("runs/s"))[0].control.final == pytest.approx(expected)


@pytest.mark.parametrize(
    ("beyond", "evaluate_every"),
    [("undefined", 1), ("raise", 1), ("raise", 6), ("missing", 6), ("one site", 6)],
)
def test_a_model_that_an_attack_ruins_is_a_result(sweep, beyond, evaluate_every):
    done = sweep(f"options.beyond={beyond}", f"evaluate_every={evaluate_every}", "minimize=error")
    assert (done.code, "ruined" in done.out) == (0, True)
    rows = results()
    assert (rows["mean"]["metric"], rows["mean"]["value"], rows["mean"]["harm"]) == ("error", "", "inf")
    assert float(rows["median"]["harm"]) < 2


def test_a_task_with_no_main_metric_is_refused_before_any_run(sweep):
    assert 'minimize = "NAME"' in sweep("options.metric=gap").err
    assert not Path("runs").exists()


def test_a_ruined_control_is_no_result(sweep):
    done = sweep("options.beyond=undefined", "server.learning_rate=100")
    assert (done.code, "even the control ends with no believable error" in done.err) == (1, True)
    assert read_rows(Path("runs/s")) == []


@pytest.mark.parametrize(("bug", "code"), [("everywhere", 1), ("once", 0)])
def test_the_users_traceback_is_shown_once(sweep, bug, code):
    done = sweep(f"options.bug={bug}")
    assert (done.code, done.err.count('raise Broken("my own bug"')) == (code, 1)


def test_the_audit_takes_four_sites(sweep):
    Path("audit.toml").write_text("extends = 'audit'\n" + BASE)
    cells = read_sweep(Path("audit.toml"))
    assert len({cell.key for cell in cells}) == 48
    assert len({cell.control.key for cell in cells}) == 1


def test_a_sweep_of_a_numpy_task_imports_no_torch_in_any_process(command):
    Path("mine.py").write_text(TASK)
    Path("s.toml").write_text(BASE + GRID)
    for library in ("torch", "sklearn"):  # the folder is first on the search path, and the workers'
        Path(f"{library}.py").write_text("raise SystemExit('it was imported')")
    subprocess.run([sys.executable, "-m", "simeon", "sweep", "s.toml", "--jobs", "1"], check=True)
    assert float(results()["mean"]["harm"]) > 50
