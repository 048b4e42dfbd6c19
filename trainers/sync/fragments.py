"""Averages one fragment of the weights over all blocks, while training goes on."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from queue import Empty, SimpleQueue

import torch
from torch import Tensor

from shoal.protocol import messages as m
from shoal.protocol.spans import count
from shoal.trainers.seeds import Purpose
from shoal.trainers.sync.averaging import IDLE_WEIGHT
from shoal.trainers.sync.compression import compressor_for
from shoal.trainers.sync.exchange import Exchanger
from shoal.trainers.sync.layout import Piece, Rows, views
from shoal.trainers.sync.precision import sum_in_16_bits
from shoal.trainers.sync.rendezvous import LINK_TIMEOUT
from shoal.trainers.sync.transport import Transport
from shoal.trainers.sync.transport_thread import Stretch

_LOOK_EVERY_S = 0.05

_Sum = Callable[[Tensor, Transport], Tensor]


@dataclass
class _Fragment:
    """What is worked out once a round, because Python runs slowly in the cold caches between two steps."""

    span: slice
    parts: list[Rows]
    values: Tensor
    """The block's weighted change. The link turns this worker's share into its distance to the mean."""
    rates: dict[int, float] = field(default_factory=dict)
    """Adam's `rates_so_far` when it was last sent."""
    pieces: dict[Fraction, list[tuple[Tensor, _Sum]]] = field(default_factory=dict)
    """For each lane, by its start: the values in pieces, each with the way to sum it."""

    def __post_init__(self) -> None:
        self.views = views(self.values, self.weights)

    @property
    def weights(self) -> list[Tensor]:
        return [part.of(part.parameter) for part in self.parts]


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
        self._fragments = self._allocate([self._layout.cut(parameters, *ends) for ends in cuts])
        self._seed = exchanger.seeds.of(Purpose.COMPRESSION, order.positions[0] + 1)
        # Weights come from the deal, which all know, so that nothing but the fragment has to travel.
        self._weight = sum(map(count, order.steps)) / sum(order.sizes) or IDLE_WEIGHT
        weights = torch.tensor([self._weight], dtype=torch.float64, device="cpu")
        self._block_weight = float(self._block.sum_on_host(weights))
        self._linked = len(order.membership.blocks) > 1
        self._under_way = 0
        self._rates: dict[int, float] = {}
        """Those of the steps since the fragment that is under way was sent before."""
        self._arrived: SimpleQueue[bool] = SimpleQueue()

    def _allocate(self, spans: list[slice]) -> list[_Fragment]:
        """All fragments share one scratch space."""
        sizes = [span.stop - span.start for span in spans]
        scratch = torch.empty(max(sizes), dtype=self._layout.dtype, device=self._block.device)
        return [
            _Fragment(span, self._layout.rows_in(span), scratch[:size])
            for span, size in zip(spans, sizes, strict=True)
        ]

    @torch.no_grad()
    def send(self, index: int) -> None:
        self._under_way, fragment = index, self._fragments[index]
        earlier, fragment.rates = fragment.rates, self._exchanger.averager.adam.rates_so_far
        self._rates = {group: rate - earlier.get(group, 0) for group, rate in fragment.rates.items()}
        if fragment.views:
            torch._foreach_copy_(fragment.views, fragment.weights)
        fragment.values.sub_(self._exchanger.averager.anchor_at(fragment.span)).mul_(self._weight)
        self._block.wait(self._block.start_sum_over_replicas(fragment.values))
        if self._linked:
            link = self._exchanger.thread_for(self._membership)
            link.sum_fragment(partial(self._sum_lane, fragment), partial(self._arrived.put, True))

    @torch.no_grad()
    def mix_in(self, lag: int) -> None:
        """A block's workers make the same calls on each other whether or not their shares have come."""
        if self._linked and not self._wait():
            self._linked = False
            self._exchanger.disconnect()
            # The abandoned link may yet write to the old scratch space.
            self._fragments = self._allocate([fragment.span for fragment in self._fragments])
        fragment = self._fragments[self._under_way]
        span, values = fragment.span, fragment.values
        if not self._linked:
            values.zero_()
        if self._block.replicas > 1:  # The shares are gathered by one sum, to which the others add zeros.
            own = self._layout.cut(span, *self._block.share)
            values[: own.start - span.start].zero_()
            values[own.stop - span.start :].zero_()
            self._block.wait(self._block.start_sum(values))
        if fragment.views:
            torch._foreach_add_(fragment.weights, fragment.views)
        self._exchanger.averager.adam.note_mixing(fragment.parts, fragment.views, self._rates, lag)

    def _wait(self) -> bool:
        """Like the wait for an order, it ends when the coordinator goes on without a block."""
        coordinator, number = self._exchanger.coordinator, self._membership.number
        deadline = time.monotonic() + LINK_TIMEOUT.total_seconds()
        with self._exchanger.stopwatch.during("waiting"):
            while not coordinator.addresses.is_over(number):
                with suppress(Empty):
                    return self._arrived.get(timeout=_LOOK_EVERY_S)
                if time.monotonic() > deadline:  # A block that hangs is found once others finish the round.
                    coordinator.send(m.TransportFailed(number, "a fragment has not arrived"))
                    break
        return False

    # On the link's thread.

    def _sum_lane(self, fragment: _Fragment, transport: Transport, start: Fraction, stop: Fraction) -> None:
        if (pieces := fragment.pieces.get(start)) is None:
            whole = Stretch(fragment.values, fragment.span.start)
            pieces = fragment.pieces[start] = [
                (whole.at(piece.span), self._sum_for(piece))
                for piece in self._layout.pieces(self._layout.cut(fragment.span, start, stop))
            ]
        for own, summed in pieces:
            torch.sub(summed(own, transport), own, alpha=1 / self._block_weight, out=own)

    def _sum_for(self, piece: Piece) -> _Sum:
        if self._compression != "none":
            sync, blocks = self._exchanger.coordinator.welcome.sync, list(self._membership.blocks)
            compressor = compressor_for(self._compression, sync, piece.shapes, self._block.device)
            place = blocks.index(self._block.name) + len(blocks) * piece.span.start
            compressor.random.manual_seed(self._seed + place)  # Blocks must round differently.
            return lambda values, transport: compressor.sum(values, transport)[0]
        precision, *others = self._layout.by_precision(piece.span)
        if precision != self._layout.dtype and not others:
            return lambda values, transport: sum_in_16_bits(values, precision, transport)
        return _sum_whole


def _sum_whole(values: Tensor, transport: Transport) -> Tensor:
    transport.all_reduce(total := values.clone())
    return total
