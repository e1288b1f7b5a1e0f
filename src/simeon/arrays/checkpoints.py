"""Keep what a base file holds beside the weights that are aggregated."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from simeon.arrays.carried import alterations, majority
from simeon.arrays.entries import is_copy, value_fault
from simeon.arrays.files import SAFETENSORS, Codec, ModelFile, StateDict
from simeon.arrays.screening import screen
from simeon.arrays.tensors import label, ties
from simeon.errors import ModelError
from simeon.types import Array


def find_unsent(base: ModelFile, replies: Sequence[StateDict]) -> set[str]:
    """Return the base's entries that most sites do not send, such as a step count or an optimiser's moments.

    A site that the round would leave out has no say.
    """
    voters = [reply for reply in replies if not base.weights.keys().isdisjoint(reply)]
    if any(reply.keys() != voters[0].keys() for reply in voters):  # else spare a pass over the values
        sound_voters = [reply for reply in voters if _is_sound(reply, base.weights)]
        voters = sound_voters or voters
    senders = Counter(name for reply in voters for name in reply)
    missing = {name: value for name, value in base.weights.items() if senders[name] < len(voters) / 2}
    if len(missing) == len(base.weights):
        return set()
    # Tied weights may be sent under one of their names, and the other must not stay behind.
    sent = without(base.weights, missing)
    return missing.keys() - _find_tied(_arrays_in(missing), _arrays_in(sent), base.keeps_ties)


def _is_sound(reply: StateDict, base: StateDict) -> bool:
    """Return whether a round would take this reply, if the model had only the entries that it sends."""
    partial_base = {name: value for name, value in base.items() if name in reply}
    try:
        screened = screen({0: reply}, partial_base)
        layout = screened.layout
        if layout is None or screened.rejected:
            return False
        alterations(layout, screened.entries)  # raises if this reply, a majority of one, altered anything
    except ModelError:
        return False
    return not any(map(value_fault, layout.names[: layout.floats], screened.replies[0]))


def _find_tied(missing: StateDict, sent: StateDict, keeps_ties: bool) -> set[str]:
    """Return those of the base's missing arrays that are a sent one under another name."""
    tied = set()
    if keeps_ties:
        arrays = sent | missing  # a tie is to the first name, so to a sent one if there is any
        first_names = ties(arrays, arrays.values())
        tied = {name for name in missing if first_names.get(name) in sent}
    untied = without(missing, tied)
    # A copy of all that is sent is a second network, such as a frozen teacher.
    if (keeps_ties or len(sent) > 1) and all(_has_copy(array, untied) for array in sent.values()):
        return tied
    # Moving a model off a GPU unties its weights. Left behind, one would overwrite its twin when loaded.
    for name, array in untied.items():
        if any(is_twin(array, sent_array) for sent_array in sent.values()):
            tied.add(name)
    return tied


def is_twin(array: Array, other: Array) -> bool:
    """Return whether two arrays' values suggest a tie. Untrained vectors and zeros are alike without one."""
    return array.ndim > 1 and is_copy(array, other) and bool(array.any())


def _has_copy(array: Array, others: StateDict) -> bool:
    return any(is_copy(array, other) for other in others.values())


def _arrays_in(weights: StateDict) -> StateDict:
    return {name: value for name, value in weights.items() if isinstance(value, np.ndarray)}


def without(weights: StateDict, names: Collection[str]) -> StateDict:
    """Return the entries whose names are not among these."""
    return {name: value for name, value in weights.items() if name not in names}


def check_nothing_ignored(base: ModelFile | None, sites: Sequence[ModelFile]) -> None:
    """Raise ModelError if most sites' files have a trained tensor that lies outside the state dict."""
    copies_by_name: dict[str, list[Array]] = {}
    for site in sites:
        for name, array in _arrays_in(site.outside).items():
            copies_by_name.setdefault(name, []).append(array)
    originals = _arrays_in(base.outside) if base else {}
    for name, copies in copies_by_name.items():
        if len(copies) <= len(sites) / 2:
            continue
        original = originals[name] if name in originals else majority(copies)
        if original is None or sum(not is_copy(copy, original) for copy in copies) > len(sites) / 2:
            raise ModelError(
                f"most sites changed {label(name)}, which is outside their state dict and would be ignored: "
                "save all the trained weights in one dict, and leave that out if it is not trained"
            )


def describe_ignored_change(base: StateDict, fixed: Collection[str], reply: StateDict) -> str | None:
    """Return what to say of a reply that changed one of the `fixed` entries, or None if it changed none."""
    originals = _arrays_in(base)
    for name, array in _arrays_in(reply).items():
        if name in fixed and name in originals and not is_copy(array, originals[name]):
            return f"its change to {label(name)} is ignored, since most sites do not send that"
    return None


def next_file(
    weights: StateDict,
    codec: Codec,
    base: ModelFile | None,
    base_codec: Codec | None,
    sites: Sequence[ModelFile],
) -> ModelFile:
    """Return the file for `codec` to write: the new weights, and as much of the base as it can hold.

    A safetensors header that no base supplies has the entries on which most of the sites agree.
    """
    if base is not None and codec is base_codec:
        return replace(base, weights=weights)
    if base is not None:
        weights = base.weights | weights
    if codec is not SAFETENSORS:
        return ModelFile(weights)
    votes = Counter(item for site in sites for item in site.metadata.items())
    agreed_items = [item for item, count in votes.items() if count > len(sites) / 2]
    return ModelFile(weights, metadata=dict(sorted(agreed_items)))


def find_dropped(written: ModelFile, sources: Sequence[ModelFile]) -> list[str]:
    """Return the names of what most of the sources hold beside their weights, and the written file lacks."""
    counts: Counter[str] = Counter()
    for source in sources:
        counts.update(dict.fromkeys(source.others, 1))
    written_names = set(written.others)
    return [name for name, count in counts.items() if count > len(sources) / 2 and name not in written_names]
