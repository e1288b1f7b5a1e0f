"""What a site has spent of its budget. Each release is written down before it is made."""

import json
from collections import Counter
from collections.abc import Iterable, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import astuple, replace
from pathlib import Path

from pydantic import PositiveFloat, PositiveInt, TypeAdapter

from simeon.errors import BudgetError, FileError
from simeon.limits import MAX_SETTINGS_BYTES
from simeon.privacy.dp.accounting import Event, EventKind, epsilon
from simeon.privacy.settings import Budget
from simeon.storage import Format, PathLike, locked, read_bytes, write_text
from simeon.transport.messages import Store
from simeon.transport.payloads import json_to_array, stored_json

LEDGER = Format("privacy ledger", 1)
_EVENTS = TypeAdapter(list[tuple[EventKind, PositiveFloat, PositiveFloat, PositiveInt]])


class Ledger:
    """A site's record of its releases, which refuses any that its budget cannot bear.

    Args:
        budget: How much the site lets out in all.
        place: A file, which outlives every run; or, for a simulated site, its store.

    Raises:
        FileError: If the ledger there is damaged, or is at another level than the budget.
    """

    def __init__(self, budget: Budget, place: PathLike | Store) -> None:
        self.budget = budget
        self._place = place if isinstance(place, MutableMapping) else Path(place)
        self._all_events()  # a damaged ledger is refused now

    @property
    def spent(self) -> float:
        """The ε of all releases so far, at the budget's δ."""
        return epsilon(_merged(self._all_events()), self.budget.delta)

    def check(self, event: Event, planned: int = 1) -> None:
        """Check that the budget can bear a release too, without writing it down.

        Args:
            event: The release.
            planned: How many such releases are expected in all. It only saves time.

        Raises:
            BudgetError: If the budget cannot bear it.
        """
        events = _merged([*self._all_events(), event])
        # The cost of the whole plan is the same in every round, so it is computed once. It bounds this one's.
        planned_events = _at_least(events, replace(event, count=event.count * planned))
        if self._exceeds_budget(planned_events) and self._exceeds_budget(events):
            budget = self.budget
            raise BudgetError(
                f"its privacy budget of ε = {budget.epsilon:g} at the level {budget.level!r} is spent"
            )

    def charge(self, event: Event, planned: int = 1) -> None:
        """Check a release, and write it down. Call this before the release is made.

        Args:
            event: The release.
            planned: How many such releases are expected in all. It only saves time.

        Raises:
            BudgetError: If the budget cannot bear it.
        """
        with self._locked():
            self.check(event, planned)
            self._write([*self._own_events(), event])

    def _exceeds_budget(self, events: tuple[Event, ...]) -> bool:
        return epsilon(events, self.budget.delta) > self.budget.epsilon

    def _all_events(self) -> list[Event]:
        return self._own_events() + self._other_events()

    def _locked(self) -> AbstractContextManager[None]:
        return locked(self._place) if isinstance(self._place, Path) else nullcontext()

    def _own_events(self) -> list[Event]:
        return read_events(self._place, self.budget.level)

    def _other_events(self) -> list[Event]:
        """Return the releases of the same data that are written down elsewhere."""
        return []

    def _write(self, events: Iterable[Event]) -> None:
        write_events(self._place, self.budget.level, events)


def read_events(place: Path | Store, level: str) -> list[Event]:
    """Return the releases in a ledger. One that does not exist yet has none.

    Raises a FileError if it is damaged, or is not at that level.
    """
    try:
        if isinstance(place, Path):
            if not place.exists():
                return []
            table = LEDGER.upgrade(json.loads(read_bytes(place, MAX_SETTINGS_BYTES)), place)
        elif "ledger" in place:
            table = LEDGER.upgrade(stored_json(place, "ledger"), "the store")
        else:
            return []
        stored_level = table["level"]
        events = [Event(*row) for row in _EVENTS.validate_python(table["events"])]
    except (ValueError, KeyError, RecursionError) as error:
        raise FileError(f"the privacy ledger {place} is damaged, so nothing more can be released") from error
    if stored_level != level:
        raise FileError(
            f"{place} counts releases of this data at the level {stored_level!r}, not {level!r}, "
            "and one budget cannot hold both"
        )
    return events


def write_events(place: Path | Store, level: str, events: Iterable[Event]) -> None:
    """Replace the ledger at `place` by one with these releases."""
    rows = [astuple(event) for event in _merged(events)]
    table = LEDGER.stamp({"level": level, "events": rows})
    if isinstance(place, Path):
        write_text(place, json.dumps(table))
    else:
        place["ledger"] = json_to_array(table)


def tally(events: Iterable[Event]) -> Counter[Event]:
    """Return how many releases there are of each kind. A kind is an event with a count of zero."""
    counts: Counter[Event] = Counter()
    for event in events:
        counts[replace(event, count=0)] += event.count
    return counts


def _merged(events: Iterable[Event]) -> tuple[Event, ...]:
    """Return one event for each kind of release, in a fixed order."""
    return tuple(sorted(replace(kind, count=count) for kind, count in tally(events).items()))


def _at_least(events: Iterable[Event], planned: Event) -> tuple[Event, ...]:
    """Return the events, with the count of the planned kind raised to the planned one's if it is less."""
    counts = tally(events) | tally([planned])
    return _merged(replace(kind, count=count) for kind, count in counts.items())
