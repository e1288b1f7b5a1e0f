"""Sort a round's replies into those that a rule may see and those left out, with the reason."""

import math
import statistics
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from simeon.arrays.carried import Entries, half_mask_suspects, shared_entries, shared_masks
from simeon.arrays.entries import is_mask
from simeon.arrays.layout import Layout
from simeon.arrays.tensors import Tensors
from simeon.errors import ModelError, SettingError
from simeon.limits import MAX_CLIENTS, MAX_EXAMPLES_RATIO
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
    entries: dict[ClientId, Entries] = field(default_factory=dict)
    """Each reply's entries by name, if the layout carries any."""

    def without(self, faults: Mapping[ClientId, str]) -> "Screened":
        """With these clients left out, for these reasons. One that already is keeps its reason."""
        replies = {client: reply for client, reply in self.replies.items() if client not in faults}
        fresh = {client: why for client, why in faults.items() if client in self.replies}
        return replace(self, replies=replies, rejected=self.rejected | fresh)


def screen(updates: Mapping[ClientId, Model], base: Model | None, *, quick: bool = False) -> Screened:
    """Match replies to the base model's layout or, without one, to the commonest.

    Finding a model's masks means reading its values. A `quick` screening does not, and so takes for
    weights any masks that a kernel would flag.
    """
    models: dict[ClientId, Tensors] = {}
    rejected = {}
    for client, update in updates.items():
        try:
            if isinstance(update, Unusable):
                raise ModelError(update.reason)
            models[client] = Tensors.of(update)
        except ModelError as error:
            rejected[client] = str(error)
    if base is not None:
        return _against_base(models, rejected, base, quick)
    return _against_majority(models, rejected, quick) if models else Screened(None, None, {}, rejected)


def _against_base(
    models: Mapping[ClientId, Tensors], rejected: Mapping[ClientId, str], base: Model, quick: bool
) -> Screened:
    try:
        layout = Layout(Tensors.of(base)) if quick else Layout.of(base)
        arrays = layout.arrange(layout.template)
        suspects = half_mask_suspects(layout, [arrays]) if quick else []
        masks = {layout.names[i]: arrays[i] for i in suspects if is_mask(arrays[i])}
        if masks:
            layout = layout.carrying(masks)
            arrays = layout.arrange(layout.template)
    except ModelError as error:
        raise ModelError(f"the base model is unusable: {error}") from None
    return _matched(layout, arrays, models, rejected)


def _against_majority(
    models: Mapping[ClientId, Tensors], rejected: Mapping[ClientId, str], quick: bool
) -> Screened:
    try:
        layout = Layout.commonest(models.values())
        found = _matched(layout, None, models, rejected)
        replies = list(found.replies.values())
        suspects = half_mask_suspects(layout, replies) if quick else range(layout.floats)
        shared = {
            **shared_entries(layout, list(found.entries.values())),
            **shared_masks(layout, replies, suspects),
        }
    except ModelError as error:
        raise ModelError(f"the replies have no usable layout: {error}") from None
    return _matched(layout.carrying(shared), None, models, rejected) if shared else found


def _matched(
    layout: Layout,
    base: list[Array] | None,
    models: Mapping[ClientId, Tensors],
    rejected: Mapping[ClientId, str],
) -> Screened:
    found = Screened(layout, base, {}, dict(rejected))
    for client, model in models.items():
        try:
            found.replies[client] = layout.arrange(model)
        except ModelError as error:
            found.rejected[client] = str(error)
    if layout.carried:
        found.entries = {client: layout.entries(models[client]) for client in found.replies}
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
