"""The thread on which a worker sums its lanes with the other blocks. Each membership gets a new one."""

import queue
import threading
import time
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.protocol.lanes import Lane, lanes_of
from shoal.protocol.messages import Exchanged, Membership, NodeUnfit, TransportFailed
from shoal.protocol.worker_settings import EXIT_CUT_OFF
from shoal.sync_spec import Compression
from shoal.trainers.coordinator_client import CoordinatorClient
from shoal.trainers.sync.block_group import BlockGroup, Pending
from shoal.trainers.sync.compression import Compressor, compressor_for
from shoal.trainers.sync.layout import Piece, VectorLayout
from shoal.trainers.sync.link_stream import LinkStream
from shoal.trainers.sync.nccl import NcclUnusable
from shoal.trainers.sync.precision import sum_in_16_bits
from shoal.trainers.sync.transport import Transport, connect

_ABORT_S = 90.0
"""Longer than torch may wait for a communicator to connect, during which none can be aborted."""


class Stretch(NamedTuple):
    """A part of the flat vector, which is read and written by the whole vector's offsets."""

    values: Tensor
    start: int = 0

    @staticmethod
    def on_host(span: slice, dtype: torch.dtype, *, pinned: bool = False) -> "Stretch":
        values = torch.empty(span.stop - span.start, dtype=dtype, device="cpu", pin_memory=pinned)
        return Stretch(values, span.start)

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + len(self.values))

    def at(self, span: slice) -> Tensor:
        return self.values[span.start - self.start : span.stop - self.start]


class Deltas(NamedTuple):
    """What a worker sends of its block's sum of deltas."""

    share: Stretch
    samples: Tensor
    """The block's, which only the first lane has in its share."""


class Shares(NamedTuple):
    """A worker's share of a sum of gradients."""

    layout: VectorLayout
    of_bucket: dict[int, Stretch]
    """By where each bucket starts."""


class Abandoned(Exception):
    """Ends a link's thread quietly, when a new membership has come or is about to."""


