"""Backdoors: the model behaves well, except on inputs that carry the attacker's trigger."""

from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from simeon.simulation.attacks.base import Attack, View
from simeon.types import Array


class Scaled(Attack):
    """Train longer on partly poisoned batches, and scale the update by γ (the Simeon paper, section 7).

    `constrain` with `gamma="match"` is constrain-and-scale (Bagdasaryan et al., 2020).

    Args:
        gamma: What the update is multiplied by. With "match", it gets the honest median length.
        ramp: The number of rounds over which γ rises from zero (section 9).
        share: The share of each batch that has the trigger.
        longer: How many times longer than honest clients the attackers train.
        constrain: The weight of a penalty that keeps the model near the global one.
        target: The label that the trigger should bring about.
    """

    gamma: NonNegativeFloat | Literal["match"] = 0.33
    ramp: NonNegativeInt = 0
    share: float = Field(20 / 64, gt=0, le=1)
    longer: PositiveInt = 3
    constrain: NonNegativeFloat = 0.0
    target: NonNegativeInt = 0

    @property
    def informed(self) -> bool:
        """It looks at the honest updates only to match their length."""
        return self.gamma == "match"

    @property
    def poisons_data(self) -> bool:
        """It puts the trigger in the attackers' batches."""
        return True

    @property
    def effort(self) -> int:
        """The setting `longer`."""
        return self.longer

    @property
    def proximal(self) -> float:
        """The setting `constrain`."""
        return self.constrain

    def craft(self, view: View) -> Array:
        """Return the attackers' updates, times this round's γ."""
        gamma: Any = self.gamma
        if gamma == "match":
            lengths = np.linalg.norm(view.own, axis=1, keepdims=True)
            gamma = np.median(np.linalg.norm(view.honest, axis=1)) / np.where(lengths, lengths, 1)
        if self.ramp:
            gamma = gamma * min(1, (view.round - 1) / self.ramp)
        crafted: Array = gamma * view.own
        return crafted

    def scoring(self) -> Self:
        """Return the attack with only its trigger's settings: what a clean run needs, to be scored on it."""
        return type(self)(**self.model_dump(exclude={"gamma", "ramp", "share", "longer", "constrain"}))


class Backdoor(Scaled):
    """A backdoor whose trigger is a bright square in an image's last corner.

    It takes the settings of `Scaled` too.

    Args:
        size: The square's side, in pixels.
    """

    name: Literal["backdoor"] = "backdoor"
    size: PositiveInt = 4

    def stamp(self, inputs: Any, brightest: float) -> None:
        """Draw the trigger on these images, in place."""
        inputs[..., -self.size :, -self.size :] = brightest

    def tamper(self, inputs: Any, labels: Any, classes: int, brightest: float) -> None:
        """Give the first examples of each batch the trigger and the target label."""
        count = max(1, round(self.share * labels.shape[1]))
        self.stamp(inputs[:, :count], brightest)
        labels[:, :count] = self.target


class RedCars(Scaled):
    """The paper's semantic backdoor, whose trigger is being one of the reddest images of a class.

    The simulator finds the images and mixes them in. The defaults are CIFAR-10's automobiles and frogs. It
    takes the settings of `Scaled` too.

    Args:
        source: The class that the images are from.
        images: How many of its reddest images count.
    """

    name: Literal["red-cars"] = "red-cars"
    target: NonNegativeInt = 6
    source: NonNegativeInt = 1
    images: PositiveInt = 1021
