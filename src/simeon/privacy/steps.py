"""What the hidden modes' rounds have in common: the order of steps, the terms, and the agreed model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from simeon.errors import InvalidMessage, ModelError, RefusalError
from simeon.privacy.protocol import Contribution, Train
from simeon.privacy.rounding import blur
from simeon.storage import nest, unnest
from simeon.transport.messages import Message, Party, Store
from simeon.transport.payloads import digest, json_to_array, stored_json
from simeon.types import Array, NamedArrays

Step = Callable[[Store, Message], NamedArrays | None]
"""One step of a party. It returns the tensors of its reply, or None to send no reply."""
# Past these, the scales that follow from a clip norm overflow float32.
_LEAST_CLIP = 1e-13
_MOST_CLIP = 1e13


def in_order(steps: Mapping[str, Step]) -> Party:
    """Return a party that takes these steps in this order, each once a round.

    The first step starts a round, and must call `Session.begin`. A step that refuses ends its round.
    """
    kinds = list(steps)

    def party(store: Store, message: Message) -> list[Message]:
        due = stored_json(store, "round/due")
        if message.kind != kinds[0]:
            if message.kind not in steps or due != [message.round, kinds.index(message.kind)]:
                raise RefusalError("that step is out of order, or repeated")
            del store["round/due"]
        try:
            tensors = steps[message.kind](store, message)
        except (InvalidMessage, ModelError) as error:
            raise RefusalError(f"the coordinator's request is not sound ({error})") from None
        if tensors is None:
            return []
        store["round/due"] = json_to_array([message.round, kinds.index(message.kind) + 1])
        return [message.reply(message.kind, {}, tensors)]

    return party


def propose_terms(cohort: Sequence[str], model: NamedArrays) -> dict[str, Any]:
    """Return the fields with which the coordinator starts a round. `Session.terms` reads them."""
    return {"cohort": list(cohort), "model": digest(model).hex()}


def save_terms(store: Store, cohort: list[str], context: bytes) -> None:
    """Keep the round's cohort and context for a party's later steps."""
    store["round/terms"] = json_to_array([cohort, context.hex()])


def load_terms(store: Store) -> tuple[list[str], bytes]:
    """Return the cohort and the context that `save_terms` kept."""
    cohort, context = stored_json(store, "round/terms")
    return cohort, bytes.fromhex(context)


def read_count(message: Message, name: str, most: int) -> int:
    """Return a request's field. Raises a RefusalError unless it is a whole number from 1 to `most`."""
    count = message.fields.get(name)
    if type(count) is not int or not 0 < count <= most:
        raise RefusalError(f"the round's {name} is malformed")
    return count


def read_clip(message: Message) -> float:
    """Return the clip norm that a request sets. Raises a RefusalError if it is missing or extreme."""
    clip = message.fields.get("clip")
    if not isinstance(clip, float) or not _LEAST_CLIP <= clip <= _MOST_CLIP:
        raise RefusalError("the round's clip norm is malformed")
    return clip


def with_model(model: NamedArrays, others: NamedArrays) -> dict[str, Array]:
    """Return the tensors of a request to train: the global model, and the mode's own."""
    return nest("model", model) | dict(others)


def split_agreed_model(store: Store, message: Message) -> tuple[Message, dict[str, Array]]:
    """Undo `with_model`: return the message with only the model, and its other tensors.

    Raises a RefusalError unless it is the model that the round's terms name. Given another model than the
    rest, a site could be made the only one whose update is not zero.
    """
    model = unnest("model", message.tensors)
    if digest(model).hex() != stored_json(store, "round/model"):
        raise RefusalError("the model is not the one that the round's terms name")
    others = {name: array for name, array in message.tensors.items() if not name.startswith("model/")}
    return replace(message, tensors=model), others


def train_and_blur(train: Train, store: Store, request: Message) -> Contribution | None:
    """Train on the request's model, and return a contribution whose update a hidden sum can take."""
    contribution = train(store, request)
    if contribution is None:
        return None
    return replace(contribution, update=blur(contribution.update, request.tensors, contribution.layout))


def save_view(
    store: Store,
    round: int,
    weights: Mapping[str, float] | None,
    reasons: Mapping[str, str],
    rejected: Mapping[str, str],
    note: str | None,
) -> None:
    """Keep what a helper alone saw of a round, as the fields of a line in its record."""
    view = {"number": round, "weights": weights, "reasons": reasons, "rejected": rejected, "note": note}
    store["view"] = json_to_array(view)
