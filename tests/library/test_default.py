"""The default rule's guarantees, and what each of its steps is for."""

import numpy as np
import pytest

import simeon
from simeon.aggregation.rules.default import REASONS
from simeon.rules import Simeon

D = 400


def honest(random, n, signal=0.5):
    """Updates whose noise, like real minibatch noise, lies mostly in a few shared directions."""
    return signal + random.normal(size=(n, D)) / np.sqrt(1 + np.arange(D) / 10) * 3


def hostile(random, good, f):
    """f updates of a kind, size and disguise drawn at random."""
    mean = good.mean(0)
    spread = np.linalg.norm(good - mean, axis=1).max()
    push = [-mean, random.normal(size=len(mean)), good[0] - mean][random.integers(3)]
    push = (
        push / (np.linalg.norm(push) or 1) * (spread or 1) * 10 ** random.choice([random.uniform(-1, 1), 9])
    )
    disguises = (
        0,
        random.normal(size=(f, len(mean))) * good.std(0),
        good[random.integers(len(good), size=f)] - mean,
    )
    return np.zeros((f, 1)) + mean + push + disguises[random.integers(3)] * random.uniform(0, 3)


@pytest.mark.parametrize("seed", range(150))
def test_with_an_honest_majority_the_bound_and_the_cap_hold_in_every_round(seed):
    random = np.random.default_rng(seed)
    n, d = random.choice([3, 4, 5, 8, 20, 41]), random.choice([1, 2, 10, 200])
    f = random.choice([1, (n - 1) // 2])
    strangers = seed % 3 == 0  # the attackers are always there, and the honest never return
    aggregator = simeon.Aggregator()
    for round in range(8):
        good = random.normal(size=d) + random.normal(size=(n - f, d)) * random.lognormal(size=(n - f, 1))
        good = good[random.integers(2, size=n - f)] if seed % 5 == 0 else good  # two cliques, or one
        ids = [(round * strangers, i) for i in range(n - f)] + list(range(f))
        result = aggregator.aggregate(dict(zip(ids, [*good, *hostile(random, good, f)], strict=True)))
        radius = np.linalg.norm(good - good.mean(0), axis=1).max()
        assert np.linalg.norm(result.value - good.mean(0)) <= (1 + 4 * 2**0.5 * f / n) * radius + 1e-9
        assert max(result.weights.values()) <= 2 / n + 1e-9


def rounds(count, updates, aggregator=None):
    """The last of `count` rounds, each on a fresh `updates()`."""
    aggregator = aggregator or simeon.Aggregator()
    return [aggregator.aggregate(updates()) for _ in range(count)][-1]


def share(result, clients):
    return sum(result.weights[client] for client in clients)


@pytest.mark.parametrize("n", [3, 5, 20, 100])
def test_honest_clients_keep_about_equal_weight(n, random):
    result = rounds(10, lambda: honest(random, n))
    assert 0.6 < n * min(result.weights.values()) <= n * max(result.weights.values()) < 1.15
    assert (result.reasons, result.alarm) == ({}, None)


def test_a_noisier_site_keeps_a_say(random):
    result = rounds(10, lambda: 0.5 + random.normal(size=(20, D)) * np.r_[2, 3, [1] * 18][:, None])
    assert 20 * result.weights[0] > 1 / 4  # what weighting by inverse variance would give
    assert 20 * result.weights[1] > 1 / 9


def cliques(random):
    """Four groups with like data, and one client that undoes the first group's work."""
    updates = np.repeat(np.eye(4, D) - np.eye(4, D).mean(0), 5, axis=0) * 60 + honest(random, 20, 0) / 2
    return updates * np.r_[-1, [1] * 19][:, None]


SHIFT = np.random.default_rng(0).normal(size=D)
CASES = {
    "reach": (1, lambda random, u: u[:1] * 5),
    "copies": (6, lambda random, u: np.tile(u[10], (6, 1))),
    "credibility": (6, lambda random, u: u[:6] + SHIFT),
    "faction": (2, lambda random, u: 0.5 + (u[:2] - 0.5) * 0.4 + 0.6 * SHIFT),
    "dissent": (3, lambda random, u: u[:3] - 0.7),
    "opposition": (1, None),
}


@pytest.mark.parametrize("step", CASES)
def test_each_step_alone_marks_down_what_it_is_for_and_says_why(step, random):
    f, craft = CASES[step]

    def updates():
        good = honest(random, 20)
        return cliques(random) if craft is None else np.vstack([craft(random, good), good[f:]])

    result = rounds(12, updates, simeon.Aggregator(Simeon(without=tuple(REASONS.keys() - {step}))))
    assert share(result, range(f)) < 0.45 * f / 20
    assert {result.reasons[client] for client in range(f)} == {REASONS[step]}
    assert len(result.reasons) <= f + (step == "copies")


def test_a_site_that_recovers_is_readmitted(random):
    aggregator = simeon.Aggregator()
    assert (
        20 * rounds(20, lambda: honest(random, 20) * np.r_[-1, [1] * 19][:, None], aggregator).weights[0]
        < 0.05
    )
    assert 20 * rounds(1, lambda: honest(random, 20), aggregator).weights[0] < 0.5
    assert 20 * rounds(8, lambda: honest(random, 20), aggregator).weights[0] > 0.9


def test_it_is_readmitted_also_once_there_is_no_consensus_left(random):
    aggregator, flip = simeon.Aggregator(), np.r_[-1, [1] * 19][:, None]
    rounds(3, lambda: cliques(random) + 3 * flip, aggregator)
    assert 20 * rounds(15, lambda: cliques(random), aggregator).weights[0] < 0.05
    assert 20 * rounds(12, lambda: cliques(random) * flip, aggregator).weights[0] > 0.9


@pytest.mark.parametrize(("founders", "newcomers"), [(5, 1), (20, 1), (20, 4)])
def test_honest_newcomers_have_normal_weight_within_five_rounds(founders, newcomers, random):
    aggregator, n = simeon.Aggregator(), founders + newcomers
    rounds(30, lambda: honest(random, founders), aggregator)
    assert rounds(1, lambda: honest(random, n), aggregator).reasons[n - 1] == REASONS["tenure"]
    assert n * rounds(4, lambda: honest(random, n), aggregator).weights[n - 1] > 0.9


def test_a_federation_that_fills_up_in_its_first_rounds_has_no_founders(random):
    aggregator = simeon.Aggregator()
    rounds(1, lambda: honest(random, 4), aggregator)
    assert share(rounds(15, lambda: honest(random, 20), aggregator), range(4)) < 0.3


@pytest.mark.parametrize("sybils", [30, 300])
@pytest.mark.parametrize("shift", [-1, 50])
def test_a_majority_of_sybils_cannot_outvote_the_founders(sybils, shift, random):
    aggregator = simeon.Aggregator()
    rounds(5, lambda: honest(random, 20), aggregator)
    for _ in range(25):
        result = aggregator.aggregate([*honest(random, 20), *honest(random, sybils) + shift])
        assert share(result, range(20)) > 0.94


def test_trusted_sizes_scale_the_weights(random):
    updates = honest(random, 6)
    plain, sized = (simeon.Aggregator(sizes=s).aggregate(updates).weights for s in (None, {0: 30, 1: 10}))
    assert sized[0] / sized[1] == pytest.approx(3 * plain[0] / plain[1])


def test_a_forgotten_client_starts_as_a_newcomer(random):
    aggregator = simeon.Aggregator()
    rounds(10, lambda: honest(random, 20), aggregator)
    aggregator.forget(3)
    assert aggregator.aggregate(honest(random, 20)).reasons == {3: REASONS["tenure"]}


@pytest.mark.parametrize("with_base", [False, True])
@pytest.mark.parametrize("factor", [-1, 5])
def test_a_colluding_majority_raises_the_alarm(with_base, factor, random):
    aggregator, base = simeon.Aggregator(), 100 * SHIFT

    def alarm(colluders):
        updates = honest(random, 20, signal=1) * np.where(np.arange(20) < colluders, factor, 1)[:, None]
        return aggregator.aggregate(base + updates, base=base if with_base else None).alarm

    assert [alarm(colluders) is not None for colluders in [0] * 10 + [4, 15, 15]] == [False] * 11 + [True] * 2
