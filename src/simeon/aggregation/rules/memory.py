"""What a rule carries from one round to the next."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from simeon.limits import MAX_REMEMBERED
from simeon.types import Array, ClientId


@dataclass(frozen=True, eq=False)
class Memory:
    """Immutable, so a round that fails changes nothing.

    Every axis of a `by_client` array runs over `ids`: it holds a number for each client, or for
    each pair. `overall` holds the rest. Past a limit, the longest absent clients are forgotten.
    """

    ids: tuple[ClientId, ...] = ()
    by_client: Mapping[str, Array] = field(default_factory=dict)
    overall: Mapping[str, Array] = field(default_factory=dict)

    def select(self, ids: Sequence[ClientId]) -> "Memory":
        """The memory of these clients, in this order. Strangers have zeros."""
        ids = tuple(ids)
        if ids == self.ids:
            return self
        place = {client: i for i, client in enumerate(self.ids)}
        index = np.array([place.get(client, -1) for client in ids], np.intp)
        known = np.flatnonzero(index >= 0)
        arrays = {}
        for name, array in self.by_client.items():
            arrays[name] = np.zeros((len(ids),) * array.ndim)
            arrays[name][np.ix_(*[known] * array.ndim)] = array[np.ix_(*[index[known]] * array.ndim)]
        return Memory(ids, arrays, self.overall)

    def updated(self, ids: Sequence[ClientId], **arrays: Array) -> "Memory":
        """With new values for these clients."""
        present = set(ids)
        absent = [client for client in self.ids if client not in present]
        absent = absent[max(0, len(absent) + len(ids) - MAX_REMEMBERED) :]
        whole = self.select([*absent, *ids])
        for name, array in arrays.items():
            if absent:
                old = whole.by_client.get(name)
                arrays[name] = np.zeros((len(whole.ids),) * array.ndim) if old is None else old.copy()
                arrays[name][(slice(len(absent), None),) * array.ndim] = array
        return replace(whole, by_client={**whole.by_client, **arrays})

    def noting(self, **arrays: Array) -> "Memory":
        """With new overall values."""
        return Memory(self.ids, self.by_client, {**self.overall, **arrays})

    def without(self, ids: Collection[ClientId]) -> "Memory":
        return self.select([client for client in self.ids if client not in ids])
