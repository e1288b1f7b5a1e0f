"""Record-level privacy for any training code: the steps of DP-SGD, charged to a site's ledger."""

from simeon.aggregation.rules.base import check_count
from simeon.errors import SettingError
from simeon.privacy.dp.accounting import Event, calibrate
from simeon.privacy.dp.ledger import Ledger
from simeon.privacy.settings import Noise


class RecordPrivacy:
    """One round's private steps at one site. A task finds it in `context.dp`.

    Attributes:
        noise: The run's budget, and the bound on one record's gradient.
        charged: Whether the ledger has seen this round's steps. If not, nothing leaves the site.
    """

    def __init__(self, noise: Noise, ledger: Ledger, rounds: int) -> None:
        self.noise = noise
        self.charged = False
        self._ledger = ledger
        self._rounds = rounds

    def plan(self, records: int, batch_size: int, steps: int) -> Event:
        """Return the noise and the rate of sampling of a round of so many steps. It spends nothing."""
        for name, count in {"records": records, "batch_size": batch_size, "steps": steps}.items():
            check_count(name, count, 1)
        rate = 1 / -(-records // batch_size)
        sigma = calibrate("gaussian", self.noise.epsilon, self.noise.delta, rate, steps * self._rounds)
        return Event("gaussian", sigma, rate, steps)

    def _charge(self, event: Event) -> None:
        """Write the round's steps to the ledger."""
        if self.charged:
            raise SettingError(
                "the noise is sized for one series of private steps a round, and this is a second"
            )
        self._ledger.charge(event, self._rounds)
        self.charged = True
