"""Keep what a base file holds beside the weights that are aggregated."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from simeon.models.files import SAFETENSORS, Codec, ModelFile, Weights


def unsent(base: Weights, replies: Sequence[Weights]) -> set[str]:
    """The base's entries that most sites do not send, such as a step count or an optimiser's moments."""
    related = [reply for reply in replies if not base.keys().isdisjoint(reply)]
    senders = Counter(name for reply in related for name in reply)
    missing = {name for name in base if senders[name] < len(related) / 2}
    if len(missing) == len(base):
        return set()
    sent = [value for name, value in base.items() if name not in missing]
    # Tied weights may be sent under one of their names, and the other must not stay behind.
    return {name for name in missing if not any(_is_twin(base[name], other) for other in sent)}


def _is_twin(entry: object, other: object) -> bool:
    if not (isinstance(entry, np.ndarray) and isinstance(other, np.ndarray)) or entry.shape != other.shape:
        return False
    if entry.size > 1 and np.may_share_memory(entry, other):
        return True
    # Some files hold each name's own copy. Untrained vectors and zeros are alike without being tied.
    if entry.ndim < 2 or not np.array_equal(entry[:1], other[:1]):
        return False
    return np.array_equal(entry, other) and bool(entry.any())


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
