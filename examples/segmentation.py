"""Segmentation with Dice loss and local BatchNorm (FedBN), across five hospitals of which one is faulty."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import simeon


def make_network():
    """Return a network that gives each pixel its chance of lying in a lesion."""
    layers = []
    for inputs in (1, 8):
        layers += [nn.Conv2d(inputs, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(8, 1, 1), nn.Sigmoid())


def dice(predicted, masks):
    """Return the mean Dice overlap of a batch of images, which is 1 at best."""
    overlap = (predicted * masks).sum((1, 2, 3))
    return ((2 * overlap + 1) / ((predicted + masks).sum((1, 2, 3)) + 1)).mean()


def load(source):
    """Make up a hospital's scans of round lesions. A real task would read the folder that `source` names."""
    random = torch.Generator().manual_seed(int(source))
    pixels = torch.arange(24.0)
    down, across, radius = torch.rand(3, 96, 1, 1, 1, generator=random)
    distances = torch.hypot(pixels[:, None] - 4 - 16 * down, pixels - 4 - 16 * across)
    masks = (distances < 3 + 3 * radius).float()
    contrast, brightness, grain = torch.rand(3, generator=random)  # of this hospital's scanner
    noise = (0.5 + 0.5 * grain) * torch.randn(masks.shape, generator=random)
    scans = (0.5 + 3 * contrast) * (masks + noise) + 4 * brightness
    return TensorDataset(scans[:64], masks[:64]), TensorDataset(scans[64:], masks[64:])


task = simeon.TorchTask(
    make_network,
    loss=lambda predicted, masks: 1 - dice(predicted, masks),
    optimizer=lambda parameters: torch.optim.Adam(parameters, lr=0.03),
    batch_metrics={"dice": lambda predicted, masks: dice(predicted.round(), masks)},
    batch_size=16,
    local=nn.BatchNorm2d,
    load=load,
)

if __name__ == "__main__":
    names = "north", "south", "east", "centre", "west"
    sites = {name: load(number) for number, name in enumerate(names)}
    fault = simeon.attacks.SignFlip(scale=5)  # it sends its update reversed, and five times as long
    run = simeon.simulate(task, sites, rounds=20, mode="committee", attack=fault, attackers=["west"])
    print(run.site_metrics, run.rounds[-1].reasons)
