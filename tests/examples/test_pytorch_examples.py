"""The PyTorch examples, under the committee with one faulty site. Other seeds chose their settings."""

import importlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import segmentation

import simeon

EXAMPLES = Path(__file__).parents[2] / "examples"


def compare(task, rounds, metric, seed=7):
    """Return the metric at first, without the faulty site, under the committee, and under the mean."""
    honest = {f"site {number}": task.load(str(number)) for number in range(70, 74)}
    sites = honest | {"faulty": task.load("74")}
    settings = {"rounds": rounds, "seed": seed, "evaluate_every": rounds}
    fault = {"attack": simeon.attacks.SignFlip(scale=5), "attackers": ["faulty"]}
    first = task.evaluate(task.initial(seed), honest["site 70"])[metric]
    without = simeon.simulate(task, honest, rule="mean", **settings)
    run = simeon.simulate(task, sites, mode="committee", **fault, **settings)
    plain = simeon.simulate(task, sites, rule="mean", **fault, **settings)
    assert list(run.site_metrics) == list(honest)
    assert "faulty" in run.rounds[-1].reasons
    return first, without.metrics[metric], run.metrics[metric], plain.metrics[metric]


@pytest.mark.long
def test_segmentation_comes_close_to_its_run_without_the_faulty_site():
    # One seed's Dice varies by more than the margin below, whoever takes part.
    runs = [compare(segmentation.task, 20, "dice", seed) for seed in (7, 8, 9)]
    first, without, committee, mean = np.mean(runs, axis=0)
    assert first < 0.3
    assert without > 0.7
    assert committee > without - 0.02
    assert mean < 0.3


@pytest.mark.long
def test_lora_comes_close_to_its_run_without_the_faulty_site():
    first, without, committee, mean = compare(importlib.import_module("lora").make_task(), 6, "loss")
    assert first > 5
    assert without < 2
    assert committee < without + 0.15
    assert mean > 5


@pytest.mark.parametrize("name", ["lora", "segmentation"])
def test_it_is_short(name):
    assert len((EXAMPLES / f"{name}.py").read_text().splitlines()) < 60


@pytest.mark.long
@pytest.mark.parametrize("name", ["lora", "segmentation"])
def test_it_runs_as_a_script(name):
    finished = subprocess.run([sys.executable, EXAMPLES / f"{name}.py"], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert "'west':" in finished.stdout
