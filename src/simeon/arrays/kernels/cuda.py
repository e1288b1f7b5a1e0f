"""The CUDA back end, in plain torch, so that it also runs on a CPU under test.

Its arithmetic is float64, which neither TF32 nor a caller's autocast can coarsen.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from simeon.arrays.kernels.base import Rows, UnsoundRowsError
from simeon.limits import MAX_MAGNITUDE
from simeon.types import Array

BLOCK_VALUES = 1 << 23  # of all rows together: the scratch memory, whatever the model's size
_STRIP = 512  # columns to one product; a single long one would leave most of the device idle


class CudaRows(Rows):
    def gram(self, rows: Array, centre: int, columns: range | None = None) -> Array:
        n = len(rows)
        total = self._tensor(np.zeros((n, n)))
        for _, block, _ in self._blocks(rows, centre, columns):
            strips = block.shape[1] // max(_STRIP, 4 * n) or 1
            block = torch.nn.functional.pad(block, (0, -block.shape[1] % strips))
            block = block.view(n, strips, block.shape[1] // strips).transpose(0, 1)
            total += (block @ block.mT).sum(0)
        return ((total + total.T) / 2).numpy(force=True)

    def weighted_sum(self, rows: Array, centre: int, weights: Array, out: Sequence[Array]) -> None:
        used = (weights != 0) & (rows != centre)
        shares = self._tensor(weights[used])
        for span, block, middle in self._blocks(rows[used], centre):
            self._deliver(middle + shares @ block, span, out)

    def order_statistic(
        self, rows: Array, centre: int, mixing: Array | None, keep: int, nearest: bool, out: Sequence[Array]
    ) -> None:
        mixer = None if mixing is None else self._tensor(mixing)
        for span, block, middle in self._blocks(rows, centre):
            ranked = (block if mixer is None else mixer @ block).sort(0).values
            count = len(ranked)
            median = (ranked[(count - 1) // 2] + ranked[count // 2]) / 2
            ranked -= median
            chosen = ranked[:keep] if nearest else ranked[(count - keep) // 2 : (count + keep) // 2]
            # The nearest are consecutive, so they hold exactly one of the ranks i, i + keep, …
            for rivals in ranked.split(keep)[1:] if nearest else ():
                held = chosen[: len(rivals)]
                held.copy_(rivals.where(rivals.abs() < held.abs(), held))
            self._deliver(middle + median + chosen.mean(0), span, out)

    def _tensor(self, array: Array) -> torch.Tensor:
        return torch.tensor(array, dtype=torch.float64, device=self._rows[0][0].device)

    def _pieces(self, row: Sequence[Any], span: range) -> list[torch.Tensor]:
        """Views of a row's tensors that together hold these columns."""
        first, last = (bisect_right(self._offsets, column) - 1 for column in (span.start, span.stop - 1))
        return [
            row[i].view(-1)[max(span.start - start, 0) : span.stop - start]
            for i, start in enumerate(self._offsets[first : last + 1].tolist(), first)
        ]

    def _blocks(
        self, rows: Array, centre: int, columns: range | None = None
    ) -> Iterator[tuple[range, torch.Tensor, torch.Tensor]]:
        """Some columns at a time: the rows less the centre, and the centre."""
        columns, read = columns or range(self.width), [*rows.tolist(), centre]
        peaks, step = self._tensor(np.zeros(len(read))), max(1, BLOCK_VALUES // len(read))
        for start in range(0, len(columns), step):
            span = columns[start : start + step]
            blank = [peaks.new_zeros(len(span), dtype=torch.float32)] if self.zero in read else []
            parts = [blank if row == self.zero else self._pieces(self._rows[row], span) for row in read]
            block = torch.cat([piece for part in parts for piece in part]).view(len(read), -1)
            peaks = peaks.maximum(torch.linalg.vector_norm(block, torch.inf, dim=1))  # NaN stays NaN
            middle = block[-1].double()
            yield span, block[:-1] - middle, middle
        sound = (peaks <= MAX_MAGNITUDE).tolist()  # the one wait for the device in a pass
        if unsound := sorted({row for row, fine in zip(read, sound, strict=True) if not fine}):
            raise UnsoundRowsError(unsound)

    def _deliver(self, values: torch.Tensor, span: range, out: Sequence[Array]) -> None:
        pieces = self._pieces(out, span)
        for piece, part in zip(pieces, values.split([len(piece) for piece in pieces]), strict=True):
            piece.copy_(part)
