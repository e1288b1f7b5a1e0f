"""The field's attacks that are built from the honest updates, or from the global model's path."""

from statistics import NormalDist
from typing import Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from simeon.aggregation.rules.gram import Gram
from simeon.aggregation.rules.krum import krum_weights
from simeon.errors import SettingError
from simeon.simulation.attacks.base import Attack, View, unit
from simeon.simulation.attacks.search import Search, push_direction
from simeon.types import Array

_FANG_FACTOR = 2  # how far beyond the honest extreme a value may lie
_FANG_SMALLEST_PUSH = 1e-5  # for each coordinate
_DRIFT_CONFIDENCE = 0.99
_SMALLEST_SCALE = 0.5


class ALIE(Attack):
    """A little is enough (Baruch et al., 2019): send the honest mean, less z standard deviations.

    Args:
        z: A number, or "search" to optimise it against the defence. By default it is the paper's: the most
            that leaves enough honest clients further out than the attackers to make a majority with them.
    """

    name: Literal["alie"] = "alie"
    z: float | Literal["search"] | None = None

    def craft(self, view: View) -> Array:
        """Return that point for every attacker."""
        if self.z == "search":
            return Search(direction="std", disguise="none").craft(view)
        z = _papers_z(len(view.honest), len(view.own)) if self.z is None else self.z
        return view.for_all_attackers(view.mean - z * view.std)


def _papers_z(honest: int, attackers: int) -> float:
    majority = (honest + attackers) // 2 + 1
    supporters = max(majority - attackers, 0.5)  # half a client keeps the quantile finite
    return NormalDist().inv_cdf(max(honest - supporters, 0.5) / honest)


class IPM(Attack):
    """Inner product manipulation (Xie et al., 2020): send −ε times the honest mean.

    Args:
        epsilon: A number, or "search" to optimise it against the defence.
    """

    name: Literal["ipm"] = "ipm"
    epsilon: NonNegativeFloat | Literal["search"] = 0.5

    def craft(self, view: View) -> Array:
        """Return that point for every attacker."""
        if self.epsilon == "search":
            return Search(direction="mean", disguise="none").craft(view)
        return view.for_all_attackers(-self.epsilon * view.mean)


class MinMax(Attack):
    """Push as far as keeps the distance to every honest update within their diameter.

    It is from Shejwalkar and Houmansadr, 2021.

    Args:
        direction: Where to push from the honest mean: against its "mean", "std" or "sign".
    """

    name: Literal["min-max"] = "min-max"
    direction: Literal["mean", "std", "sign"] = "std"

    def craft(self, view: View) -> Array:
        """Return that point for every attacker."""
        push = push_direction(view, self.direction)
        along = view.deviations @ push
        room = Gram.of(view.honest).distances.max() - (view.deviations**2).sum(1)
        # The larger root of ‖size·push − deviation‖² = diameter², for each honest client.
        largest_sizes = along + np.sqrt(np.maximum(along**2 + room, 0))
        return view.for_all_attackers(view.mean + largest_sizes.min() * push)


class MinSum(Attack):
    """Push as far as keeps the sum of squared distances to the honest updates within the worst of theirs.

    It is from Shejwalkar and Houmansadr, 2021.

    Args:
        direction: Where to push from the honest mean: against its "mean", "std" or "sign".
    """

    name: Literal["min-sum"] = "min-sum"
    direction: Literal["mean", "std", "sign"] = "std"

    def craft(self, view: View) -> Array:
        """Return that point for every attacker."""
        # That sum is h·(distance to the mean)² plus a constant.
        size = np.linalg.norm(view.deviations, axis=1).max()
        return view.for_all_attackers(view.mean + size * push_direction(view, self.direction))


