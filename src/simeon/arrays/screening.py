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

_MAX_NUMBER = 1e300  # so that a sum of them is a finite float


@dataclass(frozen=True)
class Unusable:
    """Stands in for a reply that never became a model, such as a truncated file."""

    reason: str


@dataclass
class Screened:
    """A round's replies, checked against one layout. Their values are screened later, by the kernels."""

    layout: Layout | None
    """The layout, or None if there is no base and no reply was a model."""
    base: list[Array] | None
    """The base model's tensors in the layout's order, if there is a base."""
    replies: dict[ClientId, list[Array]]
    """The tensors of each reply that matches, in the layout's order."""
    rejected: dict[ClientId, str]
    """Why each of the other replies is left out."""
    entries: dict[ClientId, Entries] = field(default_factory=dict)
    """Each matching reply's entries by name, if the layout carries any."""

    def without(self, faults: Mapping[ClientId, str]) -> "Screened":
        """Return a copy with these clients left out, for these reasons. An earlier reason stands."""
        replies = {client: reply for client, reply in self.replies.items() if client not in faults}
        new_faults = {client: reason for client, reason in faults.items() if client in self.replies}
        return replace(self, replies=replies, rejected=self.rejected | new_faults)


def check_client_count(count: int) -> None:
    """Raise SettingError if a round has more clients than the limit."""
    if count > MAX_CLIENTS:
        raise SettingError(f"too many clients: the limit is {MAX_CLIENTS:,} in a round")


def by_client(values: Any, what: str) -> Mapping[ClientId, Any]:
    """Return a mapping as it is, and a sequence or an (n, …) array as a mapping with the ids 0, 1, …

    Raises SettingError for anything else, which it calls `what`, and for too many clients.
    """
    if isinstance(values, Mapping):
        check_client_count(len(values))
        return values
    is_scalar = isinstance(values, str | bytes) or getattr(values, "ndim", 1) == 0
    if is_scalar or not isinstance(values, Iterable):
        type_name = type(values).__name__
        raise SettingError(f"{what} must be a mapping by client id, a sequence or an array, not {type_name}")
    items = list(islice(values, MAX_CLIENTS + 1))  # an iterator may never end
    check_client_count(len(items))
    return dict(enumerate(items))


def screen(updates: Mapping[ClientId, Model], base: Model | None, *, quick: bool = False) -> Screened:
    """Match replies to the base model's layout or, without a base, to the commonest layout.

    Finding a model's masks means reading its values. A `quick` screening does not, and so takes for
    weights any masks that a kernel would flag.

    Raises ModelError if the base is unusable or, without one, if the replies have no usable layout.
    """
    models: dict[ClientId, Tensors] = {}
    rejected = {}
    for client, update in updates.items():
        if isinstance(update, Unusable):
            rejected[client] = update.reason
            continue
        try:
            models[client] = Tensors.of(update)
        except ModelError as error:
            rejected[client] = str(error)
    if base is not None:
        return _screen_against_base(models, rejected, base, quick)
    if models:
        return _screen_against_majority(models, rejected, quick)
    return Screened(layout=None, base=None, replies={}, rejected=rejected)


def _screen_against_base(
    models: Mapping[ClientId, Tensors], rejected: Mapping[ClientId, str], base: Model, quick: bool
) -> Screened:
    """Take the layout and the masks from the base model."""
    try:
        layout = Layout(Tensors.of(base)) if quick else Layout.of(base)
        base_arrays = layout.arrange(layout.template)
        suspects = half_mask_suspects(layout, [base_arrays]) if quick else []
        masks = {layout.names[i]: base_arrays[i] for i in suspects if is_mask(base_arrays[i])}
        if masks:
            layout = layout.carrying(masks)
            base_arrays = layout.arrange(layout.template)
    except ModelError as error:
        raise ModelError(f"the base model is unusable: {error}") from None
    return _match_replies(layout, base_arrays, models, rejected)


def _screen_against_majority(
    models: Mapping[ClientId, Tensors], rejected: Mapping[ClientId, str], quick: bool
) -> Screened:
    """Take the layout, and the values of the carried entries, from most of the replies."""
    try:
        layout = Layout.commonest(models.values())
        screened = _match_replies(layout, None, models, rejected)
        replies = list(screened.replies.values())
        suspects = half_mask_suspects(layout, replies) if quick else range(layout.floats)
        carried = {
            **shared_entries(layout, list(screened.entries.values())),
            **shared_masks(layout, replies, suspects),
        }
    except ModelError as error:
        raise ModelError(f"the replies have no usable layout: {error}") from None
    if carried:
        return _match_replies(layout.carrying(carried), None, models, rejected)
    return screened


def _match_replies(
    layout: Layout,
    base: list[Array] | None,
    models: Mapping[ClientId, Tensors],
    rejected: Mapping[ClientId, str],
) -> Screened:
    """Arrange each model in the layout's order, and add those that do not fit it to the rejected."""
    screened = Screened(layout, base, replies={}, rejected=dict(rejected))
    for client, model in models.items():
        try:
            screened.replies[client] = layout.arrange(model)
        except ModelError as error:
            screened.rejected[client] = str(error)
    if layout.carried:
        screened.entries = {client: layout.entries(models[client]) for client in screened.replies}
    return screened


def positive_number(value: Any) -> float | None:
    """Return the value as a float if it is a finite number above zero, or else None."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return float(value) if 0 < value < _MAX_NUMBER else None


def screen_examples(
    examples: Mapping[ClientId, Any], clients: Collection[ClientId]
) -> tuple[dict[ClientId, float], dict[ClientId, str]]:
    """Return the clients' believable example counts, and why each of the others is not believable."""
    counts = {}
    for client in clients:
        count = positive_number(examples.get(client))
        if count is not None:
            counts[client] = count
    median = statistics.median_low(counts.values()) if counts else math.inf
    faults = {}
    for client in clients:
        if client not in examples:
            faults[client] = "it has no example count"
        elif client not in counts:
            faults[client] = "its example count is not a positive number"
        elif counts[client] > MAX_EXAMPLES_RATIO * median:
            claim = counts.pop(client)
            faults[client] = (
                f"its example count, {claim:.3g}, is over {MAX_EXAMPLES_RATIO:,} times the median"
            )
    return counts, faults
