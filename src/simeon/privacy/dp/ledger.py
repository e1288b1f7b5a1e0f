"""What a site has spent of its budget. Each release is written down before it is made."""

import json
from collections import Counter
from collections.abc import MutableMapping
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock
from pydantic import PositiveFloat, PositiveInt, TypeAdapter

from simeon.errors import FileError, RefusalError
from simeon.limits import MAX_SETTINGS_BYTES
from simeon.privacy.dp.accounting import Event, epsilon
from simeon.privacy.messages import kept, recalled
from simeon.privacy.parties import Store
from simeon.privacy.settings import Budget
from simeon.storage import Format, PathLike, read_bytes, write_text

LEDGER = Format("privacy ledger", 1)
_EVENTS = TypeAdapter(
    list[tuple[Literal["gaussian", "skellam", "response"], PositiveFloat, PositiveFloat, PositiveInt]]
)


class Ledger:
    """`place` is a file, which outlives every run; or, for a simulated site, its store."""

    def __init__(self, budget: Budget, place: PathLike | Store) -> None:
        self.budget = budget
        self._place = place if isinstance(place, MutableMapping) else Path(place)
        self._read()

    @property
    def spent(self) -> float:
        """The ε of all releases so far, at the budget's δ."""
        return epsilon(_merged(self._read()), self.budget.delta)

    def check(self, event: Event, planned: int = 1) -> tuple[Event, ...]:
        """All releases, with this one; or a RefusalError if the budget cannot bear it.

        `planned` is how many such releases are expected in all. It only saves time.
        """
        budget, events, alike = self.budget, _merged([*self._read(), event]), replace(event, count=0)
        most = event.count * planned
        ahead = tuple(
            replace(e, count=max(e.count, most)) if replace(e, count=0) == alike else e for e in events
        )
        if all(epsilon(these, budget.delta) > budget.epsilon for these in (ahead, events)):
            raise RefusalError(
                f"its privacy budget of ε = {budget.epsilon:g} at the level {budget.level!r} is spent"
            )
        return events

    def charge(self, event: Event, planned: int = 1) -> None:
        """Check the release, and write it down."""

        def table() -> dict[str, Any]:
            return LEDGER.stamp(
                {"level": self.budget.level, "events": list(map(astuple, self.check(event, planned)))}
            )

        if isinstance(self._place, Path):
            with FileLock(f"{self._place}.lock"):
                write_text(self._place, json.dumps(table()))
        else:
            self._place["ledger"] = kept(table())

    def _read(self) -> list[Event]:
        place = self._place
        try:
            if isinstance(place, Path) and place.exists():
                table = json.loads(read_bytes(place, MAX_SETTINGS_BYTES))
            elif isinstance(place, Path) or (table := recalled(place, "ledger")) is None:
                return []
            table = LEDGER.upgrade(table, place if isinstance(place, Path) else "the store")
            level, events = table["level"], [Event(*row) for row in _EVENTS.validate_python(table["events"])]
        except (ValueError, KeyError, RecursionError) as error:
            raise FileError(
                f"the privacy ledger {place} is damaged, so nothing more can be released"
            ) from error
        if level != self.budget.level:
            raise FileError(f"{place} counts releases at the level {level!r}, not {self.budget.level!r}")
        return events


def _merged(events: list[Event]) -> tuple[Event, ...]:
    counts: Counter[Event] = Counter()
    for event in events:
        counts[replace(event, count=0)] += event.count
    return tuple(sorted(replace(kind, count=count) for kind, count in counts.items()))
