"""The server's optimisers."""

import copy

import numpy as np
import pytest
import torch
from flwr.common import FitRes, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server.strategy import FedAvgM, FedYogi
from numpy.testing import assert_allclose
from support import assert_same_model, federation

from simeon.federation.optimizers import ServerOptimizer

START, *CHANGES = federation(0, 6, 20) / 100


def follow(server):
    """Return the weights after the optimiser has followed each of `CHANGES`."""
    model = {"w": START}
    moments = {}
    for change in CHANGES:
        model, moments = server.step(model, {"w": model["w"] + change}, moments)
    return model["w"]


@pytest.mark.parametrize(
    ("server", "strategy", "settings"),
    [
        (ServerOptimizer(learning_rate=0.5), FedAvgM, {"server_learning_rate": 0.5}),
        (ServerOptimizer(momentum=0.9), FedAvgM, {"server_momentum": 0.9}),
        (
            ServerOptimizer(optimizer="yogi"),
            FedYogi,
            {"eta": 0.01, "beta_1": 0.9, "beta_2": 0.99, "tau": 1e-3},
        ),
    ],
)
def test_agrees_with_flower(server, strategy, settings):
    theirs = strategy(initial_parameters=ndarrays_to_parameters([START]), **settings)
    model = START
    for round, change in enumerate(CHANGES, 1):
        reply = FitRes(None, ndarrays_to_parameters([model + change]), 1, {})
        (model,) = parameters_to_ndarrays(theirs.aggregate_fit(round, [(None, reply)], [])[0])
    assert_allclose(follow(server), model)


def test_adam_without_momentum_is_torchs_rmsprop():
    weights = torch.tensor(START)
    optimiser = torch.optim.RMSprop([weights], lr=0.01, alpha=0.99, eps=1e-3)
    for change in CHANGES:
        weights.grad = torch.tensor(-change)
        optimiser.step()
    assert_allclose(follow(ServerOptimizer(optimizer="adam", momentum=0.0)), weights)


@pytest.mark.parametrize(
    "server",
    [ServerOptimizer(learning_rate=3.0), ServerOptimizer(momentum=0.9), ServerOptimizer(optimizer="adam")],
)
def test_counters_and_running_statistics_are_never_overshot(server):
    model = {"running_var": np.float16([4, 1e-3]), "count": np.array(1)}
    aggregate = {"running_var": np.float16([1, 1e-4]), "count": np.array(2)}
    assert_same_model(server.step(model, aggregate, {})[0], aggregate)


@pytest.mark.parametrize(
    "server",
    [
        ServerOptimizer(learning_rate=0.5),
        ServerOptimizer(momentum=0.9),
        ServerOptimizer(optimizer="adam"),
        ServerOptimizer(optimizer="yogi"),
    ],
)
def test_what_is_not_trained_is_left_alone(server):
    arrays = {
        "mask": np.float32([0, -np.inf, np.nan]),
        "lowest": np.float32([np.finfo(np.float32).min]),
        "pruned": np.float32([-0.0, 0.1]),
        "complex": np.complex64([1j]),
        "empty": np.zeros(0),
    }
    model = {"w": START, "_extra_state": {"version": 1}} | arrays
    moments = {}
    for change in CHANGES:
        aggregate = copy.deepcopy(model) | {"w": model["w"] + change}
        model, moments = server.step(model, aggregate, moments)
    assert_allclose(model["w"], follow(server))
    assert model["_extra_state"] == {"version": 1}
    assert all(model[name].tobytes() == array.tobytes() for name, array in arrays.items())
    assert set(moments) <= {"m/w", "v/w"}
