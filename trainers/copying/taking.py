"""Brings other blocks' state to a block's workers.

In a sharded block each worker fetches from the same rank of other blocks. In any other only the first does.
"""

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

from shoal.protocol import messages as m
from shoal.trainers.copying import spreading
from shoal.trainers.copying.fetching import CopyError, Fetcher
from shoal.trainers.copying.landing import Landing
from shoal.trainers.copying.pieces import Piece, Pieces
from shoal.trainers.sharding.tensors import local
from shoal.trainers.state.encoding import Tree
from shoal.trainers.state.worker_state import WorkerState
from shoal.trainers.sync.block_group import BlockGroup

Fetched = TypeVar("Fetched")


class Taker:
    """All of a block's workers make the same calls. A `CopyError` comes on all, and only some say why."""

    def __init__(self, block: BlockGroup, state: WorkerState, is_cancelled: Callable[[int], bool]) -> None:
        self._block, self._state = block, state
        self.fetches = block.sharded or block.rank == 0
        self._fetcher = Fetcher(block.device, is_cancelled)
        self._during_local_steps: Pieces = {}
        """What has come in slices while the members' optimisers were going their own ways."""

    def approach(self, sources: list[str]) -> Tensor | None:
        """Connects to the members. Returns their example of the model's inputs, if every worker has one."""
        example = self._fetcher.approach(sources)
        if spreading.on_any_worker(self._block, self.fetches and example is None):
            return None
        return example if self._block.replicas == 1 else spreading.broadcast_bytes(self._block, example)

    def state(self, order: m.TakeState) -> Tree | None:
        """Returns None on the workers that do not fetch."""
        landing = self._together(lambda: self._fetch_state(order))
        return landing.tree if landing else None

    def slice(self, order: m.TakeSlice) -> Tree:
        """Returns what to load: the model's part of the slice is already where it belongs."""
        landing = self._together(lambda: self._fetch_slice(order))
        if landing is None:
            landing = spreading.take(self._block, self._state)
        elif self._block.replicas > 1:
            spreading.give(self._block, landing.outline, landing.pieces)
        return {name: part for name, part in landing.tree.items() if name != "model"}

    def finish(self) -> None:
        self._fetcher.close()
        self._during_local_steps = {}

    def _together(self, fetch: Callable[[], Fetched]) -> Fetched | None:
        fetched, error = None, ""
        try:
            fetched = fetch() if self.fetches else None
        except CopyError as failure:
            error = str(failure)
        if spreading.on_any_worker(self._block, bool(error)):
            raise CopyError(error)
        return fetched

    def _fetch_state(self, order: m.TakeState) -> Landing:
        outline = self._fetcher.outline(order.copy, order.sources[0])
        kept = {} if order.exact else self._sound_moments()
        landing = Landing(outline, self._state, in_place=order.parts is None, kept=kept)
        filled = self._fetcher.fill(order.copy, order.sources, [[one] for one in landing.missing], landing)
        if len(filled) < len(landing.missing):
            raise CopyError("the leader no longer offers its state")
        return landing

    def _fetch_slice(self, order: m.TakeSlice) -> Landing:
        landing = Landing(outline := self._fetcher.outline(order.copy, order.sources[0]), self._state)
        filled = self._fetcher.fill(order.copy, order.sources, outline.bundles, landing)
        if order.exact:
            self._during_local_steps = {}
            return landing
        for bundle in outline.bundles:
            for piece in bundle:
                self._during_local_steps.pop(piece, None)
                if filled.issuperset(bundle):
                    self._during_local_steps[piece] = landing.pieces[piece]
        return landing

    def _sound_moments(self) -> dict[Piece, Tensor]:
        """Under local SGD each worker has moments of its own, and a member's of a few rounds ago will do."""
        moments = {local(one).untyped_storage().data_ptr() for one in self._state.moments()}
        pieces = self._during_local_steps.items()
        return {piece: one for piece, one in pieces if one.untyped_storage().data_ptr() in moments}
