"""Turn an experiment's `attack` into one. The experiment's own schema knows nothing of attacks."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from simeon.errors import SettingError
from simeon.experiment.schema import Experiment, as_named_table
from simeon.settings import Settings
from simeon.simulation.attacks.base import Attack
from simeon.simulation.attacks.catalogue import AnyAttack
from simeon.validation import validate

AttackChoice = Annotated[AnyAttack, Field(discriminator="name"), BeforeValidator(as_named_table)]


class _Attacked(Settings):
    attack: AttackChoice


def with_attack(experiment: Experiment, source: object = "the experiment") -> Experiment:
    """Return the experiment with its attack made an Attack; or raise a SettingError."""
    if experiment.attack is None or isinstance(experiment.attack, Attack):
        return experiment
    attack = validate(_Attacked, {"attack": experiment.attack}, source).attack
    if "count" not in experiment.attackers.model_fields_set and not experiment.attackers.sybils:
        raise SettingError(f"{source}: there is an [attack], but no attackers.count says how many make it")
    return experiment.model_copy(update={"attack": attack})
