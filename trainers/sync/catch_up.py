"""Brings a late block what the rounds that it missed have changed, in the exchange that merges its work."""

from fractions import Fraction

import torch
from torch import Tensor

from shoal.protocol import messages as m
from shoal.trainers.sync.exchange import Exchanger
from shoal.trainers.sync.layout import in_pieces
from shoal.trainers.sync.transport import Transport
from shoal.trainers.sync.transport_thread import Abandoned

_OTHER_PARAMETERS = "the script froze or thawed parameters while it was late"


class CatchUp:
    """The first block's anchors go round as a sum, to which the other blocks add zeros.

    A late block keeps them on the host until the commit, since it may be late again and need its own.
    """

    def __init__(self, exchanger: Exchanger, order: m.Exchange) -> None:
        self._coordinator, self._block = exchanger.coordinator, exchanger.block
        self._anchors, self._layout = exchanger.averager.anchors(), exchanger.averager.layout.digest
        self._gives = self._block.name == order.membership.first
        self._takes = self._block.name in order.late
        self._received: list[tuple[Tensor, Tensor]] = []
        """Pieces of the anchors, each with the values that it is to get."""
        exchanger.thread_for(order.membership).on_each_lane(self._pass_round)

    def _pass_round(self, transport: Transport, start: Fraction, stop: Fraction) -> None:
        layouts = [int(one) for one in transport.all_gather(torch.tensor([self._layout], device="cpu"))]
        if layouts[0] != self._layout:
            self._coordinator.send(m.NodeUnfit(_OTHER_PARAMETERS))
        if len(set(layouts)) > 1:
            raise Abandoned
        for anchor in self._anchors:
            if not len(share := anchor[int(len(anchor) * start) : int(len(anchor) * stop)]):
                continue
            for (piece,) in in_pieces(share):
                values = piece.to("cpu", copy=True) if self._gives else torch.zeros_like(piece, device="cpu")
                transport.all_reduce(values)
                if self._takes:
                    self._received.append((piece, values))

    def take(self) -> None:
        """On a late block, at the commit. Each worker has its share, and the block's sum completes them."""
        for anchor in self._anchors:
            anchor.zero_()
        for piece, values in self._received:
            piece.copy_(values)
        for anchor in self._anchors:
            if len(anchor):
                self._block.wait(self._block.start_sum_over_replicas(anchor))
