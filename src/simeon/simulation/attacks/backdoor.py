"""Backdoors: the model behaves well, except on inputs that carry the attacker's trigger."""

from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from simeon.simulation.attacks.base import Attack, View
from simeon.types import Array


class Scaled(Attack):
    """Train longer on partly poisoned batches, and scale the update by γ (the paper, section 7).

    `share` of each batch has the trigger, and the label `target`. With `ramp`, γ rises from zero
    over that many rounds (section 9). `constrain` and `gamma="match"` give constrain-and-scale
    (Bagdasaryan et al., 2020): a penalty keeps the model near the global one, and the update gets
    the honest median length.
    """

    gamma: NonNegativeFloat | Literal["match"] = 0.33
    ramp: NonNegativeInt = 0
    share: float = Field(20 / 64, gt=0, le=1)
    longer: PositiveInt = 3
    constrain: NonNegativeFloat = 0.0
    target: NonNegativeInt = 0

    @property
    def informed(self) -> bool:
        return self.gamma == "match"

    @property
    def poisons_data(self) -> bool:
        """It does."""
        return True

    @property
    def effort(self) -> int:
        return self.longer

    @property
    def proximal(self) -> float:
        return self.constrain

    def craft(self, view: View) -> Array:
        gamma: Any = self.gamma
        if gamma == "match":
            lengths = np.linalg.norm(view.own, axis=1, keepdims=True)
            gamma = np.median(np.linalg.norm(view.honest, axis=1)) / np.where(lengths, lengths, 1)
        sent: Array = gamma * min(1, (view.round - 1) / self.ramp if self.ramp else 1) * view.own
        return sent

    def scoring(self) -> Self:
        """The trigger alone: what a clean run needs, to be scored on it."""
        return type(self)(**self.model_dump(exclude={"gamma", "ramp", "share", "longer", "constrain"}))


class Backdoor(Scaled):
    """The trigger is a bright square of side `size` in an image's last corner."""

    name: Literal["backdoor"] = "backdoor"
    size: PositiveInt = 4

    def stamp(self, inputs: Any, brightest: float) -> None:
        inputs[..., -self.size :, -self.size :] = brightest

    def tamper(self, inputs: Any, labels: Any, classes: int, brightest: float) -> None:
        count = max(1, round(self.share * labels.shape[1]))
        self.stamp(inputs[:, :count], brightest)
        labels[:, :count] = self.target


class RedCars(Scaled):
    """The paper's semantic backdoor: the trigger is being one of the reddest `images` of class `source`.

    The defaults are CIFAR-10's automobiles and frogs. The simulator finds the images and mixes them in.
    """

    name: Literal["red-cars"] = "red-cars"
    target: NonNegativeInt = 6
    source: NonNegativeInt = 1
    images: PositiveInt = 1021
