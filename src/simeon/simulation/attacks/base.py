"""What attackers know in a round, and the shape of an attack."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from simeon.errors import SettingError
from simeon.settings import Settings
from simeon.types import Array


@dataclass
class View:
    """One round as the attackers see it. They collude, and they see the honest updates first."""

    honest: Array
    """(h, d): the honest clients' updates."""
    own: Array
    """(f, d): what the attackers' own training gave."""
    defence: Callable[[Array], Array] | None = None
    """The aggregate that (f, d) crafted updates would lead to. Asking changes nothing."""
    model: Array | None = None
    """(d,): the global model."""
    round: int = 1
    seed: int = 0
    memory: dict[str, Array] = field(default_factory=dict)
    """Pass the same dictionary every round."""

    def __post_init__(self) -> None:
        shapes = self.honest.shape, self.own.shape
        if any(len(shape) != 2 or 0 in shape for shape in shapes) or shapes[0][1] != shapes[1][1]:
            raise SettingError(f"an attack needs (h, d) honest and (f, d) own updates, not {shapes}")

    @cached_property
    def mean(self) -> Array:
        mean: Array = self.honest.mean(0)
        return mean

    @cached_property
    def centred(self) -> Array:
        centred: Array = self.honest - self.mean
        return centred

    @cached_property
    def std(self) -> Array:
        """The honest updates' sample standard deviation, for each coordinate."""
        squares = np.einsum("ij,ij->j", self.centred, self.centred)
        std: Array = np.sqrt(squares / max(1, len(self.honest) - 1))
        return std

    @cached_property
    def spread(self) -> float:
        """How far an honest update typically lies from their mean."""
        return float(np.linalg.norm(self.centred) / len(self.honest) ** 0.5)

    @cached_property
    def random(self) -> np.random.Generator:
        """Fresh each round."""
        return np.random.default_rng([self.seed, 0xA77AC, self.round])

    def agreed(self) -> np.random.Generator:
        """The same in every round: what the attackers settled on beforehand."""
        return np.random.default_rng([self.seed, 0xA77AC])

    def noise(self) -> Array:
        """Standard normal, shaped like `own`."""
        return self.random.standard_normal(dtype=np.float32, out=np.empty(self.own.shape, np.float32))

    def probe(self, crafted: Array) -> Array:
        if self.defence is None:
            raise SettingError("an attack that searches needs a copy of the defence to try")
        return self.defence(crafted)

    def all_send(self, update: Array) -> Array:
        return np.tile(update.astype(self.own.dtype), (len(self.own), 1))


class Attack(Settings):
    """What malicious clients do: to their training, and then to their updates."""

    name: str

    @property
    def informed(self) -> bool:
        """Whether it looks at the honest updates or the defence."""
        return True

    @property
    def poisons_data(self) -> bool:
        """Whether it changes the attackers' training, which only the built-in classifiers allow."""
        return False

    @property
    def effort(self) -> int:
        """How many times longer than honest clients the attackers train."""
        return 1

    @property
    def proximal(self) -> float:
        """The weight of ½‖w − global‖² in the attackers' loss."""
        return 0.0

    def tamper(self, inputs: Any, labels: Any, classes: int, brightest: float) -> None:
        """Poison batches in place. Labels are (clients, batch), as arrays or tensors."""

    def craft(self, view: View) -> Array:
        """The (f, d) updates to send."""
        return view.own


def unit(vector: Array) -> Array:
    scaled: Array = vector / (float(np.linalg.norm(vector)) or 1.0)
    return scaled
