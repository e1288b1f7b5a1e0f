"""Turn an experiment's `attack` into one. The experiment's own schema knows nothing of attacks."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from simeon.experiment.schema import Experiment, as_named_table
from simeon.settings import Settings
from simeon.simulation.attacks.base import Attack
from simeon.simulation.attacks.catalogue import AnyAttack
from simeon.validation import validate

AttackChoice = Annotated[AnyAttack, Field(discriminator="name"), BeforeValidator(as_named_table)]


class _Attacked(Settings):
    attack: AttackChoice


def attack_of(setting: Any, source: object = "the experiment") -> Attack:
    """Return the attack that a name, a table or an Attack gives. Raises a SettingError if there is none."""
    if isinstance(setting, Attack):
        return setting
    return validate(_Attacked, {"attack": setting}, source).attack


def with_attack(experiment: Experiment, source: object = "the experiment") -> Experiment:
    """Return the experiment with its attack, if it has one, checked and made an Attack."""
    if experiment.attack is None:
        return experiment
    return experiment.model_copy(update={"attack": attack_of(experiment.attack, source)})
