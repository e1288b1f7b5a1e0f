"""Sort a round's replies into those that a rule may see and those left out, with the reason."""

import math
import statistics
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from simeon.errors import ModelError, SettingError
from simeon.limits import MAX_CLIENTS, MAX_EXAMPLES_RATIO
from simeon.models.layout import Layout
from simeon.models.tensors import Tensors
from simeon.types import Array, ClientId, Model


@dataclass(frozen=True)
class Unusable:
    """Stands in for a reply that never became a model, such as a truncated file."""

    reason: str


def check_client_count(count: int) -> None:
    if count > MAX_CLIENTS:
        raise SettingError(f"too many clients: the limit is {MAX_CLIENTS:,} in a round")


def by_client(values: Any, what: str) -> Mapping[ClientId, Any]:
    """A mapping as it is; a sequence or an (n, …) array with the ids 0, 1, …"""
    if not isinstance(values, Mapping):
        if (
            isinstance(values, str | bytes)
            or not isinstance(values, Iterable)
            or getattr(values, "ndim", 1) == 0
        ):
            kind = type(values).__name__
            raise SettingError(f"{what} must be a mapping by client id, a sequence or an array, not {kind}")
        values = dict(enumerate(islice(values, MAX_CLIENTS + 1)))
    check_client_count(len(values))
    mapping: Mapping[ClientId, Any] = values
    return mapping


@dataclass
class Screened:
    """`layout` is None if no reply was a model. Values are screened later, by the kernels."""

    layout: Layout | None
    base: list[Array] | None
    replies: dict[ClientId, list[Array]]
    rejected: dict[ClientId, str]


def screen(updates: Mapping[ClientId, Model], base: Model | None) -> Screened:
    """Match replies to the base model's layout or, without one, to the commonest."""
    models: dict[ClientId, Tensors] = {}
    found = Screened(None, None, {}, {})
    for client, update in updates.items():
        try:
            if isinstance(update, Unusable):
                raise ModelError(update.reason)
            models[client] = Tensors.of(update)
        except ModelError as error:
            found.rejected[client] = str(error)
    if base is None and not models:
        return found
    try:
        found.layout = Layout.commonest(models.values()) if base is None else Layout.of(base)
    except ModelError as error:
        what = "the replies have no usable layout" if base is None else "the base model is unusable"
        raise ModelError(f"{what}: {error}") from None
    if base is not None:
        found.base = found.layout.arrange(found.layout.template)
    for client, model in models.items():
        try:
            found.replies[client] = found.layout.arrange(model)
        except ModelError as error:
            found.rejected[client] = str(error)
    return found


def positive_number(value: Any) -> float | None:
    """The value as a float, if it is a finite number above zero."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    valid = isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < 1e300
    return float(value) if valid else None


def screen_examples(
    examples: Mapping[ClientId, Any], clients: Collection[ClientId]
) -> tuple[dict[ClientId, float], dict[ClientId, str]]:
    """The believable example counts, and why each of the others is not."""
    counts = {c: count for c in clients if (count := positive_number(examples.get(c))) is not None}
    typical = statistics.median_low(counts.values()) if counts else math.inf
    faults = {}
    for client in clients:
        if client not in examples:
            faults[client] = "it has no example count"
        elif client not in counts:
            faults[client] = "its example count is not a positive number"
        elif counts[client] > MAX_EXAMPLES_RATIO * typical:
            claim = counts.pop(client)
            faults[client] = (
                f"its example count, {claim:.3g}, is over {MAX_EXAMPLES_RATIO:,} times the median"
            )
    return counts, faults
