"""Divides the state that commits change into slices, one for each round that a newcomer follows."""

from itertools import accumulate, chain

from torch import Tensor

from shoal.trainers.copying.outline import CutState
from shoal.trainers.copying.pieces import Piece


def bundles_of(state: CutState, trained: list[list[Tensor]], outside: str) -> list[list[Piece]]:
    """Pieces that must be of one moment, in an order in which each can be kept up once it has arrived.

    `trained` has each parameter with its optimiser's state. A step reads the same elements of all of those,
    so they travel together. Anything else that steps read, such as outer momentum, goes before them. Of the
    paths that begin with `outside`, only the parameters go.
    """
    together: list[list[Piece]] = []
    for parameter, *own in trained:
        if not (bundles := [[piece] for piece in state.pieces_of(parameter)]):
            continue
        for tensor in own:
            for path, number in state.pieces_of(tensor):
                bundles[number if tensor.shape == parameter.shape else 0].append((path, number))
        together += bundles
    taken = set(chain(*together))
    return [[one] for one in state.pieces if one not in taken and not one[0].startswith(outside)] + together


def within(state: CutState, bundles: list[list[Piece]], span: tuple[float, float]) -> list[list[Piece]]:
    """The bundles that begin in a span of shares. Only first pieces count: moments may appear meanwhile."""
    *starts, total = accumulate((len(state.pieces[first]) for first, *_ in bundles), initial=0)
    return [one for one, start in zip(bundles, starts, strict=True) if span[0] <= start / total < span[1]]
