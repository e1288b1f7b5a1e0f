"""Keep what a base file holds beside the weights that are aggregated."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from simeon.arrays.carried import alterations, majority
from simeon.arrays.entries import is_copy, value_fault
from simeon.arrays.files import SAFETENSORS, Codec, ModelFile, Weights
from simeon.arrays.screening import screen
from simeon.arrays.tensors import label, ties
from simeon.errors import ModelError
from simeon.types import Array


def unsent(base: ModelFile, replies: Sequence[Weights]) -> set[str]:
    """The base's entries that most sites do not send, such as a step count or an optimiser's moments.

    A site that the round would leave out has no say.
    """
    voters = [reply for reply in replies if not base.weights.keys().isdisjoint(reply)]
    if any(reply.keys() != voters[0].keys() for reply in voters):  # else spare a pass over the values
        voters = [reply for reply in voters if _is_sound(reply, base.weights)] or voters
    senders = Counter(name for reply in voters for name in reply)
    missing = {name: value for name, value in base.weights.items() if senders[name] < len(voters) / 2}
    if len(missing) == len(base.weights):
        return set()
    # Tied weights may be sent under one of their names, and the other must not stay behind.
    return missing.keys() - _tied(missing, without(base.weights, missing), base.keeps_ties)


def _is_sound(reply: Weights, base: Weights) -> bool:
    """Whether a round would take this reply, if the model had only the entries that it sends."""
    try:
        found = screen({0: reply}, {name: value for name, value in base.items() if name in reply})
        layout = found.layout
        if layout is None or found.rejected:
            return False
        alterations(layout, found.entries)
    except ModelError:
        return False
    return not any(map(value_fault, layout.names[: layout.floats], found.replies[0]))


def _tied(missing: Weights, sent: Weights, keeps_ties: bool) -> set[str]:
    """Those of the missing entries that are a sent one under another name."""
    missing = _arrays(missing)
    sent = _arrays(sent)
    shared = set()
    if keeps_ties:
        entries = sent | missing  # a tie is to the first name, so to a sent one if there is any
        firsts = ties(entries, entries.values())
        shared = {name for name in missing if firsts.get(name) in sent}
    rest = without(missing, shared)
    # A copy of all that is sent is a second network, such as a frozen teacher.
    if (keeps_ties or len(sent) > 1) and all(_is_among(entry, rest) for entry in sent.values()):
        return shared
    # Moving a model off a GPU unties its weights. Left behind, one would overwrite its twin when loaded.
    return shared | {
        name for name, entry in rest.items() if any(is_twin(entry, own) for own in sent.values())
    }


def is_twin(entry: Array, other: Array) -> bool:
    """Whether their values suggest a tie. Untrained vectors and zeros are alike without being tied."""
    return entry.ndim > 1 and is_copy(entry, other) and bool(entry.any())


def _arrays(weights: Weights) -> Weights:
    return {name: value for name, value in weights.items() if isinstance(value, np.ndarray)}


def _is_among(entry: Array, others: Weights) -> bool:
    return any(is_copy(entry, other) for other in others.values())


def check_nothing_ignored(base: ModelFile | None, sites: Sequence[ModelFile]) -> None:
    """Refuse files in which most sites have trained a tensor that lies outside the state dict."""
    held = [_arrays(site.outside) for site in sites]
    originals = _arrays(base.outside) if base else {}
    for name, holders in Counter(name for tensors in held for name in tensors).items():
        if holders <= len(sites) / 2:
            continue
        copies = [tensors[name] for tensors in held if name in tensors]
        original = originals[name] if name in originals else majority(copies)
        if sum(original is None or not is_copy(copy, original) for copy in copies) > len(sites) / 2:
            raise ModelError(
                f"most sites changed {label(name)}, which is outside their state dict and would be ignored: "
                "save all the trained weights in one dict, and leave that out if it is not trained"
            )


def overruled(base: Weights, fixed: Collection[str], reply: Weights) -> str | None:
    """What to say of a site that changed one of the entries that stay as in the base."""
    originals = _arrays(base)
    for name, entry in _arrays(reply).items():
        if name in fixed and name in originals and not is_copy(entry, originals[name]):
            return f"its change to {label(name)} is ignored, since most sites do not send that"
    return None


def without(weights: Weights, names: Collection[str]) -> Weights:
    return {name: value for name, value in weights.items() if name not in names}


def next_file(
    weights: Weights, kind: Codec, base: ModelFile | None, base_kind: Codec | None, sites: Sequence[ModelFile]
) -> ModelFile:
    """The file of that kind to write: the new weights, and as much of the base as it can hold.

    A safetensors header that no base supplies has the entries on which most of the sites agree.
    """
    if base is not None and kind is base_kind:
        return replace(base, weights=weights)
    if base is not None:
        weights = base.weights | weights
    if kind is not SAFETENSORS:
        return ModelFile(weights)
    votes = Counter(entry for site in sites for entry in site.metadata.items())
    agreed = dict(sorted(entry for entry, count in votes.items() if count > len(sites) / 2))
    return ModelFile(weights, metadata=agreed)


def left_behind(written: ModelFile, sources: Sequence[ModelFile]) -> list[str]:
    """What most of the sources hold beside their weights, and the written file does not."""
    holders = Counter(name for source in sources for name in dict.fromkeys(source.others))
    kept = set(written.others)
    return [name for name, count in holders.items() if count > len(sources) / 2 and name not in kept]
