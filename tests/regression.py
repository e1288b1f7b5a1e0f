"""A NumPy task for tests: linear regression, with an intercept of each site's own if asked."""

import numpy as np

import simeon

TRUTH = np.array([1.0, -2.0, 0.5, 3.0])


class Regression(simeon.Task):
    def __init__(self, rate=0.2, local=()):
        self.rate = rate
        self.local = local

    def initial(self, seed):
        return {"weight": np.zeros(4), "bias": np.zeros(1)}

    def train(self, model, data, context):
        inputs, targets = data
        for _ in range(3):
            errors = inputs @ model["weight"] + model["bias"] - targets
            model["weight"] -= self.rate * errors @ inputs / len(errors)
            model["bias"] -= self.rate * errors.mean()
        return model

    def evaluate(self, model, data):
        inputs, targets = data
        return {"mse": np.mean((inputs @ model["weight"] + model["bias"] - targets) ** 2)}

    def size(self, data):
        return len(data[1])

    def load(self, source):
        return rows(int(source))


def rows(seed, count=100, offset=0.0):
    random = np.random.default_rng(seed)
    inputs = random.normal(size=(count, 4))
    return inputs, inputs @ TRUTH + offset + random.normal(0, 0.1, count)


def sites(count=5):
    return {name: rows(seed) for seed, name in enumerate("abcdefghij"[:count])}
