"""Time the simulator beside a plain PyTorch loop over clients and beside ByzFL's.

Each runs FedAvg from the same weights on the same shards, for the same steps, and then tests once.
Loading the data is left out. The device is a GPU if there is one.
"""

import copy
import tempfile
import time
from pathlib import Path

import numpy as np
import peers
import torch
from torch.utils.data import DataLoader, TensorDataset

from simeon.arrays.kernels.threads import thread_count
from simeon.experiment.classification import load_dataset
from simeon.experiment.schema import Experiment
from simeon.simulation.experiments import simulation_of
from simeon.tasks.classifiers.networks import build_network
from simeon.tasks.classifiers.partitions import partition
from simeon.tasks.classifiers.settings import Data
from simeon.tasks.classifiers.sources.public import fashion_mnist


def colour_images(folder):
    """Fashion-MNIST in CIFAR-10's shape: the same work, with nothing more to download."""
    examples, path = fashion_mnist(Data()), Path(folder, "images.npz")
    images = np.pad(examples.inputs, [(0, 0), (0, 0), (2, 2), (2, 2)]).repeat(3, 1)
    labels = examples.labels
    np.savez(path, x_train=images[:5120], y_train=labels[:5120], x_test=images[-2000:], y_test=labels[-2000:])
    return {"name": "npz", "path": str(path)}


def plain_loop(experiment, network, shards, test):
    training, local = experiment.training, copy.deepcopy(network)
    for _ in range(experiment.rounds):
        total = {}
        for inputs, labels in shards:
            local.load_state_dict(network.state_dict())
            optimiser = torch.optim.SGD(local.parameters(), training.learning_rate, training.momentum)
            for batch in torch.randperm(len(labels), device=labels.device).split(training.batch_size):
                optimiser.zero_grad()
                torch.nn.functional.cross_entropy(local(inputs[batch]), labels[batch]).backward()
                optimiser.step()
            total = {name: total.get(name, 0) + value for name, value in local.state_dict().items()}
        network.load_state_dict({name: value / len(shards) for name, value in total.items()})
    with torch.no_grad():
        guesses = torch.cat([network.eval()(batch).argmax(1) for batch in test[0].split(256)])
    return (guesses == test[1]).float().mean().item()


def byzfl(experiment, network, shards, test):
    """The FedAvg branch of its own training loop."""
    training, framework = experiment.training, peers.byzfl_framework(lambda: copy.deepcopy(network))
    common = {
        "model_name": "ours", "device": test[0].device.type, "learning_rate": training.learning_rate,
        "weight_decay": 0.0, "milestones": [], "learning_rate_decay": 1.0, "optimizer_name": "SGD",
        "optimizer_params": {"momentum": training.momentum},
    }  # fmt: skip
    own = {"loss_name": "CrossEntropyLoss", "LabelFlipping": False, "nb_labels": 10, "momentum": 0.0}
    loaders = [DataLoader(TensorDataset(*shard), training.batch_size, shuffle=True) for shard in shards]
    clients = [
        framework.Client(common | own | {"training_dataloader": loader, "store_per_client_metrics": False})
        for loader in loaders
    ]
    rule = {"aggregator_info": {"name": "Average", "parameters": {}}, "pre_agg_list": []}
    server = framework.Server(common | rule | {"test_loader": DataLoader(TensorDataset(*test), 256)})
    for _ in range(experiment.rounds):
        for client, loader in zip(clients, loaders, strict=True):
            client.set_model_state(server.get_dict_parameters())
            client.optimizer.state.clear()  # momentum starts afresh each round, as in the others
            client.compute_model_update(len(loader))
        server.update_model_with_weights([client.get_flat_parameters() for client in clients])
    return server.compute_test_accuracy()


def simeon(experiment, *_):
    return simulation_of(experiment, experiment.rules[0]).driver.run().final("accuracy")


def compare(title, **settings):
    settings["training"]["device"] = "auto"
    experiment = Experiment.model_validate(settings | {"rules": "mean", "evaluate_every": 1000})
    data = load_dataset(experiment)
    parts = partition(data.labels.cpu().numpy(), experiment.population, experiment.data, experiment.seed)
    shards, found = [(data.inputs[part], data.labels[part]) for part in parts], {}
    for run in (simeon, plain_loop, byzfl):
        for rounds in (1, experiment.rounds):  # the first warms up
            network = build_network(experiment.model, data, experiment.seed).to(data.inputs.device)
            start = time.perf_counter()
            shorter = experiment.model_copy(update={"rounds": rounds})
            accuracy = run(shorter, network, shards, (data.test_inputs, data.test_labels))
            found[run] = time.perf_counter() - start, accuracy
    cells = " | ".join(f"{seconds:.2f} s, {accuracy:.1%}" for seconds, accuracy in found.values())
    speed_up = min(found[plain_loop][0], found[byzfl][0]) / found[simeon][0]
    print(f"| {title} | {cells} | {speed_up:.1f}× |", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(thread_count())
    print("| Work | Simeon | Plain loop | ByzFL | Speed-up |\n|---|--:|--:|--:|--:|")
    for width in (32, 128):
        compare(
            f"784-{width}-10 perceptron, 100 clients of 600, 10 rounds",
            rounds=10,
            data={"name": "fashion-mnist"},
            model={"hidden": [width]},
            clients={"count": 100},
            training={},
        )
    with tempfile.TemporaryDirectory() as folder:
        paper = {"batch_size": 64, "learning_rate": 0.01, "momentum": 0.9}
        title = "The paper's network, 20 clients of 256, 10 rounds"
        compare(title, rounds=10, data=colour_images(folder), model={"name": "vgg"}, training=paper)
