"""What some tasks can do beyond training and evaluating. The built-in classifiers do all three."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from simeon.federation.task import Context, Task
from simeon.types import Array, Model, NamedArrays


class BatchedTask(Task):
    """A task that trains many simulated sites faster together than one by one."""

    @abstractmethod
    def train_together(self, model: NamedArrays, jobs: Sequence[tuple[Any, Context]]) -> Iterator[Model]:
        """Yield what `train` would return for each site's data and context, in order.

        It must not change `model`. It is not used with local tensors, a time limit or DP-SGD.
        """


@dataclass(frozen=True)
class Labels:
    """A site's training labels, as whole numbers below `classes`.

    `reading` is a digest of how they were read from the site's records: which rows, and which classes.
    """

    values: Array
    classes: int
    reading: bytes


class LabelledTask(Task):
    """A task whose labels can be randomised, for label-level differential privacy."""

    @abstractmethod
    def labels(self, data: Any) -> Labels:
        """Return the site's true training labels."""

    @abstractmethod
    def with_labels(self, data: Any, labels: Array) -> Any:
        """Return the data with these training labels in place of its own."""


class TunableTask(Task):
    """A task that can fit the last model to one site."""

    @abstractmethod
    def fine_tune(self, model: Model, data: Any, context: Context) -> tuple[Model, dict[str, float | None]]:
        """Return the site's own model, and the main metric before ("global") and after ("tuned")."""
