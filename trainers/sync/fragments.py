"""Averages one fragment of the weights over all blocks, while training goes on."""

import time
from contextlib import suppress
from fractions import Fraction
from functools import partial
from queue import Empty, SimpleQueue
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.protocol import messages as m
from shoal.protocol.spans import count
from shoal.trainers.seeds import Purpose
from shoal.trainers.sync.compression import compressor_for
from shoal.trainers.sync.exchange import Exchanger
from shoal.trainers.sync.layout import Piece, gather, views
from shoal.trainers.sync.precision import sum_in_16_bits
from shoal.trainers.sync.rendezvous import LINK_TIMEOUT
from shoal.trainers.sync.transport import Transport

_LOOK_EVERY_S = 0.05
_IDLE = 2.0**-60
"""The weight of a worker with no samples. It is negligible, yet gives a block of idle workers a mean."""


class _Flight(NamedTuple):
    span: slice
    values: Tensor
    """The block's weighted change. The link turns this worker's share into its distance to the mean."""
    arrived: SimpleQueue[bool]


class FragmentMixer:
    """It lasts for one round, and has one fragment under way at a time.

    A block moves by its distance to the mean as that was when the fragment left, and so keeps what it has
    learnt since. Those moves add up to nothing over the blocks, and the anchor stays where it is. So they
    need no commit: if the membership ends, the rest are left out, and the round's average makes all agree.
    """

    def __init__(self, exchanger: Exchanger, order: m.Train, fragments: int) -> None:
        self._exchanger, self._block, self._layout = exchanger, exchanger.block, exchanger.averager.layout
        self._membership, self._compression = order.membership, order.plan.compression
        parameters = self._layout.past_head(self._layout.whole)
        cuts = [(Fraction(index, fragments), Fraction(index + 1, fragments)) for index in range(fragments)]
        self._spans = [self._layout.cut(parameters, *ends) for ends in cuts]
        self._scratch = self._empty(max(span.stop - span.start for span in self._spans))
        # Weights come from the deal, which all know, so that nothing but the fragment has to travel.
        self._weight = sum(map(count, order.steps)) / (order.positions[-1] - order.positions[0]) or _IDLE
        weights = torch.tensor([self._weight], dtype=torch.float64, device="cpu")
        self._block_weight = float(self._block.sum_on_host(weights))
        self._linked = len(order.membership.blocks) > 1
        self._flight: _Flight | None = None

    @torch.no_grad()
    def send(self, fragment: int, position: int) -> None:
        span = self._spans[fragment]
        values = gather(self._scratch[: span.stop - span.start], self._layout.weights_in(span))
        values.sub_(self._exchanger.averager.anchor_at(span)).mul_(self._weight)
        self._block.wait(self._block.start_sum_over_replicas(values))
        self._flight = flight = _Flight(span, values, SimpleQueue())
        if self._linked:
            seed = self._exchanger.seeds.of(Purpose.COMPRESSION, position)
            link = self._exchanger.thread_for(self._membership)
            link.sum_fragment(partial(self._sum_lane, flight, seed), partial(flight.arrived.put, True))

    @torch.no_grad()
    def mix_in(self) -> None:
        """A block's workers make the same calls on each other whether or not their shares have come."""
        flight, self._flight = self._flight, None
        assert flight
        span, values = flight.span, flight.values
        if self._linked and not self._wait_for(flight):
            self._linked = False
            self._exchanger.disconnect()
            self._scratch = self._empty(len(self._scratch))  # The abandoned link may yet write to the old.
            values = self._scratch[: len(values)]
        own = self._layout.cut(span, *self._block.share) if self._linked else slice(span.start, span.start)
        values[: own.start - span.start].zero_()
        values[own.stop - span.start :].zero_()
        self._block.wait(self._block.start_sum_over_replicas(values))
        if weights := self._layout.weights_in(span):
            torch._foreach_add_(weights, views(values, weights))

    def _empty(self, size: int) -> Tensor:
        return torch.empty(size, dtype=self._layout.dtype, device=self._block.device)

    def _wait_for(self, flight: _Flight) -> bool:
        """Like the wait for an order, it ends when the coordinator goes on without a block."""
        coordinator, number = self._exchanger.coordinator, self._membership.number
        deadline = time.monotonic() + LINK_TIMEOUT.total_seconds()
        with self._exchanger.stopwatch.during("waiting"):
            while not coordinator.addresses.is_over(number):
                with suppress(Empty):
                    return flight.arrived.get(timeout=_LOOK_EVERY_S)
                if time.monotonic() > deadline:  # A block that hangs is found once others finish the round.
                    coordinator.send(m.TransportFailed(number, "a fragment has not arrived"))
                    break
        return False

    # On the link's thread.

    def _sum_lane(
        self, flight: _Flight, seed: int, transport: Transport, start: Fraction, stop: Fraction
    ) -> None:
        first = flight.span.start
        for piece in self._layout.pieces(self._layout.cut(flight.span, start, stop)):
            own = flight.values[piece.span.start - first : piece.span.stop - first]
            torch.sub(self._sum(own, piece, seed, transport), own, alpha=1 / self._block_weight, out=own)

    def _sum(self, values: Tensor, piece: Piece, seed: int, transport: Transport) -> Tensor:
        if self._compression != "none":
            sync, blocks = self._exchanger.coordinator.welcome.sync, list(self._membership.blocks)
            compressor = compressor_for(self._compression, sync, piece.shapes, self._block.device)
            compressor.random.manual_seed(
                seed + blocks.index(self._block.name) + len(blocks) * piece.span.start
            )
            return compressor.sum(values, transport)[0]
        precision, *others = self._layout.by_precision(piece.span)
        if precision != values.dtype and not others:
            return sum_in_16_bits(values, precision, transport)
        transport.all_reduce(total := values.clone())
        return total
