"""What the coordinator does with a round's aggregate."""

from collections.abc import Mapping

import numpy as np
from pydantic import PositiveFloat

from simeon.models.buffers import is_variance, mend_variance
from simeon.models.tensors import FLOATS
from simeon.settings import Settings
from simeon.types import Array


class Server(Settings):
    """The next model is (1 − η)·model + η·aggregate, with η the paper's global learning rate."""

    learning_rate: PositiveFloat = 1.0

    def step(self, model: Mapping[str, Array], aggregate: Mapping[str, Array]) -> dict[str, Array]:
        following = dict(aggregate)
        for name, old in model.items():
            if self.learning_rate != 1 and old.dtype in FLOATS:
                wide = old.astype(np.result_type(old, np.float32))
                following[name] = np.asarray(wide + self.learning_rate * (aggregate[name] - wide), old.dtype)
                if is_variance(name):
                    mend_variance(following[name], aggregate[name])
        return following
