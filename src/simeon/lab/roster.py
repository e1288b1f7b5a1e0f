"""Who takes part in an experiment, when, and under what name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from simeon.errors import SettingError
from simeon.experiment.schema import Experiment
from simeon.transport.messages import COORDINATOR


@dataclass(frozen=True)
class Member:
    index: int
    attacking: bool


class Roster:
    """Members are numbered: honest founders, founding attackers, late honest clients, then sybils."""

    def __init__(self, experiment: Experiment, names: Sequence[str] = ()) -> None:
        self.experiment = experiment
        if taken := {COORDINATOR, *experiment.privacy.helpers}.intersection(names):
            raise SettingError(f"no site may be called {min(taken)!r}")
        digits = max(2, len(str(experiment.population - 1)))
        self.names = names or [f"client-{index:0{digits}}" for index in range(experiment.population)]
        clients, attackers = experiment.clients, experiment.attackers
        self._last: tuple[object, dict[str, Member]] = None, {}
        self._groups: list[tuple[range, int, bool]] = []  # members, first round, malicious
        for count, joins, malicious in (
            (clients.count - attackers.count, 1, False),
            (attackers.count, 1, True),
            (clients.late, clients.join, False),
            (attackers.sybils, attackers.join, True),
        ):
            start = self._groups[-1][0].stop if self._groups else 0
            self._groups.append((range(start, start + count), joins, malicious))

    def honest(self) -> list[int]:
        return [index for members, _, malicious in self._groups if not malicious for index in members]

    def joined(self, round: int) -> list[int]:
        """Absent attackers count too, so that a control run deals the data out as the real one does."""
        return [index for members, joins, _ in self._groups if joins <= round for index in members]

    def present(self, round: int) -> Mapping[str, Member]:
        attackers = self.experiment.attackers
        striking = attackers.start <= round < (attackers.stop or round + 1)
        striking &= not attackers.rest_every or round % attackers.rest_every > 0
        groups = []
        for members, joins, malicious in self._groups:
            if members and round >= joins and not (malicious and attackers.absent):
                life = (
                    (round - joins) // attackers.rename_every if malicious and attackers.rename_every else 0
                )
                groups.append((members, f".{life}" if life else "", malicious and striking))
        if groups != self._last[0]:  # a large population seldom changes, and is asked for often
            found = {self.names[i] + end: Member(i, attacking) for own, end, attacking in groups for i in own}
            self._last = groups, found
        return self._last[1]
