"""The marks along the top of a curve. They are put in rows, so that none hides another of another kind."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count

_WIDTH = 0.035
"""The part of a phone's chart that one mark covers."""
_MOST_TEXTS = 4


@dataclass(frozen=True)
class Mark:
    """Something that happened at a position. `text` is ready for plotly."""

    position: int
    text: str
    symbol: str
    colour: str


def in_rows(marks: Iterable[Mark], span: float) -> list[tuple[Mark, int]]:
    """Each mark with its row, on an axis that is `span` long.

    Marks that look alike and would overlap become one, with the texts of all.
    """
    width = _WIDTH * span
    groups: list[tuple[list[Mark], int]] = []
    for mark in sorted(marks, key=lambda mark: mark.position):
        near = [(group, row) for group, row in groups if mark.position - group[0].position <= width]
        for group, _ in near:
            if (group[0].symbol, group[0].colour) == (mark.symbol, mark.colour):
                group.append(mark)
                break
        else:
            taken = {row for _, row in near}
            groups.append(([mark], next(row for row in count() if row not in taken)))
    return [(_merged(group), row) for group, row in groups]


def _merged(group: Sequence[Mark]) -> Mark:
    first, texts = group[0], list(dict.fromkeys(mark.text for mark in group))
    heading = [f"<b>{len(group):,} times near here</b>"] if len(group) > 1 else []
    more = ["…"] if len(texts) > _MOST_TEXTS else []
    text = "<br>".join([*heading, *texts[:_MOST_TEXTS], *more])
    return Mark(first.position, text, first.symbol, first.colour)
