"""Recognise a site's data again, after it has been copied, moved, saved anew or added to."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from simeon.experiment.identity import LEDGERS_FOLDER
from simeon.storage import Format, digest_of
from simeon.transport.payloads import digest
from simeon.types import Array

MARKS = Format("data marks", 1)
_SETS = "sources", "shards", "deals"
_BEYOND_CHANCE = 3  # times as many equal pairs of records as unrelated tables would have
_FLUKES = 20  # more, since neither table need happen to show how often that is
_MOST = 0.9  # of the smaller set of records


@dataclass(frozen=True)
class Marks:
    """Hashes of all the data that one site folder has trained on.

    Attributes:
        federation: The fingerprint of the federation's certificate authority, which outlasts its apps.
        site: The site's name there.
        sources: Hashes of the data's path and of its bytes, or else of the text that names it.
        shards: A hash of all the site's records together, for each set of them that it has had.
        deals: A hash of each way in which the source has been dealt out to sites, or "" if taken whole.
        records: The sorted hashes of the records, for each way of reading them.
    """

    federation: str
    site: str
    sources: frozenset[str]
    shards: frozenset[str]
    deals: frozenset[str]
    records: dict[str, Array]

    @classmethod
    def of(
        cls, federation: str, site: str, source: Path | str, deal: str, records: Mapping[str, Array]
    ) -> "Marks":
        """Return the marks of the data at a source. Without hashes of `records`, that alone tells it."""
        sources = _source_hashes(source)
        sorted_records = {kind: np.sort(hashes, axis=None) for kind, hashes in records.items() if len(hashes)}
        if sorted_records:
            shard = hashlib.sha256(b"".join(hashes.tobytes() for hashes in sorted_records.values())).digest()
        else:
            shard = digest(sorted(sources))
        return cls(federation, site, sources, frozenset([shard.hex()]), frozenset([deal]), sorted_records)

    @classmethod
    def load(cls, path: Path) -> "Marks":
        """Return the marks that `save` wrote."""
        header, records = MARKS.load(path)
        sets = {name: frozenset(header[name]) for name in _SETS}
        return cls(header["federation"], header["site"], records=records, **sets)

    def save(self, path: Path) -> None:
        """Write the marks to a file."""
        sets = {name: sorted(getattr(self, name)) for name in _SETS}
        MARKS.save(path, {"federation": self.federation, "site": self.site, **sets}, self.records)

    def including(self, earlier: "Marks") -> "Marks":
        """Return these marks with earlier ones: a folder still answers for data that it no longer uses."""
        records = dict(earlier.records)
        for kind, hashes in self.records.items():
            before = records.get(kind, hashes[:0])
            records[kind] = np.sort(np.append(hashes, before[~np.isin(before, hashes)]))
        sets = {name: getattr(self, name) | getattr(earlier, name) for name in _SETS}
        return replace(self, records=records, **sets)

    def overlaps(self, other: "Marks") -> bool:
        """Return whether the two are likely to have a patient in common, not just rows that look alike."""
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


def _source_hashes(source: Path | str) -> frozenset[str]:
    """Return hashes of a path and of the bytes there, or of a text that is no path."""
    if isinstance(source, str):
        return frozenset([digest(source).hex()])
    hashes = {hashlib.sha256(os.fsencode(source.resolve())).hexdigest()}
    if source.is_file() and source.suffix != ".py":  # sites may load unlike data with copies of one script
        hashes.add(digest_of(source))
    elif source.is_dir():
        files = [file for file in source.rglob("*") if LEDGERS_FOLDER not in file.parts and file.is_file()]
        if files:
            hashes.add(digest(sorted(map(digest_of, files))).hex())
    return frozenset(hashes)


def _signs_of_overlap(first: Array, second: Array) -> tuple[bool, bool]:
    """Return whether more records match than by chance, and whether most of one set is in the other.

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
    """Return how many pairs can be made within groups of these sizes."""
    return float((counts * (counts - 1) / 2).sum())
