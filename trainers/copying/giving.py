"""What a member offers: all of its state or some parts while the job stands still, or a slice in a round."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain

from torch import Tensor

from shoal.protocol import messages as m
from shoal.trainers.copying.outline import CutState
from shoal.trainers.copying.serving import Offer, StateServer
from shoal.trainers.copying.slices import bundles_of, within
from shoal.trainers.state.worker_state import WorkerState

_MODEL = "['model']"


class Giver(StateServer):
    def __init__(self, state: WorkerState, host: str, example: Callable[[], Tensor | None]) -> None:
        super().__init__(host, state.device, example)
        self._state = state

    def offer_state(self, order: m.GiveState, *, leads: bool) -> None:
        state = CutState(self._state.capture(only=order.parts))
        self.offer(order.copy, Offer(state.pieces, state.with_checksums().to_bytes() if leads else None))

    def offer_slice(self, order: m.GiveSlice) -> None:
        """An exact step changes nothing until its commit. Local steps do, so their slice is a copy."""
        state = CutState(self._state.capture_stepped())
        bundles = within(state, bundles_of(state, self._state.trained(), _MODEL), order.span)
        pieces = state.pieces
        if not order.exact:
            own = chain(*bundles[order.place :: order.givers])
            pieces = {piece: pieces[piece].to("cpu", copy=True) for piece in own}
        outline = None if order.place else replace(state.outline, bundles=bundles).to_bytes()
        self.offer(order.copy, Offer(pieces, outline))
