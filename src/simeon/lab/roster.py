"""Who takes part in an experiment, when, and under what name."""

from dataclasses import dataclass

from simeon.experiment.schema import Experiment


@dataclass(frozen=True)
class Member:
    index: int
    attacking: bool


def roster(experiment: Experiment, round: int) -> dict[str, Member]:
    """Members are numbered: honest founders, founding attackers, late honest clients, then sybils."""
    clients, attackers = experiment.clients, experiment.attackers
    digits = max(2, len(str(experiment.population - 1)))
    striking = attackers.start <= round < (attackers.stop or round + 1)
    members = {}
    for index in range(experiment.population):
        sybil = index >= clients.count + clients.late
        malicious = sybil or clients.count - attackers.count <= index < clients.count
        joins = attackers.join if sybil else clients.join if index >= clients.count else 1
        if round < joins or (malicious and attackers.absent):
            continue
        name = f"client-{index:0{digits}}"
        if malicious and attackers.rename_every and (life := (round - joins) // attackers.rename_every):
            name += f".{life}"
        members[name] = Member(index, malicious and striking)
    return members
