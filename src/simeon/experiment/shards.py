"""Which site has which training rows of a built-in classifier's data. This module imports torch."""

from collections.abc import Mapping

import numpy as np

from simeon.experiment.roster import Roster
from simeon.tasks.classifiers.data import Dataset
from simeon.tasks.classifiers.partitions import partition
from simeon.types import Array


class Shards:
    """The sites' training rows: their own if the data names sites, or else as the experiment deals them.

    With `data.reshard`, they are dealt anew whenever a site joins. Raises a SettingError if some site would
    get none.
    """

    def __init__(self, roster: Roster, dataset: Dataset) -> None:
        self._roster = roster
        self._labels = dataset.labels.numpy(force=True)
        self._pool = np.arange(len(self._labels))
        self._deals: dict[int, dict[int, Array]] = {}  # by the number of sites
        if dataset.sites:
            self._deals[len(dataset.sites)] = dict(enumerate(rows for rows, _ in dataset.sites.values()))
        self._round = 0
        self._shards: dict[int, Array] = {}
        self._pool = np.sort(np.concatenate(list(self.at(1).values())))  # later deals bring in no new data

    def at(self, round: int) -> Mapping[int, Array]:
        """Return the rows in that round, by the sites' places in the roster."""
        if round != self._round:  # every site of a round asks in turn
            self._shards = self._deal(round)
            self._round = round
        return self._shards

    def _deal(self, round: int) -> dict[int, Array]:
        experiment = self._roster.experiment
        sites = self._roster.joined(round) if experiment.data.reshard else range(experiment.population)
        count = len(sites)
        if count not in self._deals:
            parts = partition(self._labels[self._pool], count, experiment.data, experiment.seed)
            self._deals[count] = {site: self._pool[part] for site, part in zip(sites, parts, strict=True)}
        return self._deals[count]
