"""Label privacy by randomised response (Warner, 1965)."""

import math

import numpy as np

from simeon.errors import SettingError
from simeon.privacy.dp.accounting import Event
from simeon.privacy.dp.ledger import Ledger
from simeon.privacy.dp.randomness import secret_random
from simeon.types import Array


def randomise_labels(labels: Array, classes: int, epsilon: float, ledger: Ledger) -> Array:
    """Randomise labels, so that each stays with e^ε times the chance of becoming any one other.

    Keep the result: each call costs ε.

    Args:
        labels: Whole numbers from 0 to `classes` − 1.
        classes: How many classes there are.
        epsilon: The ε to spend.
        ledger: The site's ledger, with a budget at the level "label".

    Returns:
        The randomised labels.

    Raises:
        SettingError: If the labels, ε or the budget's level are not as above.
        BudgetError: If the budget cannot bear ε.
    """
    labels = np.asarray(labels)
    if labels.dtype.kind not in "iu" or not ((labels >= 0) & (labels < classes)).all():
        raise SettingError(f"labels must be whole numbers from 0 to {classes - 1}")
    if ledger.budget.level != "label" or not epsilon > 0:
        raise SettingError('randomised labels need ε above zero, and a budget at the level "label"')
    ledger.charge(Event("response", epsilon))
    random = secret_random()
    chance_of_change = (classes - 1) / (math.exp(epsilon) + classes - 1)
    is_changed = random.random(labels.shape) < chance_of_change
    shifts = np.where(is_changed, random.integers(1, classes, labels.shape), 0)
    randomised: Array = (labels + shifts) % classes
    return randomised
