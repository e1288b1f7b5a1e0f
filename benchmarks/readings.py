"""Under which reading of the Simeon paper does its rule shut the backdoor out?

This trains the reduced control for some rounds, and then plays one attacked round for each reading.
Arguments are settings, as for `--set`, such as data.path=cifar10.
"""

import sys

import numpy as np

from simeon.arrays.buffers import is_statistic
from simeon.experiment.classification import load_dataset
from simeon.experiment.files import shipped
from simeon.rules import Cohort, Memory, Simeon, SimeonPaper
from simeon.simulation.attacks.triggers import prepare_trigger
from simeon.simulation.experiments import simulation_of
from simeon.simulation.grid import read_sweep
from simeon.tasks.classifiers.networks import NetworkRunner, build_network, load_weights
from simeon.tasks.classifiers.partitions import partition
from simeon.tasks.classifiers.training import BatchPlan, choose_trainer

ROUNDS = 20
CASES = (2, 20, 0.3), (6, 20, 0.33), (12, 30, 0.33)  # attackers, clients and γ

cell = read_sweep(shipped()["paper-backdoor-reduced"], [f"rounds={ROUNDS}", *sys.argv[1:]])[0]
experiment, attack = cell.experiment, cell.experiment.attack
control = simulation_of(cell.control.experiment, cell.control.experiment.rules[0])
scores = control.driver.run().rounds[-1].metrics
data, model, random = (
    load_dataset(experiment),
    control.coordinator.model,
    np.random.default_rng(experiment.seed),
)
runner = NetworkRunner.fastest(build_network(experiment.model, data, 0), data, experiment.training.precision)
load_weights(runner.network, model)
frogs = (runner.predict(data.test_inputs) == attack.target).float().mean()
print(f"After {ROUNDS} rounds the control scores {scores}, and calls {frogs:.1%} of all test images frogs.\n")

trigger = prepare_trigger(attack, data)
trainer = choose_trainer(runner, trigger.data, experiment.training)
floats = [name for name in model if model[name].dtype.kind == "f"]
learnt = np.concatenate([np.full(model[name].size, not is_statistic(name)) for name in floats])


def updates(shards, replaced=0):
    jobs = [
        BatchPlan.draw(shard, experiment.training, attack.longer if replaced else 1, random)
        for shard in shards
    ]
    jobs = [job.with_bait(trigger.bait, replaced / 64, random) if replaced else job for job in jobs]
    trained = trainer.train(model, trigger.data, jobs)
    return np.array([np.concatenate([(own[n] - model[n]).ravel() for n in floats]) for own in trained])


def share(sent, attackers, start):
    """The attackers' weight, and the iterations. Last round's weights are those of the honest alone."""
    rule, honest = SimeonPaper(epsilon=1e-7, start=start), len(sent) - attackers
    _, memory = rule.plan(Cohort.of(sent[:honest]), Memory())
    plan, _ = rule.plan(Cohort.of(sent), memory)
    return f"{plan.coefficients[honest:].sum():.1%} ({plan.iterations})"


print("| Attackers | Replaced | Statistics | From the mean | From the weights | From the model | `simeon` |")
print("|---|--:|---|--:|--:|--:|--:|")
for attackers, clients, gamma in CASES:
    shards = partition(data.labels.cpu().numpy(), clients, experiment.data, experiment.seed)
    honest = updates(shards[attackers:])
    spread = honest.var(0)
    counted = f"counted ({spread[~learnt].sum() / spread.sum():.0%} of the honest spread)"
    for replaced in (2, 20, 48):
        sent = np.vstack([honest, gamma * updates(shards[:attackers], replaced)])
        for name, columns in ((counted, sent), ("left out", sent[:, learnt])):
            cells = " | ".join(share(columns, attackers, start) for start in ("mean", "weights", "model"))
            ours = Simeon().plan(Cohort.of(columns), Memory())[0].coefficients[-attackers:].sum()
            print(f"| {attackers} of {clients} | {replaced} | {name} | {cells} | {ours:.1%} |", flush=True)
