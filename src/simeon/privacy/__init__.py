"""Who tells whom what in a round: the privacy modes, differential privacy and compression.

What needs the `privacy` extra is imported only when it is used.
"""

from typing import TYPE_CHECKING, Any

from simeon.extras import require
from simeon.privacy.settings import Budget, Noise, Privacy

if TYPE_CHECKING:
    from simeon.privacy.dp.labels import randomise_labels
    from simeon.privacy.dp.ledger import Ledger
    from simeon.privacy.dp.sgd import PrivateSGD
    from simeon.simulation.rehearsal.rehearse import Rehearsal, rehearse

__all__ = ["Budget", "Ledger", "Noise", "Privacy", "PrivateSGD", "Rehearsal", "randomise_labels", "rehearse"]
_MODULES = {
    "Ledger": "simeon.privacy.dp.ledger",
    "PrivateSGD": "simeon.privacy.dp.sgd",
    "randomise_labels": "simeon.privacy.dp.labels",
    "Rehearsal": "simeon.simulation.rehearsal.rehearse",
    "rehearse": "simeon.simulation.rehearsal.rehearse",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(require(_MODULES[name], "privacy"), name)
