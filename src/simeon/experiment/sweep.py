"""A sweep file: an experiment, and a grid of rules × attacks × scenarios × seeds over it."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeInt

from simeon.attacks import Attack, Backdoor
from simeon.errors import SettingError, unknown
from simeon.experiment.files import anchored, identity, merged, parse_overrides, read_toml, validate
from simeon.experiment.schema import AttackChoice, Experiment, Rules
from simeon.limits import MAX_CELLS
from simeon.settings import Settings

CONTROL = "control"
NO_ATTACK = "none"


class Grid(Settings):
    rules: Rules
    seeds: list[NonNegativeInt] = Field([0], min_length=1)
    attacks: dict[str, AttackChoice] = {}
    scenarios: dict[str, dict[str, Any]] = Field({"base": {}}, min_length=1)


class _File(Settings):
    sweep: Grid


@dataclass(frozen=True)
class Cell:
    """One run. `control` is FedAvg on the same honest clients alone, against which its loss is taken."""

    scenario: str
    attack: str
    rule: str
    experiment: Experiment
    control: "Cell | None" = None

    @cached_property
    def key(self) -> str:
        """Equal for runs that must give equal results, whatever they are called."""
        table = identity(self.experiment)
        table["rules"][0].pop("label")
        return hashlib.sha256(json.dumps(table, sort_keys=True).encode()).hexdigest()[:24]


def read_sweep(path: Path, overrides: Iterable[str] = ()) -> list[Cell]:
    base, changes = anchored(read_toml(path), path.parent), parse_overrides(overrides)
    if "sweep" not in base:
        raise SettingError(f"{path} has no [sweep] table; `simeon example gauntlet-quick` prints one")
    grid = validate(
        _File, merged({"sweep": base.pop("sweep")}, {"sweep": changes.pop("sweep", {})}), path
    ).sweep
    for key in ("rules", "seed", "attack"):
        if key in base | changes:
            raise SettingError(f"{path}: in a sweep, {key} belongs in sweep.{key.removesuffix('s')}s")
    count = len(grid.scenarios) * len(grid.seeds) * len(grid.rules) * max(1, len(grid.attacks))
    if count > MAX_CELLS:
        raise SettingError(f"{path} has {count:,} cells; the limit is {MAX_CELLS:,}")
    return [
        cell
        for name, scenario in grid.scenarios.items()
        for cell in _cells(grid, name, merged(merged(base, anchored(scenario, path.parent)), changes), path)
    ]


def _cells(grid: Grid, scenario: str, table: dict[str, Any], path: Path) -> Iterator[Cell]:
    source = f"{path}, scenario {scenario!r}"
    chosen, own_rules = table.pop("attacks", list(grid.attacks)), table.pop("rules", None)
    for name in chosen if isinstance(chosen, list) else [None]:
        if not isinstance(name, str) or name not in grid.attacks:
            raise SettingError(
                f"{source}: attacks is a list of names, and has an {unknown('attack', name, grid.attacks)}"
            )
    rules = grid.rules if own_rules is None else validate(Grid, {"rules": own_rules}, source).rules
    calm = validate(Experiment, merged(table, {"attackers": {"absent": True}, "rules": "mean"}), source)
    attacked = calm.attackers.count + calm.attackers.sybils > 0
    attacks: dict[str, Attack | None] = {name: grid.attacks[name] for name in chosen} if attacked else {}
    for seed in dict.fromkeys(grid.seeds):
        for name, attack in (attacks or {NO_ATTACK: None}).items():
            # A clean run is scored on the same trigger, to show what happens by chance.
            trigger = (
                Backdoor(target=attack.target, size=attack.size) if isinstance(attack, Backdoor) else None
            )
            control = Cell(scenario, name, CONTROL, calm.model_copy(update={"seed": seed, "attack": trigger}))
            for rule in rules:
                experiment = validate(
                    Experiment, table | {"seed": seed, "rules": [rule], "attack": attack}, source
                )
                yield Cell(scenario, name, rule.shown, experiment, control)
