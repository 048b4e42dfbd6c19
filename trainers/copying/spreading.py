"""Gives the workers of an unsharded block the state of its first, through the block's own group."""

import torch
from torch import Tensor

from shoal.trainers.copying.landing import Landing
from shoal.trainers.copying.outline import CutState, Outline
from shoal.trainers.copying.pieces import Pieces
from shoal.trainers.state.encoding import Tree
from shoal.trainers.state.worker_state import WorkerState
from shoal.trainers.sync.block_group import BlockGroup


def spread(block: BlockGroup, state: WorkerState, parts: list[str] | None = None) -> Tree | None:
    """Returns the first worker's state, or these parts of it, on the workers that are to load it."""
    if block.replicas == 1:
        return None
    if block.rank:
        return take(block, state).tree
    own = CutState(state.capture(only=parts))
    give(block, own.with_checksums(), own.pieces)
    return None


def give(block: BlockGroup, outline: Outline, pieces: Pieces) -> None:
    """On the first worker, while the others call `take`. It sends only the pieces that one of them misses."""
    broadcast_bytes(block, outline.to_bytes())
    offered = outline.offered
    for piece, missed in zip(offered, _for_any(block, [False] * len(offered)), strict=True):
        if missed:
            block.broadcast(pieces[piece].to(block.device))


def take(block: BlockGroup, state: WorkerState) -> Landing:
    landing = Landing(Outline.from_bytes(broadcast_bytes(block, None)), state)
    offered, own = landing.outline.offered, set(landing.missing)
    for piece, missed in zip(offered, _for_any(block, [piece in own for piece in offered]), strict=True):
        if missed:
            space = landing.pieces[piece]
            direct = piece in own and space.device.type == block.device.type
            block.broadcast(arrived := space if direct else torch.empty_like(space, device=block.device))
            if piece in own:
                space.copy_(arrived)
    return landing


def on_any_worker(block: BlockGroup, own: bool) -> bool:
    """Lets a block's workers, sharded or not, go the same way."""
    return _for_any(block, [own])[0] if block.size > 1 else own


def broadcast_bytes(block: BlockGroup, content: Tensor | None) -> Tensor:
    """For what is small, since all of it is on the device at once."""
    size = torch.tensor([0 if content is None else len(content)], device=block.device)
    block.broadcast(size)
    if content is None:
        content = torch.empty(int(size.item()), dtype=torch.uint8, device=block.device)
    block.broadcast(content := content.to(block.device))
    return content.cpu()


def _for_any(block: BlockGroup, flags: list[bool]) -> list[bool]:
    counts = torch.tensor([*flags, False], dtype=torch.int32, device=block.device)  # It is never empty.
    block.wait(block.start_sum(counts))
    return [bool(count) for count in counts.tolist()[:-1]]
