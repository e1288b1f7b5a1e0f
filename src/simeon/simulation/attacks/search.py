"""The searching attacker, who tries its updates on a copy of the defence before it sends them."""

import math
from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
from pydantic import Field, NonNegativeFloat

from simeon.simulation.attacks.base import Attack, View, unit
from simeon.types import Array

Direction = Literal["mean", "std", "sign", "fixed", "principal"]
Disguise = Literal["none", "noise", "zero-sum", "own", "clones"]
PROBES = 24  # a round; the same for every attack that searches, against every rule
_SIZES = 0.03, 30.0  # in honest spreads


def heading(view: View, direction: Direction) -> Array:
    """The unit vector along which to push the aggregate."""
    match direction:
        case "mean":
            return unit(-view.mean)
        case "std":
            return unit(-view.std)
        case "sign":
            return unit(-np.sign(view.mean))
        case "fixed":
            return unit(view.agreed().choice(np.array([-1, 1], view.mean.dtype), len(view.mean)))
        case "principal":  # where honest clients differ most, so where a push is hardest to see
            _, vectors = np.linalg.eigh(view.centred @ view.centred.T)
            main = unit(vectors[:, -1] @ view.centred)
            if main @ view.memory.get("heading", -view.mean) < 0:
                main = -main
            view.memory["heading"] = main
            return main


def costume(view: View, disguise: Disguise) -> Array:
    """What each attacker adds to the honest mean, to look like an honest client."""
    f, d = view.own.shape
    match disguise:
        case "none":
            return np.zeros_like(view.own)
        case "noise":
            return view.noise() * (view.spread / math.sqrt(d))
        case "zero-sum":
            noise = view.noise()
            zero_sum: Array = (noise - noise.mean(0)) * (view.spread * (f / max(f - 1, 1) / d) ** 0.5)
            return zero_sum
        case "own":
            own: Array = view.own - view.mean
            return own
        case "clones":
            return view.centred[np.resize(view.agreed().permutation(len(view.honest)), f)]


def search(view: View, push: Array, costumes: Sequence[Array], probes: int) -> Array:
    """The mean + size·push + costume that moves the defence's aggregate furthest along `push`.

    Each costume is tried around its best size of the last round, and at random sizes. The last
    few probes refine the winner.
    """
    step = (view.spread or float(np.linalg.norm(view.mean))) * push
    starts = [view.mean + worn for worn in costumes]
    sizes = view.memory.get("sizes", np.ones(len(costumes))).copy()
    harms = np.full(len(costumes), -np.inf)

    def attempt(worn: int, size: float) -> None:
        size = float(min(max(size, _SIZES[0]), _SIZES[1]))
        harm = (view.probe(starts[worn] + size * step) - view.mean) @ push
        if harm > harms[worn]:
            harms[worn], sizes[worn] = harm, size

    each = max(1, (probes - 4) // len(costumes))
    for worn, last in enumerate(sizes.copy()):
        scattered = np.geomspace(*_SIZES, max(each - 3, 0), endpoint=False)
        scattered *= (_SIZES[1] / _SIZES[0]) ** (view.random.random() / max(len(scattered), 1))
        for size in [last, last * 1.5, last / 1.5, *scattered][:each]:
            attempt(worn, size)
    best, left = int(harms.argmax()), probes - each * len(costumes)
    for k in range(left):
        attempt(best, sizes[best] * 1.2 ** ((-1) ** k / (1 + k // 2)))
    view.memory["sizes"] = sizes
    sent: Array = starts[best] + float(sizes[best]) * step
    return sent


class Search(Attack):
    """Send the honest mean + size × direction + disguise.

    Size and disguise are searched for each round, unless they are given. A given `size` is in
    units of the honest spread, or of the honest mean's length if that is the direction: holding
    it steady is the way to deceive a rule that remembers. `blend` scales the disguise.
    """

    name: Literal["search"] = "search"
    direction: Direction = "mean"
    disguise: Disguise | Literal["search"] = "search"
    size: NonNegativeFloat | Literal["search"] = "search"
    blend: NonNegativeFloat = 1.0
    probes: int = Field(PROBES, ge=9, le=10_000)

    def craft(self, view: View) -> Array:
        push = heading(view, self.direction)
        disguises = get_args(Disguise) if self.disguise == "search" else [self.disguise]
        costumes = [self.blend * costume(view, disguise) for disguise in disguises]
        if self.size == "search":
            return search(view, push, costumes, self.probes)
        length = float(np.linalg.norm(view.mean)) if self.direction == "mean" else view.spread
        candidates: list[Array] = [view.mean + self.size * length * push + worn for worn in costumes]
        if len(candidates) == 1:
            return candidates[0]
        return max(candidates, key=lambda sent: float(view.probe(sent) @ push))
