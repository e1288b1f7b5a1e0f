"""Recognise a site's data again, after it has been copied, moved, saved anew or added to."""

import hashlib
import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from simeon.storage import Format, digest_of
from simeon.types import Array

MARKS = Format("data marks", 1)
_SETS = "sources", "shards", "deals"
_BEYOND_CHANCE = 3  # times as many equal pairs of records as unrelated tables would have
_FLUKES = 20  # more, since neither table need happen to show how often that is
_MOST = 0.9  # of the smaller set of records


@dataclass(frozen=True)
class Marks:
    """Hashes of all the data that one site folder has trained on."""

    federation: str
    site: str
    """The fingerprint of its federation's certificate authority, which outlasts apps; and its name."""
    sources: frozenset[str]
    """Of the data's path, and of its file."""
    shards: frozenset[str]
    """Of all the site's records together: one for each set of them that it has had."""
    deals: frozenset[str]
    """Of each way in which the data at that path has been dealt out to sites; empty if it was taken whole."""
    records: dict[str, Array]
    """Of each record, sorted, for each way of reading them."""

    @classmethod
    def of(cls, federation: str, site: str, path: Path, deal: str, records: dict[str, Array]) -> "Marks":
        sources = {hashlib.sha256(os.fsencode(path.resolve())).hexdigest()}
        if path.is_file() and path.suffix != ".py":  # sites may load unlike data with copies of one script
            sources.add(digest_of(path))
        records = {kind: np.sort(hashes) for kind, hashes in records.items()}
        shard = hashlib.sha256(b"".join(hashes.tobytes() for hashes in records.values())).hexdigest()
        return cls(federation, site, frozenset(sources), frozenset([shard]), frozenset([deal]), records)

    @classmethod
    def load(cls, path: Path) -> "Marks":
        header, records = MARKS.load(path)
        sets = {name: frozenset(header[name]) for name in _SETS}
        return cls(header["federation"], header["site"], records=records, **sets)

    def save(self, path: Path) -> None:
        sets = {name: sorted(getattr(self, name)) for name in _SETS}
        MARKS.save(path, {"federation": self.federation, "site": self.site, **sets}, self.records)

    def including(self, earlier: "Marks") -> "Marks":
        """A folder goes on answering for data that it no longer uses."""
        records = dict(earlier.records)
        for kind, hashes in self.records.items():
            before = records.get(kind, hashes[:0])
            records[kind] = np.sort(np.append(hashes, before[~np.isin(before, hashes)]))
        sets = {name: getattr(self, name) | getattr(earlier, name) for name in _SETS}
        return replace(self, records=records, **sets)

    def meets(self, other: "Marks") -> bool:
        """Whether the two are likely to have a patient in common, and not just rows that look alike."""
        if self.shards & other.shards:
            return True
        fellows = self.federation == other.federation and self.site != other.site
        dealt_once = fellows and len(self.deals | other.deals) == 1 and all(self.deals)
        if self.sources & other.sources and not dealt_once:
            return True
        for kind in self.records.keys() & other.records.keys():
            beyond_chance, contained = _signs_of_overlap(self.records[kind], other.records[kind])
            # With very few distinct rows any table contains another, and fellows are meant to be apart.
            if beyond_chance or (contained and not fellows):
                return True
        return False


def _signs_of_overlap(first: Array, second: Array) -> tuple[bool, bool]:
    """Whether more records match than by chance; and whether most of one set is in the other.

    With few columns, unrelated patients have equal rows. How often shows within each set.
    """
    first_values, first_counts = np.unique(first, return_counts=True)
    second_values, second_counts = np.unique(second, return_counts=True)
    _, in_first, in_second = np.intersect1d(
        first_values, second_values, assume_unique=True, return_indices=True
    )
    equal_within = _pairs(first_counts) + _pairs(second_counts)
    chance = equal_within / max(_pairs(np.array([len(first), len(second)])), 1)
    equal_across = first_counts[in_first] @ second_counts[in_second]
    shared = np.minimum(first_counts[in_first], second_counts[in_second]).sum()
    beyond_chance = equal_across > _BEYOND_CHANCE * chance * len(first) * len(second) + _FLUKES
    return bool(beyond_chance), bool(shared >= _MOST * min(len(first), len(second)))


def _pairs(counts: Array) -> float:
    return float((counts * (counts - 1) / 2).sum())
