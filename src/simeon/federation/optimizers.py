"""What the coordinator does with a round's aggregate, whatever rule made it."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from simeon.arrays.buffers import is_statistic
from simeon.arrays.entries import is_copy, is_trainable
from simeon.settings import Settings
from simeon.types import Array


class ServerOptimizer(Settings):
    """The aggregate less the model is a pseudo-gradient, for an optimiser to follow.

    Plain `sgd` gives the paper's (1 − η)·model + η·aggregate. With momentum it is FedAvgM (Hsu et
    al., 2019). `adam` and `yogi` are FedAdam and FedYogi (Reddi et al., 2021).
    """

    optimizer: Literal["sgd", "adam", "yogi"] = "sgd"
    learning_rate: PositiveFloat = 1.0
    momentum: float = Field(0.0, ge=0, lt=1)
    beta2: float = Field(0.99, ge=0, lt=1)
    tau: PositiveFloat = 1e-3

    @model_validator(mode="before")
    @classmethod
    def _adaptive_defaults(cls, table: Any) -> Any:
        adaptive = isinstance(table, dict) and table.get("optimizer") in ("adam", "yogi")
        return {"learning_rate": 0.01, "momentum": 0.9} | table if adaptive else table

    def step(
        self, model: Mapping[str, Array], aggregate: Mapping[str, Array], moments: Mapping[str, Array]
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """The next model, and the optimiser's next moments. What is not trained is left as it is."""
        following, kept = dict(aggregate), {}
        plain = self.optimizer == "sgd" and not self.momentum
        for name, old in model.items():
            rate = self.learning_rate
            if is_statistic(name):  # never overshot, so a running variance stays positive
                rate = min(rate, 1) if plain else 1
            if (rate == 1 and (plain or is_statistic(name))) or not is_trainable(old):
                continue
            if f"m/{name}" not in moments and is_copy(aggregate[name], old):  # frozen, with no momentum
                continue
            wide = old.astype(np.result_type(old, np.float32))
            step = change = aggregate[name] - wide
            if not plain:
                fresh = 1 if self.optimizer == "sgd" else 1 - self.momentum
                step = kept[f"m/{name}"] = self.momentum * moments.get(f"m/{name}", 0) + fresh * change
            if self.optimizer != "sgd":
                second, square = moments.get(f"v/{name}", 0), change * change
                gap = square - second if self.optimizer == "adam" else square * np.sign(square - second)
                kept[f"v/{name}"] = second + (1 - self.beta2) * gap
                step = step / (np.sqrt(kept[f"v/{name}"]) + self.tau)
            following[name] = np.asarray(wide + rate * step, old.dtype)
        return following, kept
