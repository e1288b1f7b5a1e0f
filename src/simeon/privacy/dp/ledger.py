"""What a site has spent of its budget. Each release is written down before it is made."""

import json
from collections import Counter
from collections.abc import Iterable, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import astuple, replace
from pathlib import Path
from typing import Literal

from pydantic import PositiveFloat, PositiveInt, TypeAdapter

from simeon.errors import BudgetError, FileError
from simeon.limits import MAX_SETTINGS_BYTES
from simeon.privacy.dp.accounting import Event, epsilon
from simeon.privacy.settings import Budget
from simeon.storage import Format, PathLike, locked, read_bytes, write_text
from simeon.transport.messages import Store
from simeon.transport.payloads import json_to_array, stored_json

LEDGER = Format("privacy ledger", 1)
_EVENTS = TypeAdapter(
    list[tuple[Literal["gaussian", "skellam", "response"], PositiveFloat, PositiveFloat, PositiveInt]]
)


class Ledger:
    """`place` is a file, which outlives every run; or, for a simulated site, its store."""

    def __init__(self, budget: Budget, place: PathLike | Store) -> None:
        self.budget = budget
        self._place = place if isinstance(place, MutableMapping) else Path(place)
        self._all_events()  # a damaged ledger is refused now

    @property
    def spent(self) -> float:
        """The ε of all releases so far, at the budget's δ."""
        return epsilon(_merged(self._all_events()), self.budget.delta)

    def check(self, event: Event, planned: int = 1) -> None:
        """Raise a BudgetError if the budget cannot bear this release too.

        `planned` is how many such releases are expected in all. It only saves time.
        """
        budget = self.budget
        events = _merged([*self._all_events(), event])
        alike = replace(event, count=0)
        most = event.count * planned
        ahead = tuple(
            replace(e, count=max(e.count, most)) if replace(e, count=0) == alike else e for e in events
        )
        if all(epsilon(these, budget.delta) > budget.epsilon for these in (ahead, events)):
            raise BudgetError(
                f"its privacy budget of ε = {budget.epsilon:g} at the level {budget.level!r} is spent"
            )

    def charge(self, event: Event, planned: int = 1) -> None:
        """Check the release, and write it down."""
        with self._locked():
            self.check(event, planned)
            self._write([*self._own_events(), event])

    def _all_events(self) -> list[Event]:
        return self._own_events() + self._other_events()

    def _locked(self) -> AbstractContextManager[None]:
        return locked(self._place) if isinstance(self._place, Path) else nullcontext()

    def _own_events(self) -> list[Event]:
        return read_events(self._place, self.budget.level)

    def _other_events(self) -> list[Event]:
        """Releases of the same data that are written down elsewhere."""
        return []

    def _write(self, events: Iterable[Event]) -> None:
        write_events(self._place, self.budget.level, events)


def read_events(place: Path | Store, level: str) -> list[Event]:
    """The releases in a ledger, which must be at that level. One that does not exist yet has none."""
    try:
        if isinstance(place, Path):
            if not place.exists():
                return []
            table = LEDGER.upgrade(json.loads(read_bytes(place, MAX_SETTINGS_BYTES)), place)
        elif "ledger" in place:
            table = LEDGER.upgrade(stored_json(place, "ledger"), "the store")
        else:
            return []
        found = table["level"]
        events = [Event(*row) for row in _EVENTS.validate_python(table["events"])]
    except (ValueError, KeyError, RecursionError) as error:
        raise FileError(f"the privacy ledger {place} is damaged, so nothing more can be released") from error
    if found != level:
        raise FileError(
            f"{place} counts releases of this data at the level {found!r}, not {level!r}, "
            "and one budget cannot hold both"
        )
    return events


def write_events(place: Path | Store, level: str, events: Iterable[Event]) -> None:
    table = LEDGER.stamp({"level": level, "events": list(map(astuple, _merged(events)))})
    if isinstance(place, Path):
        write_text(place, json.dumps(table))
    else:
        place["ledger"] = json_to_array(table)


def tally(events: Iterable[Event]) -> Counter[Event]:
    """How many releases there are of each kind. A kind is an event with a count of zero."""
    counts: Counter[Event] = Counter()
    for event in events:
        counts[replace(event, count=0)] += event.count
    return counts


def _merged(events: Iterable[Event]) -> tuple[Event, ...]:
    return tuple(sorted(replace(kind, count=count) for kind, count in tally(events).items()))
