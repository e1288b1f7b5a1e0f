"""The Cox example, under the committee with one faulty site."""

from pathlib import Path

import cox
import numpy as np

import simeon


def test_the_faulty_site_costs_next_to_nothing():
    task = cox.Cox()
    honest = {f"site {number}": task.load(number) for number in range(10, 14)}
    features, times, died = task.load(14)
    sites = honest | {"faulty": (features * -10, times, died)}
    settings = {"rounds": 15, "test": task.load(15)}
    without = simeon.simulate(task, honest, rule="mean", **settings)
    run = simeon.simulate(task, sites, mode="committee", **settings)
    plain = simeon.simulate(task, sites, rule="mean", **settings)
    assert without.metrics["c-index"] > 0.72
    assert run.metrics["c-index"] > without.metrics["c-index"] - 0.005
    np.testing.assert_allclose(run.model["coefficients"], without.model["coefficients"], atol=0.05)
    assert abs(plain.model["coefficients"] - without.model["coefficients"]).max() > 0.3
    assert "faulty" in run.rounds[-1].reasons


def test_it_is_short():
    assert len(Path(cox.__file__).read_text().splitlines()) < 60
