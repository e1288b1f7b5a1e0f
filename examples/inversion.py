"""What a curious coordinator can do: rebuild a site's training image from its update.

For one example, a first-layer neuron's change in weights is its change in bias times the input. So
dividing one by the other gives the image back, wherever a neuron fired for that example alone. The
attacker here is generous to itself: of all the neurons' guesses, it is told the best.

Run it with the `lab` and `privacy` extras. It writes inversion.png.
"""

import copy

import numpy as np
import torch

from simeon.privacy import Ledger, Noise, PrivateSGD, rehearse
from simeon.report import figures
from simeon.tasks.classifiers.networks import perceptron
from simeon.tasks.classifiers.settings import Data
from simeon.tasks.classifiers.sources.public import fashion_mnist

SITES = 20
BATCH = 4  # images at each site
WIDTH = 128  # of the hidden layer
SIDE = 28
PIXELS = SIDE * SIDE
LEARNING_RATE = 0.1


def load_sites():
    """Return the images, of the shape (sites, batch, pixels), and their labels. The first is the target."""
    examples = fashion_mnist(Data())
    images = examples.inputs[: SITES * BATCH].reshape(SITES, BATCH, PIXELS) / 255
    labels = examples.labels[: SITES * BATCH].reshape(SITES, BATCH).astype(int)
    return images, labels


def flatten(network):
    """Return the network's parameters as one vector."""
    return torch.nn.utils.parameters_to_vector(network.parameters()).detach().numpy()


def site_update(network, images, labels, noise=None):
    """Return the update from one step on a site's few images, which is a step of DP-SGD if there is noise."""
    trained = copy.deepcopy(network)
    inputs = torch.tensor(images).float()
    targets = torch.tensor(labels)
    if noise is None:
        torch.nn.functional.cross_entropy(trained(inputs), targets).backward()
        torch.optim.SGD(trained.parameters(), LEARNING_RATE).step()
    else:
        trainer = PrivateSGD(
            noise, Ledger(noise, {}), rounds=1, batch_size=BATCH, learning_rate=LEARNING_RATE
        )
        trainer.train(trained, inputs, targets)
    return flatten(trained) - flatten(network)


def reconstruct(update, target):
    """Return the best guess at the target image, and its correlation with it."""
    weights = update[: WIDTH * PIXELS].reshape(WIDTH, PIXELS)
    biases = update[WIDTH * PIXELS :][:WIDTH]
    fired = biases != 0
    guesses = weights[fired] / biases[fired, None]
    correlations = np.corrcoef(target, guesses)[0, 1:]
    return guesses[correlations.argmax()], correlations.max()


def attempts():
    """Return a reconstruction from each thing that a coordinator might see, by its title."""
    images, labels = load_sites()
    torch.manual_seed(0)
    network = perceptron((PIXELS,), [WIDTH], 10)
    updates = [site_update(network, images[site], labels[site]) for site in range(SITES)]
    masked = rehearse(updates, mode="masked")
    upload = next(
        message.tensors["update"]
        for message in masked.messages
        if message.sender == "site-0" and message.kind == "train"
    )
    visible = {
        "clear update": updates[0],
        "masked upload": upload.view(np.int32).astype(float),
        f"masked sum of {SITES}": masked.value,
        "DP-SGD update, ε = 8": site_update(network, images[0], labels[0], Noise(epsilon=8.0)),
    }
    return {title: reconstruct(update, images[0, 0]) for title, update in visible.items()}


def main():
    """Draw the target beside each reconstruction."""
    images, _ = load_sites()
    panels = {"a site's image\n": images[0, 0]}
    for title, (guess, correlation) in attempts().items():
        panels[f"{title}\ncorrelation {correlation:.2f}"] = guess
    with figures.styled():
        figure = figures.new(9, 2.2)
        for axes, (title, image) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
            axes.imshow(image.reshape(SIDE, SIDE), "gray")
            axes.set_title(title, size=9)
            axes.axis("off")
        figure.savefig("inversion.png", dpi=110)


if __name__ == "__main__":
    main()
