"""In a stint a worker keeps its share of the last step's sum, which a block that fell behind may lack."""

from shoal.trainers.sync.block_group import BlockGroup
from shoal.trainers.sync.layout import VectorLayout
from shoal.trainers.sync.transport_thread import Shares, Stretch


class KeptSums:
    """The link sums in host memory anyway. Two such places take turns, so keeping a sum costs no copy."""

    def __init__(self, block: BlockGroup) -> None:
        self._block = block
        self.wanted = False
        self.last: Shares | None = None
        self._next: Shares | None = None

    def place_for(self, layout: VectorLayout, bucket: slice) -> Stretch | None:
        """Where this worker's share of the present step's bucket is to be summed."""
        if not self.wanted:
            return None
        if self._next is None or self._next.layout is not layout:
            block, self._next = self._block, Shares(layout, {})
            for _, span in layout.buckets:
                own = layout.cut(span, *block.share)
                pinned = block.device.type == "cuda"
                self._next.of_bucket[span.start] = Stretch.on_host(own, layout.dtype, pinned=pinned)
        return self._next.of_bucket[bucket.start]

    def note_commit(self) -> None:
        self.last, self._next = self._next, self.last

    def abandon_next(self) -> None:
        """A collective that was left waiting may yet write there."""
        self._next = None

    def clear(self) -> None:
        self.last = self._next = None
