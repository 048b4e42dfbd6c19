"""An epoch's order of samples."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

_ROUNDS = 4


class Shuffle:
    """A random permutation that is looked up, not listed: a newcomer has no time to shuffle millions.

    It is a Feistel network. Positions are cells of a near-square grid, and each round rotates every column
    and then every row by a random amount. Checkpoints hold positions in this order, so it must never change.
    """

    def __init__(self, size: int, seed: int, epoch: int) -> None:
        self._size = size
        self._columns = columns = math.isqrt(size - 1) + 1
        self._rows = rows = -(-size // columns)
        # Of NumPy's generators, only this one's streams are promised to stay as they are.
        random = np.random.RandomState([seed % 2**32, epoch])
        self._down = random.randint(rows, size=(_ROUNDS, columns), dtype=np.int64)
        self._across = random.randint(columns, size=(_ROUNDS, rows), dtype=np.int64)

    def __getitem__(self, positions: ArrayLike) -> NDArray[np.int64]:
        """The indices of the samples at these positions."""
        row, column = np.divmod(np.asarray(positions, dtype=np.int64), self._columns)
        for down, across in zip(self._down, self._across, strict=True):
            row = (row + down[column]) % self._rows
            column = (column + across[row]) % self._columns
        cells: NDArray[np.int64] = row * self._columns + column
        # The grid has a few spare cells. Moving on from them ends on a sample that no other position reaches.
        if (spare := cells >= self._size).any():
            cells[spare] = self[cells[spare]]
        return cells
