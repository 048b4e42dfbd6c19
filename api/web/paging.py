"""Paging in both directions through a list whose cursors only lead onwards."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends

from shoal.api.rest.inputs import Cursor

PAGE_SIZE = 50
_MOST_REMEMBERED = 100


@dataclass(frozen=True)
class Trail:
    """The cursors that led to a page. The address keeps them, joined by commas, for `pager.html` to use."""

    cursors: list[str]

    @property
    def cursor(self) -> str | None:
        """That of the page itself."""
        return self.cursors[-1] if self.cursors else None

    def back(self) -> str:
        return ",".join(self.cursors[:-1])

    def on_to(self, cursor: str) -> str:
        return ",".join([*self.cursors, cursor][-_MOST_REMEMBERED:])


async def _trail(cursor: Cursor = None) -> Trail:
    return Trail(cursor.split(",") if cursor else [])


TheTrail = Annotated[Trail, Depends(_trail)]
