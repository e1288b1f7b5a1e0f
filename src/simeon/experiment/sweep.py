"""A sweep file: an experiment, and a grid of rules × attacks × scenarios × seeds over it."""

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt

from simeon.attacks import Scaled
from simeon.errors import SettingError, unknown
from simeon.experiment.files import anchored, merged, parse_overrides, read_table
from simeon.experiment.identity import identity
from simeon.experiment.schema import Attackers, Experiment, Rules, Schedule
from simeon.limits import MAX_CELLS
from simeon.settings import Settings
from simeon.simulation.attacks.choice import AttackChoice
from simeon.validation import validate

CONTROL = "control"
NO_ATTACK = "none"


class Scheduled(Settings):
    """An attack, and what it changes of the scenario's [attackers]."""

    attack: AttackChoice
    attackers: Schedule = Schedule()

    def changes(self) -> dict[str, Any]:
        return {"attack": self.attack, "attackers": self.attackers.model_dump(exclude_unset=True)}


def _scheduled(value: Any) -> Any:
    return value if isinstance(value, dict) and "attack" in value else {"attack": value}


class Only(Settings):
    attacks: list[str] | None = None
    scenarios: list[str] | None = None


class Grid(Settings):
    rules: Rules
    seeds: list[NonNegativeInt] = Field([0], min_length=1)
    attacks: dict[str, Annotated[Scheduled, BeforeValidator(_scheduled)]] = {}
    scenarios: dict[str, dict[str, Any]] = Field({"base": {}}, min_length=1)
    only: Only = Only()
    control: Literal["absent", "clean"] = "absent"


class _File(Settings):
    sweep: Grid


@dataclass(frozen=True)
class Cell:
    """One run. `control` is FedAvg with no attack, against which its loss is taken."""

    scenario: str
    attack: str
    rule: str
    experiment: Experiment
    control: "Cell | None" = None

    @cached_property
    def key(self) -> str:
        return key_of(self.experiment)


def key_of(experiment: Experiment) -> str:
    """Equal for runs with the same settings and files, whatever they are called."""
    table = identity(experiment)
    table["rules"][0].pop("label")
    return hashlib.sha256(json.dumps(table, sort_keys=True).encode()).hexdigest()[:24]


def read_sweep(path: Path, overrides: Iterable[str] = ()) -> list[Cell]:
    base, changes = read_table(path), parse_overrides(overrides)
    if "sweep" not in base:
        raise SettingError(f"{path} has no [sweep] table; `simeon example gauntlet` prints one")
    grid = validate(_File, {"sweep": merged(base, changes)["sweep"]}, path).sweep
    for key in ("rules", "seed", "attack"):
        if key in base | changes:
            raise SettingError(f"{path}: in a sweep, {key} belongs in sweep.{key.removesuffix('s')}s")
    count = len(grid.scenarios) * len(grid.seeds) * len(grid.rules) * max(1, len(grid.attacks))
    if count > MAX_CELLS:
        raise SettingError(f"{path} has up to {count:,} cells; the limit is {MAX_CELLS:,}")
    cells: list[Cell] = []
    for name in _chosen("scenario", grid.only.scenarios, grid.scenarios, path):
        table = merged(merged(base, anchored(grid.scenarios[name], path.parent)), changes)
        del table["sweep"]
        cells += _cells(grid, name, table, f"{path}, scenario {name!r}")
    return cells


def _chosen(what: str, names: Any, known: Collection[str], source: object) -> list[str]:
    """The known names that are listed, or all of them if there is no list."""
    if names is not None and not isinstance(names, list):
        raise SettingError(f"{source}: {what}s should be a list of names")
    for name in names or []:
        if not isinstance(name, str) or name not in known:
            raise SettingError(f"{source}: {unknown(what, name, known)}")
    return [name for name in known if names is None or name in names]


def _cells(grid: Grid, scenario: str, table: dict[str, Any], source: str) -> Iterator[Cell]:
    wanted = _chosen("attack", grid.only.attacks, grid.attacks, source)
    names = [n for n in _chosen("attack", table.pop("attacks", None), grid.attacks, source) if n in wanted]
    rules = validate(Grid, {"rules": table.pop("rules", grid.rules)}, source).rules
    calm = validate(
        Experiment, merged(table, {"attackers": {"absent": True}, "rules": "mean"}) | {"privacy": {}}, source
    )
    attacks: dict[str, dict[str, Any]] = {NO_ATTACK: {}}
    if calm.attackers.count + calm.attackers.sybils:
        attacks = {name: grid.attacks[name].changes() for name in names}
        if not attacks:
            raise SettingError(f"{source}: it has attackers, but sweep.attacks gives it no attack")
    if grid.control == "clean":  # every founder takes part, honestly
        data = calm.data.model_copy(update={"reshard": calm.data.reshard and calm.clients.late > 0})
        calm = calm.model_copy(update={"attackers": Attackers(), "data": data})
    for seed, (name, attack) in product(dict.fromkeys(grid.seeds), attacks.items()):
        attacked = merged(table, attack) | {"seed": seed}
        experiments = [validate(Experiment, attacked | {"rules": [rule]}, source) for rule in rules]
        # A clean run is scored on the same trigger, to show what happens by chance.
        door = experiments[0].attack
        trigger = door.scoring() if isinstance(door, Scaled) else None
        control = Cell(scenario, name, CONTROL, calm.model_copy(update={"seed": seed, "attack": trigger}))
        for experiment in experiments:
            yield Cell(scenario, name, experiment.rules[0].shown, experiment, control)
