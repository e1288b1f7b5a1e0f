"""What a curious coordinator can do: rebuild a site's training image from its update.

For one example, a first-layer neuron's change in weights is its change in bias times the input. So
dividing one by the other gives the image back, wherever a neuron fired for that example alone. The
attacker here is generous to itself: of all the neurons' guesses, it is told the best.

Run it with the `lab` and `privacy` extras. It writes inversion.png.
"""

import copy
from functools import cache

import numpy as np
import torch

from simeon.privacy import Ledger, Noise, PrivateSGD, rehearse
from simeon.report import figures
from simeon.tasks.classifiers.networks import perceptron
from simeon.tasks.classifiers.settings import Data
from simeon.tasks.classifiers.sources.public import fashion_mnist

SITES, BATCH, WIDTH, PIXELS = 20, 4, 128, 784


@cache
def examples():
    """The first is the target."""
    found = fashion_mnist(Data())
    return found.inputs[: SITES * BATCH].reshape(-1, PIXELS) / 255, found.labels.astype(int)


def flat(network):
    return torch.nn.utils.parameters_to_vector(network.parameters()).detach().numpy()


def update(network, site, noise=None):
    """One step on the site's few images."""
    own, rows = copy.deepcopy(network), slice(site * BATCH, (site + 1) * BATCH)
    inputs, labels = torch.tensor(examples()[0][rows]).float(), torch.tensor(examples()[1][rows])
    if noise:
        trainer = PrivateSGD(noise, Ledger(noise, {}), rounds=1, batch_size=BATCH, learning_rate=0.1)
        trainer.train(own, inputs, labels)
    else:
        torch.nn.functional.cross_entropy(own(inputs), labels).backward()
        torch.optim.SGD(own.parameters(), 0.1).step()
    return flat(own) - flat(network)


def rebuilt(vector):
    """The best guess, and its correlation with the image."""
    weights, biases = vector[: WIDTH * PIXELS].reshape(WIDTH, PIXELS), vector[WIDTH * PIXELS :][:WIDTH]
    guesses = weights[biases != 0] / biases[biases != 0, None]
    likeness = np.corrcoef(examples()[0][0], guesses)[0, 1:]
    return guesses[likeness.argmax()], likeness.max()


def attempts():
    torch.manual_seed(0)
    network = perceptron((PIXELS,), [WIDTH], 10)
    updates = [update(network, site) for site in range(SITES)]
    masked = rehearse(updates, mode="masked")
    upload = next(m.tensors["update"] for m in masked.messages if (m.sender, m.kind) == ("site-0", "train"))
    return {
        "clear update": rebuilt(updates[0]),
        "masked upload": rebuilt(upload.view(np.int32).astype(float)),
        f"masked sum of {SITES}": rebuilt(masked.value),
        "DP-SGD update, ε = 8": rebuilt(update(network, 0, Noise(epsilon=8.0))),
    }


if __name__ == "__main__":
    with figures.styled():
        figure = figures.new(9, 2.2)
        panels = {"a site's image": (examples()[0][0], None), **attempts()}
        for axes, (title, (image, likeness)) in zip(
            figure.subplots(1, len(panels)), panels.items(), strict=True
        ):
            axes.imshow(image.reshape(28, 28), "gray")
            axes.set_title(
                f"{title}\n" if likeness is None else f"{title}\ncorrelation {likeness:.2f}", size=9
            )
            axes.axis("off")
        figure.savefig("inversion.png", dpi=110)
