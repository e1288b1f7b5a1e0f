"""Recognise a site's data again, after it has been copied, moved, saved anew or added to."""

import hashlib
import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from simeon.storage import Format, digest_of
from simeon.types import Array

MARKS = Format("data marks", 1)
_SETS = "sources", "contents", "shards"


@dataclass(frozen=True)
class Marks:
    """Hashes of all the data that one site folder has trained on."""

    app: str
    site: str
    """The fingerprint of the app that it last ran, and its name there."""
    sources: frozenset[str]
    """Of the data's path, and of its file. They still match when other columns are used."""
    contents: frozenset[str]
    """Of all the records at that path together, whichever site they are dealt to."""
    shards: frozenset[str]
    """Of this site's records together."""
    records: Array
    """Of each of this site's records; sorted, with none twice."""

    @classmethod
    def of(cls, app: str, site: str, path: Path, hashes: Array, shard: Array) -> "Marks":
        """`hashes` has one for each training record at `path`, and `shard` indexes this site's."""
        sources = {hashlib.sha256(os.fsencode(path.resolve())).hexdigest()}
        if path.is_file():
            sources.add(digest_of(path))
        own = hashes[shard]
        return cls(app, site, frozenset(sources), _together(hashes), _together(own), np.unique(own))

    @classmethod
    def load(cls, path: Path) -> "Marks":
        header, arrays = MARKS.load(path)
        sets = {name: frozenset(header[name]) for name in _SETS}
        return cls(header["app"], header["site"], records=arrays["records"], **sets)

    def save(self, path: Path) -> None:
        sets = {name: sorted(getattr(self, name)) for name in _SETS}
        MARKS.save(path, {"app": self.app, "site": self.site, **sets}, {"records": self.records})

    def including(self, earlier: "Marks") -> "Marks":
        """A folder goes on answering for data that it no longer uses."""
        sets = {name: getattr(self, name) | getattr(earlier, name) for name in _SETS}
        return replace(self, records=np.union1d(self.records, earlier.records), **sets)

    def meets(self, other: "Marks") -> bool:
        """Whether the two may have a record in common."""
        if self.shards & other.shards:
            return True
        if self.sources & other.sources and not self.contents & other.contents:
            return True  # one file, edited or read another way, so the records' hashes prove nothing
        if self.app == other.app and self.site != other.site:
            return False  # two sites of one federation have different patients, though rows may look alike
        return bool(np.isin(self.records, other.records, assume_unique=True).any())


def _together(hashes: Array) -> frozenset[str]:
    return frozenset([hashlib.sha256(np.sort(hashes).tobytes()).hexdigest()])
