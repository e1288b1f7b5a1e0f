"""A Cox model of survival, in plain NumPy, across five hospitals of which one is faulty."""

import numpy as np

import simeon

EFFECTS = np.array([0.8, -0.6, 0.5, 0.0, 0.3, 0.0])  # the log hazard ratios that the made-up patients have


class Cox(simeon.Task):
    maximize = "c-index"

    def initial(self, seed):
        return {"coefficients": np.zeros(len(EFFECTS))}

    def train(self, model, data, context):
        features, _, died = data  # longest time first, so a patient's risk set is all rows down to theirs
        for _ in range(5):
            risk = np.exp(features @ model["coefficients"])[:, None]
            expected = np.cumsum(risk * features, axis=0) / np.cumsum(risk, axis=0)
            model["coefficients"] += 0.1 * (features - expected)[died].mean(axis=0)
        return model

    def evaluate(self, model, data):
        features, times, died = data
        risk = features @ model["coefficients"]
        comparable = died[:, None] & (times[:, None] < times)
        concordance = (np.sign(risk[:, None] - risk) + 1) / 2
        return {"c-index": concordance[comparable].mean()}

    def load(self, source):
        """Make up a hospital's patients. A real task would read the file that `source` names."""
        random = np.random.default_rng(int(source))
        features = random.normal(random.normal(0, 0.3), 1, (random.integers(200, 600), len(EFFECTS)))
        death = random.exponential(random.uniform(1, 3) / np.exp(features @ EFFECTS))
        last_seen = random.exponential(4, len(death))
        times = np.minimum(death, last_seen)
        order = np.argsort(-times)
        return features[order], times[order], (death <= last_seen)[order]


if __name__ == "__main__":
    task = Cox()
    names = "north", "south", "east", "centre", "west"
    sites = {name: task.load(number) for number, name in enumerate(names)}
    features, times, died = sites["west"]
    sites["west"] = features * -10, times, died  # it exports its features in other units, and reversed
    run = simeon.simulate(task, sites, rounds=15, mode="committee", test=task.load(99))
    print(run.metrics["c-index"], run.model["coefficients"].round(2), run.rounds[-1].reasons)
