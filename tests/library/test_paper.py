"""`simeon-paper` against a literal transcription of Algorithm 1."""

import math

import pytest
from numpy.testing import assert_allclose
from support import federation

import simeon
from simeon.rules import SimeonPaper


def mse(a, b):
    return sum((x - y) ** 2 for x, y in zip(a, b, strict=True)) / len(a)


def algorithm_1(models, epsilon, start=None):
    """Returns the estimate, the iteration count and the last credibility weights."""
    n, previous, weights, t = len(models), None, None, 0
    while True:
        if t == 0 and start is None:
            estimate = sum(models) / n
            variances = [sum(mse(model, estimate) for model in models) / n] * n
        else:
            estimate = start if t == 0 else sum(w * model for w, model in zip(weights, models, strict=True))
            variances = [mse(model, estimate) for model in models]
        t += 1
        if previous is not None and math.sqrt(mse(estimate, previous)) < epsilon:
            break
        credibilities = [
            math.prod(
                math.exp(-mse(model, estimate) / (2 * v)) / math.sqrt(2 * math.pi * v) for v in variances
            )
            ** (1 / n)
            for model in models
        ]
        previous, weights = estimate, [c / sum(credibilities) for c in credibilities]
    reciprocals = [1 / v for v in variances]
    return sum(r * model for r, model in zip(reciprocals, models, strict=True)) / sum(reciprocals), t, weights


def models_of(seed):
    models = federation(seed, 8, 40)
    models[:2] += 2
    return models


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("epsilon", [1e-2, 1e-7, None])
def test_value_and_iteration_count(seed, epsilon):
    expected, iterations, _ = algorithm_1(models_of(seed), epsilon or 1e-7)
    result = simeon.aggregate(models_of(seed), rule=SimeonPaper(epsilon))
    assert_allclose(result.value, expected, atol=1e-10)
    assert result.iterations == iterations


@pytest.mark.parametrize("start", ["mean", "weights", "model"])
def test_each_reading_of_where_later_rounds_start(start):
    aggregator = simeon.Aggregator(SimeonPaper(1e-3, start))
    first, second = models_of(0), models_of(1)
    model = aggregator.aggregate(first).value
    weights = algorithm_1(first, 1e-3)[2]
    begin = {"mean": None, "weights": weights @ second, "model": model}[start]
    expected, iterations, _ = algorithm_1(second, 1e-3, begin)
    result = aggregator.aggregate(second, base=model)
    assert_allclose(result.value, expected, atol=1e-10)
    assert result.iterations == iterations


def test_a_central_client_captures_the_papers_rule_but_not_the_default():
    updates = federation(0, 20, 5000)
    updates[0] = updates[1:].mean(0) + 0.1 * updates[1:].std(0)
    assert simeon.aggregate(updates, rule="simeon-paper").weights[0] > 0.5
    assert simeon.aggregate(updates).weights[0] < 0.1
