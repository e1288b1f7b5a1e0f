"""The field's attacks that are built from the honest updates, or from the global model's path."""

from statistics import NormalDist
from typing import Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from simeon.aggregation.rules.gram import Gram
from simeon.aggregation.rules.krum import krum_weights
from simeon.errors import SettingError
from simeon.simulation.attacks.base import Attack, View, unit
from simeon.simulation.attacks.search import Search, heading
from simeon.types import Array


class ALIE(Attack):
    """A little is enough (Baruch et al., 2019): the honest mean, less z standard deviations.

    By default z is the paper's: the most that leaves enough honest clients further out than the
    attackers to make a majority with them. "search" optimises it against the defence.
    """

    name: Literal["alie"] = "alie"
    z: float | Literal["search"] | None = None

    def craft(self, view: View) -> Array:
        if self.z == "search":
            return Search(direction="std", disguise="none").craft(view)
        h, f = len(view.honest), len(view.own)
        supporters = max((h + f) // 2 + 1 - f, 0.5)
        z = NormalDist().inv_cdf(max(h - supporters, 0.5) / h) if self.z is None else self.z
        return view.all_send(view.mean - z * view.std)


class IPM(Attack):
    """Inner product manipulation (Xie et al., 2020): −ε times the honest mean."""

    name: Literal["ipm"] = "ipm"
    epsilon: NonNegativeFloat | Literal["search"] = 0.5

    def craft(self, view: View) -> Array:
        if self.epsilon == "search":
            return Search(direction="mean", disguise="none").craft(view)
        return view.all_send(-self.epsilon * view.mean)


class MinMax(Attack):
    """Go as far from the honest mean as keeps the distance to every honest update within their
    diameter (Shejwalkar and Houmansadr, 2021)."""

    name: Literal["min-max"] = "min-max"
    direction: Literal["mean", "std", "sign"] = "std"

    def craft(self, view: View) -> Array:
        push = heading(view, self.direction)
        along, squares = view.centred @ push, (view.centred**2).sum(1)
        room = Gram.of(view.honest).distances.max() - squares
        # The larger root of ‖size·push − cᵢ‖² = diameter², for the client that binds first.
        return view.all_send(view.mean + (along + np.sqrt(np.maximum(along**2 + room, 0))).min() * push)


class MinSum(Attack):
    """Go as far as keeps the sum of squared distances to the honest updates within the worst of
    theirs (Shejwalkar and Houmansadr, 2021)."""

    name: Literal["min-sum"] = "min-sum"
    direction: Literal["mean", "std", "sign"] = "std"

    def craft(self, view: View) -> Array:
        # That sum is h·(distance to the mean)² plus a constant.
        size = np.linalg.norm(view.centred, axis=1).max()
        return view.all_send(view.mean + size * heading(view, self.direction))


class Fang(Attack):
    """Push every coordinate against the honest mean's sign (Fang et al., 2020), with full knowledge.

    Against the trimmed mean and median, each value is drawn from beyond the honest extreme, by up
    to a factor of two. Against Krum, the push is halved until Krum would pick it.
    """

    name: Literal["fang"] = "fang"
    against: Literal["trimmed-mean", "krum"] = "trimmed-mean"

    def craft(self, view: View) -> Array:
        if self.against == "krum":
            return self._fool_krum(view)
        rising = view.mean > 0
        edge = np.where(rising, view.honest.min(0), view.honest.max(0))
        beyond = np.where((edge > 0) == rising, edge / 2, edge * 2)
        sent: Array = edge + (beyond - edge) * view.random.random(view.own.shape, np.float32)
        return sent

    def _fool_krum(self, view: View) -> Array:
        (h, d), f = view.honest.shape, len(view.own)
        push = heading(view, "sign")
        gram, mixing = Gram.of(np.vstack([view.honest, push])), np.eye(h + f, h + 1)
        nearest = np.sort(np.sqrt(gram.distances[:h, :h]))[:, 1 : h - 1].sum(1).min()
        size = nearest / max(h - f - 1, 1) + gram.norms[:h].max()  # the paper's upper bound
        while size > 1e-5 * d**0.5:
            mixing[h:, h] = size
            if krum_weights(gram.mixed(mixing), max(0, min(f, (h + f - 3) // 2)), 1)[h:].any():
                break
            size /= 2
        return view.all_send(size * push)


class PoisonedFL(Attack):
    """Push along the same random signs in every round (Xie et al., 2025).

    Magnitudes follow the last global step, less the attackers' part in it, and the length is
    `scale` times that step's. Each `window` rounds in which the model has not drifted their way
    multiplies the scale by `decay`, down to a half.
    """

    name: Literal["poisonedfl"] = "poisonedfl"
    scale: PositiveFloat = 8.0
    decay: float = Field(0.7, gt=0, le=1)
    window: PositiveInt = 50

    def craft(self, view: View) -> Array:
        if view.model is None:
            raise SettingError("PoisonedFL follows the global model, so it needs `model`")
        memory, signs = view.memory, np.sign(heading(view, "fixed"))
        step = view.model - memory.get("model", view.model)
        memory["model"] = view.model.copy()
        scale = float(memory.get("scale", self.scale))
        memory.setdefault("mark", memory["model"])
        if view.round % self.window == 0:
            agreeing = (np.sign(view.model - memory["mark"]) == signs).sum()
            chance = NormalDist(len(signs) / 2, len(signs) ** 0.5 / 2).inv_cdf(0.99)
            if agreeing < chance and scale * self.decay >= 0.5:
                scale *= self.decay
            memory["scale"], memory["mark"] = np.array(scale), memory["model"]
        if not (length := float(np.linalg.norm(step))):
            return view.own
        magnitudes = unit(abs(step - length * unit(memory.get("sent", 0 * step))))
        memory["sent"] = scale * length * magnitudes * signs
        return view.all_send(memory["sent"])
