"""Scores the parts that the coordinator deals this worker, and exchanges the results with the others."""

import base64
import io
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shoal.protocol import messages as m
from shoal.protocol.progress import Span
from shoal.trainers.coordinator_client import CoordinatorClient
from shoal.trainers.sharding.replica import Replica
from shoal.trainers.state.encoding import Tree, as_it_is, decode, encode, from_bytes, noting_devices, to_bytes

_MORE_THAN_WORKERS = 1 << 20


def share(
    coordinator: CoordinatorClient, replica: Replica, request: m.Evaluate, score: Callable[[range], Tree]
) -> list[Tree]:
    """Returns all replicas' results in the data set's order, or none if no other replica takes part."""

    def ask(message: m.Evaluate | m.Scored) -> m.Order | None:
        if replica.is_first:
            coordinator.send(message)
        return replica.gather(coordinator.next_order() if replica.is_first else None)[0]

    unsent: Iterator[m.ResultPiece] = iter(())
    arriving: dict[Span, io.BytesIO] = {}
    results: dict[Span, Tree] = {}
    order = ask(request)
    while True:
        assert isinstance(order, m.Score | m.Evaluated)
        for piece in order.pieces:
            if piece.offset == 0:  # This also drops what a lost worker had sent for the same parts.
                arriving[piece.span] = io.BytesIO()
            arriving[piece.span].write(base64.b64decode(piece.base64))
            if piece.last:
                results[piece.span] = from_bytes(arriving.pop(piece.span).getvalue())
        if isinstance(order, m.Evaluated):
            return [results[span] for span in sorted(results)]
        if order.span:
            unsent = _pieces(order.span, to_bytes(score(range(*order.span))).numpy().data, order.piece_bytes)
        order = ask(m.Scored(next(unsent, None)))


def gather(
    coordinator: CoordinatorClient, replica: Replica, key: str, value: Any, device: torch.device
) -> list[Any]:
    """Each replica's value, which it gives as the result of whatever parts it is dealt."""
    own = {"worker": uuid.uuid4().hex, "value": encode(value, key, noting_devices(as_it_is))}
    results = share(coordinator, replica, m.Evaluate(key, _MORE_THAN_WORKERS), lambda _: own)
    # A worker answers twice if it is dealt a lost worker's parts.
    by_worker = {result["worker"]: result["value"] for result in results}
    return [decode(one, device) for one in by_worker.values()] or [value]


def _pieces(span: Span, content: memoryview, size: int) -> Iterator[m.ResultPiece]:
    for offset in range(0, len(content), size):
        text = base64.b64encode(content[offset : offset + size]).decode()
        yield m.ResultPiece(span, offset, text, last=offset + size >= len(content))
