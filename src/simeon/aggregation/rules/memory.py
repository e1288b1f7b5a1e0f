"""What a rule carries from one round to the next."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from simeon.limits import MAX_REMEMBERED
from simeon.types import Array, ClientId


@dataclass(frozen=True, eq=False)
class Memory:
    """What a rule remembers. It is immutable, so a round that fails changes nothing.

    Attributes:
        ids: The clients that are remembered. Past a limit, the longest absent are forgotten.
        by_client: Arrays with a number for each client, or for each pair: every axis runs over `ids`.
        overall: All other arrays.
    """

    ids: tuple[ClientId, ...] = ()
    by_client: Mapping[str, Array] = field(default_factory=dict)
    overall: Mapping[str, Array] = field(default_factory=dict)

    def select(self, ids: Sequence[ClientId]) -> "Memory":
        """Return the memory of these clients, in this order. Those that are not remembered have zeros."""
        ids = tuple(ids)
        if ids == self.ids:
            return self
        row_of = {client: row for row, client in enumerate(self.ids)}
        rows = np.array([row_of.get(client, -1) for client in ids], np.intp)
        new_rows = np.flatnonzero(rows >= 0)
        old_rows = rows[new_rows]
        arrays = {}
        for name, array in self.by_client.items():
            arrays[name] = np.zeros((len(ids),) * array.ndim)
            arrays[name][_on_every_axis(new_rows, array.ndim)] = array[_on_every_axis(old_rows, array.ndim)]
        return Memory(ids, arrays, self.overall)

    def updated(self, ids: Sequence[ClientId], **arrays: Array) -> "Memory":
        """Return the memory with new `by_client` values for these clients. The absent keep theirs."""
        present = set(ids)
        absent = [client for client in self.ids if client not in present]
        forgotten_count = max(0, len(absent) + len(ids) - MAX_REMEMBERED)
        absent = absent[forgotten_count:]
        reordered = self.select([*absent, *ids])
        if not absent:
            return replace(reordered, by_client={**reordered.by_client, **arrays})
        by_client = dict(reordered.by_client)
        present_rows = slice(len(absent), None)
        for name, array in arrays.items():
            if name in by_client:
                by_client[name] = by_client[name].copy()
            else:
                by_client[name] = np.zeros((len(reordered.ids),) * array.ndim)
            by_client[name][(present_rows,) * array.ndim] = array
        return replace(reordered, by_client=by_client)

    def noting(self, **arrays: Array) -> "Memory":
        """Return the memory with these `overall` values added or replaced."""
        return Memory(self.ids, self.by_client, {**self.overall, **arrays})

    def without(self, ids: Collection[ClientId]) -> "Memory":
        """Return the memory with these clients forgotten."""
        return self.select([client for client in self.ids if client not in ids])


def _on_every_axis(rows: Array, axes: int) -> tuple[Array, ...]:
    """Return the index that picks these rows along each of an array's axes."""
    return np.ix_(*[rows] * axes)