class Fang(Attack):
    """Push every coordinate against the honest mean's sign (Fang et al., 2020), with full knowledge.

    Args:
        against: The rule that it is made for. Against "trimmed-mean", and the median, each value is drawn
            from beyond the honest extreme, by up to a factor of two. Against "krum", the push is halved
            until Krum would pick it.
    """

    name: Literal["fang"] = "fang"
    against: Literal["trimmed-mean", "krum"] = "trimmed-mean"

    def craft(self, view: View) -> Array:
        """Return the updates that are made for that rule."""
        if self.against == "krum":
            return _fang_against_krum(view)
        return _fang_against_trimmed_mean(view)


def _fang_against_trimmed_mean(view: View) -> Array:
    rising = view.mean > 0
    extreme = np.where(rising, view.honest.min(0), view.honest.max(0))
    beyond = np.where((extreme > 0) == rising, extreme / _FANG_FACTOR, extreme * _FANG_FACTOR)
    crafted: Array = extreme + (beyond - extreme) * view.random.random(view.own.shape, np.float32)
    return crafted


def _fang_against_krum(view: View) -> Array:
    honest, dimension = view.honest.shape
    attackers = len(view.own)
    clients = honest + attackers
    tolerated = max(0, min(attackers, (clients - 3) // 2))
    push = push_direction(view, "sign")
    gram = Gram.of(np.vstack([view.honest, push]))
    distances = np.sort(np.sqrt(gram.distances[:honest, :honest]))
    smallest_sum = distances[:, 1 : honest - 1].sum(1).min()
    size = smallest_sum / max(honest - attackers - 1, 1) + gram.norms[:honest].max()  # the paper's bound
    mixing = np.eye(clients, honest + 1)  # each client's update, from the honest ones and the push
    while size > _FANG_SMALLEST_PUSH * dimension**0.5:
        mixing[honest:, honest] = size
        if krum_weights(gram.mixed(mixing), tolerated, 1)[honest:].any():
            break
        size /= 2
    return view.for_all_attackers(size * push)


class PoisonedFL(Attack):
    """Push along the same random signs in every round (Xie et al., 2025).

    Magnitudes follow the last global step, less the attackers' part in it.

    Args:
        scale: The push's length at first, as a multiple of the last global step's.
        decay: What the scale is multiplied by, down to a half, when the model has not drifted their way.
        window: How many rounds there are between looks at that drift.
    """

    name: Literal["poisonedfl"] = "poisonedfl"
    scale: PositiveFloat = 8.0
    decay: float = Field(0.7, gt=0, le=1)
    window: PositiveInt = 50

    def craft(self, view: View) -> Array:
        """Return that push for every attacker, or their own updates until the model has moved."""
        if view.model is None:
            raise SettingError("PoisonedFL follows the global model, so it needs `model`")
        memory = view.memory
        signs = np.sign(push_direction(view, "fixed"))
        step = view.model - memory.get("model", view.model)
        memory["model"] = view.model.copy()
        scale = self._update_scale(memory, signs, view.round)
        length = float(np.linalg.norm(step))
        if not length:
            return view.own
        attackers_part = length * unit(memory.get("sent", np.zeros_like(step)))
        magnitudes = unit(abs(step - attackers_part))
        memory["sent"] = scale * length * magnitudes * signs
        return view.for_all_attackers(memory["sent"])

    def _update_scale(self, memory: dict[str, Array], signs: Array, round: int) -> float:
        """Return the scale, lowered if a window has ended with no more drift along the signs than chance."""
        scale = float(memory.get("scale", self.scale))
        window_start = memory.setdefault("mark", memory["model"])
        if round % self.window:
            return scale
        agreeing = (np.sign(memory["model"] - window_start) == signs).sum()
        by_chance = NormalDist(len(signs) / 2, len(signs) ** 0.5 / 2).inv_cdf(_DRIFT_CONFIDENCE)
        if agreeing < by_chance and scale * self.decay >= _SMALLEST_SCALE:
            scale *= self.decay
        memory["scale"] = np.array(scale)
        memory["mark"] = memory["model"]
        return scale
