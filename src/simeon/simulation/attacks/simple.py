"""Attacks that need no knowledge of the defence."""

from typing import Any, Literal

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from simeon.simulation.attacks.base import Attack, View
from simeon.types import Array


class Blind(Attack):
    @property
    def informed(self) -> bool:
        return False


class Noise(Blind):
    """Train honestly, then add Gaussian noise to every weight (the Simeon paper, section 5)."""

    name: Literal["noise"] = "noise"
    sigma: NonNegativeFloat = 1.0

    def craft(self, view: View) -> Array:
        return view.own + self.sigma * view.noise()


class Collusion(Blind):
    """Train honestly, then all add the same agreed noise to the same agreed weights (section 6)."""

    name: Literal["collusion"] = "collusion"
    weights: PositiveInt = 100
    sigma: NonNegativeFloat = 1.0

    def craft(self, view: View) -> Array:
        agreed, sent = view.agreed(), view.own.copy()
        chosen = agreed.choice(sent.shape[1], min(self.weights, sent.shape[1]), replace=False)
        sent[:, chosen] += agreed.normal(0, self.sigma, len(chosen))
        return sent


class SignFlip(Blind):
    """Send the opposite of one's own update, times `scale`."""

    name: Literal["sign-flip"] = "sign-flip"
    scale: PositiveFloat = 1.0

    def craft(self, view: View) -> Array:
        return -self.scale * view.own


class LabelFlip(Blind):
    """Train with the labels in reverse order: of ten classes, 0 becomes 9."""

    name: Literal["label-flip"] = "label-flip"

    @property
    def poisons_data(self) -> bool:
        """It does."""
        return True

    def tamper(self, inputs: Any, labels: Any, classes: int, brightest: float) -> None:
        labels[...] = classes - 1 - labels


class Echo(Blind):
    """Return the global model unchanged."""

    name: Literal["echo"] = "echo"

    def craft(self, view: View) -> Array:
        return np.zeros_like(view.own)


class Mimic(Attack):
    """All copy one honest client, to give its data too much weight (Karimireddy et al., 2022).

    It is the one furthest out along the honest updates' main direction in the first round.
    """

    name: Literal["mimic"] = "mimic"

    def craft(self, view: View) -> Array:
        if "victim" not in view.memory:
            _, directions = np.linalg.eigh(view.centred @ view.centred.T)
            view.memory["victim"] = np.array(abs(directions[:, -1]).argmax())
        return view.all_send(view.honest[view.memory["victim"] % len(view.honest)])
