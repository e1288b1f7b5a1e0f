"""Each rule against its paper, and against another library wherever that one is right."""

import numpy as np
import peers
import pytest
from numpy.testing import assert_allclose
from support import federation

import simeon
from simeon import rules

seeds = pytest.mark.parametrize("seed", range(4))


def attacked(seed, n=15, f=3):
    updates = federation(seed, n, 60)
    updates[:f] += 3
    return updates


@pytest.mark.parametrize(
    ("rule", "values", "expected"),
    [
        ("krum", [0, 1, 3, 7, 12], 1),
        ("multi-krum", [0, 1, 3, 7, 12], 2.75),
        ("bulyan", [3, 9, 11, 14, 21, 26, 27], 23 / 3),
        ("bulyan", [27, 26, 21, 14, 11, 9, 3], 23 / 3),
        ("median", [1, 2, 3, 10], 2.5),
        ("trimmed-mean", [1, 2, 3, 10, 100], 5),
        ("geometric-median", [101, 102, 103, 104, 0], 102),
        ("geometric-median", [0.001, 0.002, 0.003, 0.004, 0.05], 0.003),
    ],
)
def test_worked_examples(rule, values, expected):
    assert simeon.aggregate(values, rule=rule, f=1).value == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("start", ["zero", "geometric-median"])
def test_centered_clipping_is_not_dragged_by_an_outlier(start):
    assert 1 <= simeon.aggregate([1, 2, 3, 4, 1e6], rule=rules.CenteredClipping(1.0, start=start)).value <= 4


@seeds
@pytest.mark.parametrize("n", [15, 16])
@pytest.mark.parametrize("rule", ["median", "trimmed-mean", "krum", "multi-krum", "bulyan"])
def test_agrees_with_flower(rule, n, seed):
    updates = attacked(seed, n)
    (theirs,) = peers.calls(rule, updates, 3)["Flower"]()
    assert_allclose(simeon.aggregate(updates, rule=rule, f=3).value, theirs, atol=1e-12)


@seeds
def test_mean_agrees_with_flower(seed):
    updates, counts = attacked(seed), range(1, 16)
    (theirs,) = peers.flower().aggregate([([row], count) for row, count in zip(updates, counts, strict=True)])
    assert_allclose(simeon.aggregate(updates, rule="mean", examples=counts).value, theirs)


@seeds
@pytest.mark.parametrize(
    "rule", ["geometric-median", "nnm+geometric-median", "arc+mean", "nnm+median", "arc+nnm+trimmed-mean"]
)
def test_agrees_with_byzfl(rule, seed):
    byzfl, updates = peers.byzfl(), attacked(seed)
    parts = {
        "arc": byzfl.ARC(3),
        "nnm": byzfl.NNM(3),
        "mean": byzfl.Average(),
        "median": byzfl.Median(),
        "trimmed-mean": byzfl.TrMean(3),
        "geometric-median": byzfl.GeometricMedian(nu=1e-12, T=3000),
    }
    theirs = updates.copy()
    for name in rule.split("+"):
        theirs = parts[name](theirs)
    assert_allclose(simeon.aggregate(updates, rule=rule, f=3).value, theirs, atol=1e-6)


@pytest.mark.parametrize("with_base", [False, True])
def test_centered_clipping_agrees_with_byzfl_over_rounds(with_base):
    ours = simeon.Aggregator(rules.CenteredClipping(radius=5.0, iterations=2, start="zero"))
    theirs = peers.byzfl().CenteredClipping(L=2, tau=5.0)
    for seed in range(4):
        updates, base = attacked(seed), with_base * attacked(seed + 9)[0]
        value = ours.aggregate(updates + base, base=base if with_base else None).value
        assert_allclose(value - base, theirs(updates), atol=1e-10)


@seeds
def test_geometric_median_has_no_net_pull(seed):
    updates = federation(seed, 9, 2)
    pulls = updates - simeon.aggregate(updates, rule="geometric-median").value
    lengths = np.linalg.norm(pulls, axis=1, keepdims=True)
    away = lengths[:, 0] > 0
    assert np.linalg.norm((pulls[away] / lengths[away]).sum(0)) <= (~away).sum() + 1e-3


def caf_in_full(x, f):
    """With the d×d covariance matrix, as the paper writes it."""
    credit, least, best = np.ones(len(x)), np.inf, None
    while credit.sum() > len(x) - 2 * f:
        mean = credit @ x / credit.sum()
        values, vectors = np.linalg.eigh((x - mean).T * credit @ (x - mean) / credit.sum())
        if values[-1] < least:
            least, best = values[-1], mean
        tau = ((x - mean) @ vectors[:, -1]) ** 2
        credit = credit * (1 - tau / tau[credit > 0].max())
    return best


@seeds
def test_caf_agrees_with_its_paper(seed):
    updates = attacked(seed)
    assert_allclose(simeon.aggregate(updates, rule="caf", f=3).value, caf_in_full(updates, 3), atol=1e-9)


@seeds
def test_caf_is_close_to_byzfl(seed):
    # ByzFL guesses the eigenvector by one random power step, so the two can only be near.
    np.random.seed(seed)
    updates = attacked(seed, n=40)
    ours, theirs = simeon.aggregate(updates, rule="caf", f=3).value, peers.byzfl().CAF(3)(updates)
    assert np.linalg.norm(ours - theirs) < 0.3 * np.linalg.norm(ours - updates.mean(0))
