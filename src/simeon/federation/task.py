"""What a user writes: a task. The rest of Simeon knows nothing of models, losses or data."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from simeon.types import Array, Model

if TYPE_CHECKING:
    from simeon.privacy.dp.records import RecordPrivacy
    from simeon.privacy.settings import Noise


@dataclass
class Context:
    """What a task is told each time that it trains.

    Attributes:
        site: The name of the site whose data it is.
        round: The round's number, from 1.
        rounds: How many rounds the run has, for a learning-rate schedule.
        seed: A 32-bit seed that differs by site and round, and follows from the run's. It is no secret.
        random: A NumPy generator of the same kind.
        state: Arrays by name that stay at the site from round to round, such as an optimiser's. Change it
            freely. It is saved with the checkpoints, unless training fails.
        dp: Under record-level differential privacy, the means to take private steps. Otherwise None.
    """

    site: str = "site"
    round: int = 1
    rounds: int = 1
    seed: int = 0
    random: np.random.Generator = field(default_factory=np.random.default_rng)
    state: dict[str, Any] = field(default_factory=dict)
    dp: "RecordPrivacy | None" = None


class Task(ABC):
    """Your training code. Subclass it, and write `initial`, `train` and `evaluate`.

    A *model* is a dict of arrays or torch tensors, a list of them, or one array. Each method is given it in
    the form that `initial` returned, as a copy that it may change. *Data* is one site's, and may be anything.

    In a simulation one task object serves every site, so keep nothing of a site on `self`: that is what
    `context.state` is for.

    Attributes:
        maximize: The name of the main metric, if higher is better. It picks the best round and worst site.
        minimize: The same, if lower is better. With neither, the main metric is the first that has a usual
            name, such as "loss" or "accuracy".
        local: Patterns, such as "head.*", for the names of tensors that each site keeps to itself.
    """

    maximize: str | None = None
    minimize: str | None = None
    local: Sequence[str] = ()

    @abstractmethod
    def initial(self, seed: int) -> Model:
        """Return the first model: the tensors that are trained, and no frozen ones.

        Every party calls it once, with the run's seed, before `train` or `evaluate`.
        """

    @abstractmethod
    def train(self, model: Model, data: Any, context: Context) -> Model:
        """Train the model on one site's data for one round, and return it."""

    def evaluate(self, model: Model, data: Any) -> Mapping[str, float]:
        """Measure the model on one site's data, and return numbers by name.

        Sites' figures are averaged by their `size`, or by a number returned under the name "examples".
        """
        return {}

    def load(self, source: str) -> Any:
        """Open one site's data. `simeon run`, `simeon sweep` and real sites call it, and `simulate` does not.

        Args:
            source: What the experiment's `sites`, or a real site's `data`, says. If that names a file or a
                folder, it is given as an absolute path.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method load(source), to open a site's data")

    def size(self, data: Any) -> int | None:
        """Return how many training examples the data has, or None to have all sites count alike.

        The rule `mean` weighs sites by it, as FedAvg does. Robust rules do not believe it.
        """
        return None

    def export(self, model: Model) -> Model:
        """Return what is written to `model.safetensors`: by default just the model."""
        return model

    def frozen(self) -> Mapping[str, Any]:
        """Return the tensors that training uses and never changes, by name.

        A real party that has other ones refuses to start. Any that `initial` also returns travel instead,
        and no noise or rounding moves them.
        """
        return {}

    def check(self, data: Any, dp: "Noise | None") -> None:  # noqa: B027
        """Raise an error if the task could never train on this data, under that noise.

        A real site calls it as it starts, before it spends any budget.
        """

    def record_hashes(self, data: Any) -> Mapping[str, Array]:
        """Return a 64-bit hash of each training record, under a name for the way that it was hashed.

        With them a real site's privacy ledger knows its data again in another file. Without, it knows only
        the same path or the same bytes.
        """
        return {}
