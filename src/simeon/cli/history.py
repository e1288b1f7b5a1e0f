"""What `simeon aggregate` remembers of its rounds, so that running one again does not apply it twice."""

import hashlib
import json
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import BaseModel

from simeon.aggregation.aggregator import STATE, Aggregator
from simeon.aggregation.rules.base import Rule
from simeon.errors import FileError, SettingError
from simeon.storage import Format, checksum, nest, unnest
from simeon.types import Array

RECEIPT = Format("round receipt", 1)
_REMEMBERED_FILES = 50_000


class Receipt(BaseModel):
    """One round: digests of what went in and came out, and what was said of it."""

    files: dict[str, str]
    """The digest of each site's weights."""
    request: str
    """Covers the sites' names and files, the rule, the sizes and the bans."""
    base: str | None
    output: str | None
    report: dict[str, Any]


def digest(value: Any) -> str:
    """Of JSON data."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def weights_digest(weights: Mapping[str, Any]) -> str:
    """Equal for equal arrays, whichever kind of file holds them and whatever it holds beside.

    A checksum will do: a site can forge only its own, and no one file decides which round it is.
    """
    return checksum({}, {name: value for name, value in weights.items() if isinstance(value, np.ndarray)})


@dataclass(frozen=True)
class History:
    """The rounds so far. It lives in the state file or, if there is none, in a receipt beside the output."""

    last: Receipt | None = None
    earlier: list[str] = field(default_factory=list)
    """The digests of the files of the rounds before, oldest first."""
    before: Aggregator | None = None
    """The state as the last round found it, from which that round can be done again."""
    after: Aggregator | None = None

    def repeats_last(self, files: Collection[str]) -> bool:
        """Whether most of these digests are of files that counted in the last round, or all those are here.

        Either takes two sites or more.
        """
        if self.last is None:
            return False
        rejected = self.last.report["rejected"]
        counted = Counter(file for site, file in self.last.files.items() if site not in rejected)
        shared = (Counter(files) & counted).total()
        return shared > max(1, len(files) / 2) or shared == counted.total()

    def closed(self) -> Self:
        """With the last round among the earlier ones, as it is once another follows it."""
        files = self.last.files.values() if self.last else ()
        return replace(self, last=None, before=None, earlier=[*self.earlier, *files][-_REMEMBERED_FILES:])

    def led_to(self, weights: str | None) -> bool:
        """Whether this digest is of the weights that the last round wrote, and not those it started from."""
        return self.last is not None and weights == self.last.output != self.last.base

    @classmethod
    def read(cls, path: Path, kind: Format, rule: Rule | None) -> "History":
        """From a state or a receipt. `rule`, if given, must be the state's."""
        if not path.exists():
            return cls()
        header, arrays = kind.load(path)
        try:
            after = Aggregator.restore(header, arrays, rule) if kind is STATE else None
            rounds = header.get("rounds")
            if rounds is None:  # `Aggregator.save` wrote it
                return cls(after=after)
            last = Receipt.model_validate(rounds["last"]) if rounds["last"] else None
            history = cls(last, rounds["earlier"], after=after)
            if after is None:
                return history
            if "before" not in header:  # a program has played more rounds on this state
                return history.closed()
            return replace(history, before=_before(header, arrays, after))
        except SettingError:
            raise
        except (KeyError, TypeError, IndexError, ValueError) as error:
            raise FileError(f"{path} is damaged: {error!r}") from error

    def write(self, path: Path) -> None:
        rounds = {"last": self.last.model_dump() if self.last else None, "earlier": self.earlier}
        if self.after is None:
            RECEIPT.save(path, {"rounds": rounds}, {})
            return
        header, arrays = self.after.snapshot()
        if self.before is not None:
            earlier_header, earlier_arrays = self.before.snapshot()
            header["before"] = {"ids": earlier_header["ids"]}
            arrays |= nest("before", earlier_arrays)
        STATE.save(path, header | {"rounds": rounds}, arrays)


def _before(header: dict[str, Any], arrays: Mapping[str, Array], after: Aggregator) -> Aggregator:
    """The memory from before the last round, under today's sizes and bans and less any forgotten site."""
    before = Aggregator.restore(header | header["before"], unnest("before", arrays), after.rule)
    for site in set(header["before"]["ids"]).difference(header["ids"]):
        before.forget(site)
    for site in after.banned:
        before.ban(site)
    return before
