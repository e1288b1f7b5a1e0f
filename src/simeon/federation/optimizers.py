"""Server optimisers: how the coordinator moves the model towards a round's aggregate, whatever the rule."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from simeon.arrays.buffers import is_statistic
from simeon.arrays.entries import is_copy, is_trainable
from simeon.settings import Settings
from simeon.types import Array

_ADAPTIVE_DEFAULTS = {"learning_rate": 0.01, "momentum": 0.9}
# Checkpoints store each moment under its tensor's name, with one of these before it.
_FIRST_MOMENT = "m/"
_SECOND_MOMENT = "v/"


class ServerOptimizer(Settings):
    """An optimiser that takes the aggregate less the model for a pseudo-gradient.

    Plain `sgd` gives the paper's (1 − η)·model + η·aggregate. With momentum it is FedAvgM (Hsu et
    al., 2019). `adam` and `yogi` are FedAdam and FedYogi (Reddi et al., 2021).

    Attributes:
        optimizer: `sgd`, `adam` or `yogi`.
        learning_rate: The server's step size η. The default is 1, or 0.01 for `adam` and `yogi`.
        momentum: The decay of the first moment. The default is 0, or 0.9 for `adam` and `yogi`.
        beta2: The decay of the second moment, for `adam` and `yogi`.
        tau: What `adam` and `yogi` add to the root of the second moment before they divide by it.
    """

    optimizer: Literal["sgd", "adam", "yogi"] = "sgd"
    learning_rate: PositiveFloat = 1.0
    momentum: float = Field(0.0, ge=0, lt=1)
    beta2: float = Field(0.99, ge=0, lt=1)
    tau: PositiveFloat = 1e-3

    @model_validator(mode="before")
    @classmethod
    def _fill_adaptive_defaults(cls, table: Any) -> Any:
        if isinstance(table, dict) and table.get("optimizer") in ("adam", "yogi"):
            return _ADAPTIVE_DEFAULTS | table
        return table

    @property
    def _is_plain_sgd(self) -> bool:
        return self.optimizer == "sgd" and not self.momentum

    def step(
        self, model: Mapping[str, Array], aggregate: Mapping[str, Array], moments: Mapping[str, Array]
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """Take one step from the model towards the aggregate. None of the arguments is changed.

        Args:
            model: The global model that the round started from.
            aggregate: The rule's aggregate of the clients' models.
            moments: What the last step returned, or an empty mapping before the first.

        Returns:
            The next model and the next moments. A tensor that is not trained is as in the aggregate.
        """
        next_model = dict(aggregate)
        next_moments: dict[str, Array] = {}
        for name, weights in model.items():
            if self._takes_aggregate(name) or not is_trainable(weights):
                continue
            has_momentum = _FIRST_MOMENT + name in moments
            if not has_momentum and is_copy(aggregate[name], weights):  # a frozen tensor
                continue
            wide_weights = weights.astype(np.result_type(weights, np.float32))
            direction, tensor_moments = self._direction(name, aggregate[name] - wide_weights, moments)
            next_moments |= tensor_moments
            next_model[name] = np.asarray(wide_weights + self.learning_rate * direction, weights.dtype)
        return next_model, next_moments

    def _takes_aggregate(self, name: str) -> bool:
        """Return whether this tensor's next value is simply its aggregate."""
        if is_statistic(name):
            # A running statistic is never overshot, so that a variance stays positive.
            return not self._is_plain_sgd or self.learning_rate >= 1
        return self._is_plain_sgd and self.learning_rate == 1

    def _direction(
        self, name: str, update: Array, moments: Mapping[str, Array]
    ) -> tuple[Array, dict[str, Array]]:
        """Return one tensor's step before the learning rate, and its next moments."""
        if self._is_plain_sgd:
            return update, {}
        first_key = _FIRST_MOMENT + name
        update_weight = 1 if self.optimizer == "sgd" else 1 - self.momentum
        first_moment = self.momentum * moments.get(first_key, 0) + update_weight * update
        if self.optimizer == "sgd":
            return first_moment, {first_key: first_moment}

        second_key = _SECOND_MOMENT + name
        previous = moments.get(second_key, 0)
        square = update * update
        change = square - previous
        if self.optimizer == "yogi":
            change = square * np.sign(change)
        second_moment = previous + (1 - self.beta2) * change
        direction = first_moment / (np.sqrt(second_moment) + self.tau)
        return direction, {first_key: first_moment, second_key: second_moment}
