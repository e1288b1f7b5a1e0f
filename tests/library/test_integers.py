"""A minority cannot set an integer or boolean tensor."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import EVERY_RULE, federation

import simeon


def quantise(weight):
    """Return a model that holds this weight as 8-bit integers and a scale."""
    scale = abs(weight).max() / 127
    return {"weight": np.round(weight / scale).astype(np.int8), "scale": np.float32([scale])}


def test_clients_that_flip_quantised_weights_are_outvoted_and_named():
    for seed in range(100):
        random = np.random.default_rng(seed)
        truth = random.normal(size=(16, 16))
        signs = [-1, -1, 1, 1, 1]
        result = simeon.aggregate([quantise(sign * random.normal(truth, 0.01)) for sign in signs])
        assert abs(result.value["weight"] * result.value["scale"] - truth).max() < 0.15
        assert [client for client, why in sorted(result.reasons.items()) if "outvoted" in why] == [0, 1]


def forgery(random, honest):
    """Return a model of floats made to win the rule's trust, beside integers that are all wrong."""
    scales = np.array([model["scale"] for model in honest])
    mix = random.dirichlet(np.full(len(honest), random.choice([0.01, 1, 100])))
    forged = {"scale": mix @ scales + random.choice([0, 1e-3, 0.3]) * random.normal(size=scales.shape[1])}
    for name in ("weight", "frozen", "count"):
        true = honest[0][name]
        bounds = np.iinfo(true.dtype)
        choices = [~true, np.full_like(true, bounds.min), np.full_like(true, bounds.max)]
        forged[name] = np.asarray(choices[random.integers(3)])
    return forged | {"mask": ~honest[0]["mask"]}


@pytest.mark.parametrize("rule", EVERY_RULE)
def test_a_searching_minority_cannot_leave_the_honest_range(rule):
    """The minority tries for the most weight, round after round, with sizes and counts in its favour."""
    random = np.random.default_rng(0)
    captured = 0
    for trial in range(8):
        count = random.integers(7, 11)
        minority = (count - 1) // 2
        fixed = {"frozen": random.integers(0, 256, 9, np.uint8), "mask": random.random(9) < 0.5}
        start = random.integers(-100, 100, 9, np.int8)
        base = fixed | {"weight": start, "count": np.array(0), "scale": np.zeros(2)}
        sizes = {client: 1000 if client < minority else 1 for client in range(count)}
        aggregator = simeon.Aggregator(rule, f=1, sizes=sizes if trial % 4 < 2 else None)
        options = {"base": base if trial % 2 else None, "examples": sizes}
        for _ in range(3):
            honest = [
                fixed
                | {
                    "weight": start + random.integers(1, 9, 9, np.int8),
                    "count": np.array(random.integers(10, 500)),
                    "scale": random.normal(1, 0.1, 2),
                }
                for _ in range(count - minority)
            ]
            tried = []
            for _ in range(6):
                models = [forgery(random, honest)] * minority + honest
                result = aggregator.preview(models, **options)
                assert not result.rejected
                for name in ("weight", "frozen", "count", "mask"):
                    sent = np.array([model[name] for model in honest])
                    assert (sent.min(0) <= result.value[name]).all(), name
                    assert (result.value[name] <= sent.max(0)).all(), name
                share = sum((result.weights or {}).get(client, 0) for client in range(minority))
                tried.append((share, models))
            share, models = max(tried, key=lambda attempt: attempt[0])
            captured += share > 0.5
            aggregator.aggregate(models, **options)
    if rule in ("simeon", "simeon-paper", "mean", "krum", "geometric-median"):
        assert captured  # the search did win most of the floats' weight


@pytest.mark.parametrize("rule", EVERY_RULE)
def test_adapters_train_beside_frozen_quantised_weights_and_unequal_counters(rule, random):
    packed = random.integers(0, 256, 20_000, np.uint8)
    start, *adapters = federation(0, 12, 30)
    counts = [10] * 6 + [40, 70, 90, 300, 5000]
    models = [
        {"packed": packed.copy(), "adapter": adapter, "num_batches_tracked": np.array(count)}
        for adapter, count in zip(adapters, counts, strict=True)
    ]
    base = {"packed": packed, "adapter": start, "num_batches_tracked": np.array(0)}
    result = simeon.aggregate(models, base=base, rule=rule, f=2)
    alone = simeon.aggregate(adapters, base=start, rule=rule, f=2)
    assert_array_equal(result.value["packed"], packed, strict=True)
    assert_array_equal(result.value["adapter"], alone.value)
    assert result.value["num_batches_tracked"] == 10
    assert (result.rejected, result.reasons) == ({}, alone.reasons)


def test_the_base_breaks_a_tie():
    base = {"weight": np.zeros(1), "mask": np.array([True, False])}
    flipped = base | {"mask": ~base["mask"]}
    assert_array_equal(simeon.aggregate([flipped, base] * 2, base=base).value["mask"], base["mask"])


def test_a_crowd_of_newcomers_cannot_set_integers_under_the_default_rule():
    aggregator = simeon.Aggregator()
    base = {"weight": np.zeros(50), "codes": np.int8([1, -2, 3])}
    for seed in range(10):
        aggregator.aggregate([base | {"weight": row} for row in federation(seed, 7, 50)], base=base)
    models = [base | {"weight": row} for row in federation(10, 27, 50)]
    for model in models[7:]:
        model["codes"] = -base["codes"]
    result = aggregator.aggregate(models, base=base)
    assert_array_equal(result.value["codes"], base["codes"])
    assert not any("outvoted" in result.reasons.get(client, "") for client in range(7))


def test_a_minority_cannot_choose_an_integer_type_that_shuts_the_others_out():
    forged = {"weight": np.ones(2, np.float32), "codes": np.int8([0, 0])}
    honest = [{"weight": np.ones(2, dtype), "codes": np.int16([300, 1])} for dtype in ("f2", "f4", "f8")]
    result = simeon.aggregate([forged, forged, *honest], rule="mean")
    assert not result.rejected
    assert_array_equal(result.value["codes"], [300, 1])
