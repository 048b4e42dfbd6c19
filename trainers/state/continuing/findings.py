"""What a comparison of a checkpoint with a new script has found."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Self

_MOST_NAMED = 3
_MOST_CHANGES = 10


@dataclass
class Findings:
    """Each is a sentence without its full stop."""

    misfits: list[str] = field(default_factory=list)
    """Why the job cannot go on."""
    changes: list[str] = field(default_factory=list)
    """The script's new settings that take effect."""
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def merged(cls, each: list[Self]) -> Self:
        """What the workers of a sharded block have found, with each sentence once."""
        lists = zip(*((one.misfits, one.changes, one.warnings) for one in each), strict=True)
        return cls(*(list(dict.fromkeys(chain(*sentences))) for sentences in lists))

    def summary(self) -> list[str]:
        """The changes, of which a model with many layers may have hundreds."""
        more = len(self.changes) - _MOST_CHANGES
        return self.changes[:_MOST_CHANGES] + ([f"{more:,} more settings change"] if more > 0 else [])


def some_of(names: Iterable[str], separator: str = ", ") -> str:
    listed = list(names)
    more = f" and {len(listed) - _MOST_NAMED:,} more" if len(listed) > _MOST_NAMED else ""
    return separator.join(listed[:_MOST_NAMED]) + more
