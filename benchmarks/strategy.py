"""Time RobustStrategy beside Flower's own strategies, and a whole round beside plain Flower's.

Name parts to run only those: aggregate, crowd, rounds.
"""

import itertools
import logging
import statistics
import sys
import tempfile
import time
import tracemalloc
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from aggregate import resnet18, seconds
from memory_grid import MemoryGrid

# isort: split
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy

from simeon.deployment.app import App
from simeon.deployment.home import KEY
from simeon.deployment.link import open_link
from simeon.deployment.operator import up
from simeon.deployment.processes import free_port, started
from simeon.deployment.scaffold import initialise
from simeon.experiment.files import shipped
from simeon.flower import RobustStrategy
from simeon.integrations.flower.records import write_arrays
from simeon.tasks.classifiers.networks import perceptron

ROUNDS = 5
PLAIN_CLIENT = b"""
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from sklearn.datasets import load_digits
from torch import nn

client = ClientApp()

@client.train()
def train(message, context):
    network = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    network.load_state_dict(message.content["arrays"].to_torch_state_dict())
    inputs, labels = (torch.tensor(part[:479]) for part in load_digits(return_X_y=True))
    optimiser = torch.optim.SGD(network.parameters(), 0.1)
    for batch in [*torch.randperm(479).split(32)] * 2:
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(inputs[batch].float() / 16), labels[batch]).backward()
        optimiser.step()
    content = {"arrays": ArrayRecord(network.state_dict()), "metrics": MetricRecord({"num-examples": 479})}
    return Message(RecordDict(content), reply_to=message)
"""


def cohort(model, n):
    """A grid of nodes that each send the model back with noise of their own."""
    random = np.random.default_rng(0)

    def node():
        own = {k: a + random.random(a.shape, np.float32) / 100 if a.ndim else a for k, a in model.items()}
        arrays, metrics = dict(write_arrays(own)), MetricRecord({"num-examples": 100, "loss": 1.0})
        return lambda sent: Message(RecordDict({"arrays": ArrayRecord(arrays), "m": metrics}), reply_to=sent)

    return MemoryGrid({number: node() for number in range(2, n + 2)})


def aggregating(chosen, grid, model):
    """The best of three, or one slow call. Flower's strategies empty the replies, so each gets new ones."""
    times = []
    while len(times) < 3 and sum(times) < 3:
        replies = grid.send_and_receive(chosen.configure_train(1, write_arrays(model), ConfigRecord(), grid))
        start = time.perf_counter()
        chosen.aggregate_train(1, replies)
        times.append(time.perf_counter() - start)
    return min(times)


def aggregate():
    model = {name: tensor.numpy() for name, tensor in resnet18().items()}
    grid = cohort(model, 20)
    print("\n`aggregate_train` with 20 ResNet-18s\n")
    print("| Rule | Simeon, ms | Flower's | ms | Speed-up |\n|---|--:|---|--:|--:|")
    for rule, theirs in (
        ("simeon", strategy.FedAvg()),
        ("krum", strategy.Krum(num_malicious_nodes=4)),
        ("median", strategy.FedMedian()),
        ("bulyan", strategy.Bulyan(num_malicious_nodes=4)),
    ):
        ours, peer = (aggregating(chosen, grid, model) for chosen in (RobustStrategy(rule=rule, f=4), theirs))
        name = type(theirs).__name__
        print(f"| {rule} | {ours * 1e3:.0f} | {name} | {peer * 1e3:.0f} | {peer / ours:.1f}× |", flush=True)


def crowd():
    model = {name: tensor.numpy() for name, tensor in perceptron((784,), [128], 10).state_dict().items()}
    grid, size = cohort(model, 1000), 1000 * sum(array.nbytes for array in model.values())
    print(f"\nA round of 1,000 replies, {size / 1e6:.0f} MB in all, through a grid in memory\n")
    for chosen in (RobustStrategy(fraction_evaluate=0.0), strategy.FedAvg(fraction_evaluate=0.0)):
        took = seconds(lambda chosen=chosen: chosen.start(grid, write_arrays(model), 1))
        tracemalloc.start()
        chosen.start(grid, write_arrays(model), 1)
        peak = tracemalloc.get_traced_memory()[1]
        print(f"{type(chosen).__name__}: {took:.2f} s, and {peak / 1e6:.0f} MB beyond the replies")
        tracemalloc.stop()


def pace(times):
    return statistics.mean(b - a for a, b in itertools.pairwise(times))


def rounds():
    """Three real nodes behind the proxy: as Simeon's sites, and with Flower's own SuperExec."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "fed")
        settings = ["clients.count=3", f"rounds={ROUNDS + 1}", "evaluate_every=99"]
        initialise(folder, shipped()["federation"], settings, [], f"127.0.0.1:{free_port()}", "127.0.0.1")
        ours = []
        up(folder, lambda *_: ours.append(time.perf_counter()))
        app, plain = App(folder / "app"), []
        project = app.files["pyproject.toml"].replace(b"simeon.deployment.components:client", b"plain:client")
        with open_link(app, folder / "operator", "127.0.0.1") as link, ExitStack() as stack:
            for home in (folder / "sites").iterdir():
                place = "--host", "127.0.0.1", "--port", free_port()
                key = "--auth-supernode-private-key", home / KEY
                to = "--superlink", app.enrolment.address, "--root-certificates", folder / "app/ca.crt"
                stack.enter_context(started(home / "plain.log", "flower-supernode", *to, *place, *key))
            with link.run({"pyproject.toml": project, "plain.py": PLAIN_CLIENT}) as grid:
                start = ArrayRecord(perceptron((64,), [32], 10).state_dict())
                fedavg = strategy.FedAvg(fraction_evaluate=0.0, min_train_nodes=3)
                result = fedavg.start(
                    grid, start, ROUNDS, evaluate_fn=lambda *_: plain.append(time.perf_counter())
                )
                assert len(result.train_metrics_clientapp) == ROUNDS
    print(f"\nA round on three nodes: {pace(ours[:-1]):.1f} s, and {pace(plain[1:]):.1f} s in plain Flower")


if __name__ == "__main__":
    logging.getLogger("flwr").setLevel(logging.ERROR)
    for part in sys.argv[1:] or ("aggregate", "crowd", "rounds"):
        {"aggregate": aggregate, "crowd": crowd, "rounds": rounds}[part]()