class TransportThread:
    """Each method queues tasks and returns at once. The thread does the tasks in order.

    Nothing interrupts a Gloo collective whose peer has frozen. So the training thread never waits for one: it
    waits for the coordinator, and on a new membership it abandons this thread. Collectives work on copies, a
    piece at a time, and an abandoned thread no longer writes them back. It aborts NCCL's, as it must.
    What it is given as `kept` is the exception, and must be given up along with it.
    """

    def __init__(
        self, coordinator: CoordinatorClient, membership: Membership, block: BlockGroup, stream: LinkStream
    ) -> None:
        self.membership = membership
        self.counts: Tensor | None = None
        """Those of the latest sum of gradients, on the host, if they are in this worker's share."""
        self.residual: Stretch | None = None
        """What compression left out of this worker's share of the latest sum."""
        self._coordinator = coordinator
        self._block = block
        self._stream = stream
        self._ranks = {name: rank for rank, name in enumerate(membership.blocks)}
        self._rank = self._ranks[block.name]
        self._lanes = [lane for lane in lanes_of(membership) if lane.carrier(block.size) == block.rank]
        self._transports: dict[Lane, Transport] = {}
        self._compressors_for: tuple[VectorLayout, Compression] | None = None
        self._compressors: dict[int, Compressor] = {}
        self._pieces_for: VectorLayout | None = None
        self._pieces: dict[tuple[int, int], list[tuple[slice, Transport]]] = {}
        self._staging = torch.empty(0, device="cpu")
        self._busy_s = self._cpu_s = 0.0
        self._fragments_s: list[tuple[float, float]] = []
        """The link's time and the processor's, for each fragment of the round."""
        self._writing = threading.Lock()
        self._abandoned = False
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        name = f"transport-{membership.number}"
        self._thread = threading.Thread(target=self._work, args=[stream.mark()], name=name, daemon=True)
        self._thread.start()

    def sum_bucket(
        self, layout: VectorLayout, vector: Tensor, span: slice, pending: Pending, kept: Stretch | None
    ) -> None:
        """Once the block's sum has filled the span, sums this worker's share in place, and in `kept`."""
        self._follow(pending)
        self._tasks.put(partial(self._sum_span, layout, span, Stretch(vector), Stretch(vector), kept))
        if span.start == 0 == self._block.share[0]:
            self._tasks.put(partial(self._read_counts, vector[layout.counts_span]))

    def give_again(self, last: Shares, *, gives: bool) -> None:
        """Repeats a sum that some blocks have missed. One block gives it, and all others add zeros."""
        self._tasks.put(partial(self._repeat, last.layout, last.of_bucket if gives else None, None))

    def take_again(self, layout: VectorLayout, vector: Tensor) -> None:
        self._follow(None)
        self._tasks.put(partial(self._repeat, layout, None, Stretch(vector)))
        if self._block.share[0] == 0:
            self._tasks.put(partial(self._read_counts, vector[layout.counts_span]))

    def sum_deltas(
        self,
        layout: VectorLayout,
        deltas: Deltas,
        target: Stretch,
        compression: Compression,
        residual: Stretch | None,
        seed: int,
    ) -> None:
        """Sums this worker's share of the whole vector. Only the parameters' deltas are compressed."""
        self._follow(None)
        if compression == "none":
            self._tasks.put(partial(self._sum_span, layout, layout.whole, deltas.share, target))
        else:
            self._tasks.put(
                partial(self._sum_compressed, layout, deltas, target, compression, residual, seed)
            )

    def on_each_lane(self, task: Callable[[Transport, Fraction, Fraction], None]) -> None:
        """The task gets the lane's transport, and where the lane begins and ends in a vector."""

        def on_all() -> None:
            for lane in self._lanes:
                task(self._transports[lane], *self._ends(lane))

        self._follow(None)
        self._tasks.put(on_all)

    def sum_fragment(
        self, task: Callable[[Transport, Fraction, Fraction], None], then: Callable[[], None]
    ) -> None:
        """Like `on_each_lane`, but timed by itself, and followed by a call once the device has the result."""

        def finish() -> None:
            self._stream.drain()
            self._fragments_s.append((self._busy_s, self._take_cpu_s()))
            self._busy_s = 0
            then()

        self.on_each_lane(task)
        self._tasks.put(finish)

    def announce(self, round: int, tell: Callable[[Exchanged], None]) -> None:
        """Tells when the sums that have been queued are here."""

        def task() -> None:
            transports = self._transports.values()
            sent_bytes = sum(transport.sent_bytes for transport in transports)
            whole = [(0.0, self._take_cpu_s())]
            on_link_s, on_cpu_s = zip(*self._fragments_s or whole, strict=True)
            fragment_s, cpu_s = median(on_link_s), min(on_cpu_s)  # The first few pay for fresh pages.
            tell(Exchanged(self.membership.number, round, self._busy_s, sent_bytes, fragment_s, cpu_s))
            self._busy_s, self._fragments_s = 0, []
            for transport in transports:
                transport.sent_bytes = 0

        self._tasks.put(self._stream.drain)
        self._tasks.put(task)

    def abandon(self) -> None:
        """From its return on, the vectors that this thread was given are the caller's again."""
        with self._writing:
            self._abandoned = True
        self._coordinator.addresses.retire_before(self.membership.number + 1)
        self._tasks.put(None)
        if self.membership.transport == "nccl":
            # Until it is aborted, its kernel can hold up any other communicator on this GPU.
            self._thread.join(_ABORT_S)
            if self._thread.is_alive():
                self._coordinator.send(NodeUnfit(f"NCCL could not be aborted within {_ABORT_S:g} s"))
                raise SystemExit(EXIT_CUT_OFF)
        self._stream.hand_back()

    def _follow(self, pending: Pending) -> None:
        """Has later tasks wait for the work that this thread has begun, which is none of the link's time."""
        mark = self._stream.mark()

        def task() -> None:
            started = time.monotonic()
            self._stream.follow(mark, pending)
            self._busy_s -= time.monotonic() - started

        self._tasks.put(task)

    def _ends(self, lane: Lane) -> tuple[Fraction, Fraction]:
        return (Fraction(0), Fraction(1)) if self._block.sharded else (lane.start, lane.stop)

    # On the thread.

    def _work(self, begun: object) -> None:
        """The transports live and die on this thread, because letting go of one can block."""
        try:
            with self._stream.current():
                if self.membership.transport == "nccl":
                    self._stream.follow(begun, None)  # Connecting too must wait for the block's collectives.
                for lane in self._lanes:
                    self._transports[lane] = connect(
                        self._coordinator, self.membership, lane, self._rank, self._block.device
                    )
                while task := self._tasks.get():
                    started = time.monotonic()
                    task()
                    self._busy_s += time.monotonic() - started
        except Abandoned:
            pass
        except Exception as error:  # Without an answer the job would wait for this block for ever.
            lasting = isinstance(error, NcclUnusable)
            self._coordinator.send(TransportFailed(self.membership.number, str(error)[:300], lasting))
        finally:
            for transport in self._transports.values():
                transport.close()

    def _take_cpu_s(self) -> float:
        earlier, self._cpu_s = self._cpu_s, time.thread_time()
        return self._cpu_s - earlier

    def _read_counts(self, counts: Tensor) -> None:
        self.counts = counts.to("cpu", copy=True)

    def _repeat(self, layout: VectorLayout, given: dict[int, Stretch] | None, target: Stretch | None) -> None:
        for _, span in layout.buckets:
            for part, transport in self._pieces_of(layout, span):
                values = Stretch.on_host(part, layout.dtype).values.zero_()
                if given:
                    values.copy_(given[span.start].at(part))
                transport.all_reduce(values)
                if target:
                    self._write(target, part, values)

    def _sum_span(
        self, layout: VectorLayout, span: slice, source: Stretch, target: Stretch, kept: Stretch | None = None
    ) -> None:
        for part, transport in self._pieces_of(layout, span):
            self._sum(layout, part, source, target, transport, kept)

    def _pieces_of(self, layout: VectorLayout, span: slice) -> list[tuple[slice, Transport]]:
        """This worker's pieces of the span. They are remembered, because each step asks for the same."""
        if layout is not self._pieces_for:
            self._pieces_for, self._pieces = layout, {}
        if (key := (span.start, span.stop)) not in self._pieces:
            self._pieces[key] = [
                (piece.span, self._transports[lane])
                for lane in self._lanes
                for piece in layout.pieces(layout.cut(span, *self._ends(lane)))
            ]
        return self._pieces[key]

    def _sum(
        self,
        layout: VectorLayout,
        span: slice,
        source: Stretch,
        target: Stretch,
        transport: Transport,
        kept: Stretch | None = None,
    ) -> None:
        for precision, runs in layout.by_precision(span).items():
            in_kept = kept if precision == layout.dtype and len(runs) == 1 else None
            if in_place := in_kept and in_kept.values is source.values:
                values = source.at(runs[0])
            elif in_kept:
                values = in_kept.at(runs[0]).copy_(source.at(runs[0]))
            else:
                values = self._copy_of([source.at(run) for run in runs])
            if self._rank and layout.has_buffers and not runs[0].start:
                values[layout.integers_span].zero_()  # Integer buffers are copied from the first block.
            if precision == layout.dtype:
                transport.all_reduce(values)
            else:
                values = sum_in_16_bits(values.to(self._block.device), precision, transport)
            if in_place:
                continue
            parts = values.split_with_sizes([run.stop - run.start for run in runs])
            for run, part in zip(runs, parts, strict=True):
                if kept and not in_kept:
                    kept.at(run).copy_(part)
                self._write(target, run, part)

    def _copy_of(self, parts: list[Tensor]) -> Tensor:
        """Host memory is reused from piece to piece, because fresh pages cost several times the copy."""
        if not parts[0].is_cpu:
            return torch.cat(parts)
        size = sum(map(len, parts))
        if len(self._staging) < size or self._staging.dtype != parts[0].dtype:
            self._staging = parts[0].new_empty(size)
        return torch.cat(parts, out=self._staging[:size])

    def _sum_compressed(
        self,
        layout: VectorLayout,
        deltas: Deltas,
        target: Stretch,
        compression: Compression,
        residual: Stretch | None,
        seed: int,
    ) -> None:
        self.residual = None
        for lane in self._lanes:
            transport, span = self._transports[lane], layout.cut(layout.whole, *self._ends(lane))
            if not span.start:
                self._sum(layout, layout.head, deltas.share, target, transport)
            samples = None
            for piece in layout.pieces(layout.past_head(span)):
                compressor = self._compressor_for(layout, compression, piece)
                # Blocks must round differently, and so must pieces.
                compressor.random.manual_seed(seed + self._rank + len(self._ranks) * piece.span.start)
                values = deltas.share.at(piece.span).to(self._block.device)
                if not compressor.feedback:
                    self._write(target, piece.span, compressor.sum(values, transport)[0])
                    continue
                # Taken as a share of the mean, a residual is worth as much in a short round as in a long one.
                if samples is None:
                    transport.all_reduce(samples := deltas.samples.clone())
                values = values / samples
                if residual:
                    values += residual.at(piece.span).to(values.device)
                mean, sent = compressor.sum(values, transport)
                self._next_residual(layout).at(piece.span).copy_(values.sub_(sent))
                self._write(target, piece.span, mean.mul_(samples))

    def _next_residual(self, layout: VectorLayout) -> Stretch:
        """It is kept on the host, since a device has less memory to spare."""
        if self.residual is None:
            span = layout.past_head(layout.cut(layout.whole, *self._block.share))
            self.residual = Stretch.on_host(span, layout.dtype)
        return self.residual

    def _compressor_for(self, layout: VectorLayout, compression: Compression, piece: Piece) -> Compressor:
        if (layout, compression) != self._compressors_for:
            self._compressors_for, self._compressors = (layout, compression), {}
        if piece.span.start not in self._compressors:
            sync = self._coordinator.welcome.sync
            self._compressors[piece.span.start] = compressor_for(
                compression, sync, piece.shapes, self._block.device
            )
        return self._compressors[piece.span.start]

    def _write(self, target: Stretch, span: slice, values: Tensor) -> None:
        with self._writing:
            if self._abandoned:
                raise Abandoned
            target.at(span).copy_(values, non_blocking=True)
