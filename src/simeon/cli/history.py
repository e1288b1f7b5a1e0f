"""What `simeon aggregate` remembers of its rounds, so that running one again does not apply it twice."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import BaseModel

from simeon.aggregator import STATE, Aggregator
from simeon.errors import FileError, SettingError
from simeon.rules.base import Rule
from simeon.storage import Format, checksum, nest, unnest
from simeon.types import Array

RECEIPT = Format("round receipt", 1)
_REMEMBERED_ROUNDS = 1_000


class Receipt(BaseModel):
    """One round: digests of what went in and came out, and what was said of it."""

    files: list[str]
    request: str
    """Covers the sites' names and files, the rule, the sizes and the bans."""
    base: str | None
    output: str | None
    report: dict[str, Any]


def digest(value: Any) -> str:
    """Of JSON data."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def weights_digest(weights: Mapping[str, Any]) -> str:
    """Equal for equal arrays, whichever kind of file holds them and whatever it holds beside."""
    return checksum({}, {name: value for name, value in weights.items() if isinstance(value, np.ndarray)})


@dataclass(frozen=True)
class History:
    """The rounds so far. It lives in the state file or, if there is none, in a receipt beside the output."""

    last: Receipt | None = None
    earlier: list[str] = field(default_factory=list)
    """A digest of each earlier round's files."""
    before: Aggregator | None = None
    """The state as the last round found it, from which that round can be done again."""
    after: Aggregator | None = None

    def repeats_last(self, files: Iterable[str]) -> bool:
        """Whether these digests are of the last round's files, perhaps with some added or some taken out."""
        given = set(files)
        return self.last is not None and (
            given.issubset(self.last.files) or given.issuperset(self.last.files)
        )

    def had(self, files: Iterable[str]) -> bool:
        """Whether these digests are of the files of a round before the last."""
        return digest(sorted(files)) in self.earlier

    def led_to(self, weights: str | None) -> bool:
        """Whether this digest is of the weights that the last round wrote, and not those it started from."""
        return self.last is not None and weights == self.last.output != self.last.base

    def followed_by(self, receipt: Receipt) -> Self:
        """With this as the last round. A repeat takes the place of the round that it repeats."""
        earlier = self.earlier
        if self.last is not None and not self.repeats_last(receipt.files):
            earlier = [*earlier, digest(sorted(self.last.files))][-_REMEMBERED_ROUNDS:]
        return replace(self, last=receipt, earlier=earlier)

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
            before = Aggregator.restore(rounds["before"], unnest("before", arrays)) if after else None
            return cls(Receipt.model_validate(rounds["last"]), rounds["earlier"], before, after)
        except SettingError:
            raise
        except (KeyError, TypeError, IndexError, ValueError) as error:
            raise FileError(f"{path} is damaged: {error!r}") from error

    def write(self, path: Path) -> None:
        assert self.last is not None
        rounds: dict[str, Any] = {"last": self.last.model_dump(), "earlier": self.earlier}
        if self.before is None or self.after is None:
            RECEIPT.save(path, {"rounds": rounds}, {})
            return
        rounds["before"], earlier_arrays = self.before.snapshot()
        header, arrays = self.after.snapshot()
        both: dict[str, Array] = arrays | nest("before", earlier_arrays)
        STATE.save(path, header | {"rounds": rounds}, both)
