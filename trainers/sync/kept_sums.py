"""In a stint a worker keeps its share of the last step's sum, which a block that fell behind may lack."""

from shoal.trainers.sync.averaging import Averager
from shoal.trainers.sync.block_group import BlockGroup
from shoal.trainers.sync.transport_thread import Shares, Stretch


class KeptSums:
    """The link sums in host memory anyway. Two such places take turns, so keeping a sum costs no copy.

    On a CPU the places are two whole vectors, so that the link has nothing to copy either.
    """

    def __init__(self, block: BlockGroup, averager: Averager) -> None:
        self._block, self._averager = block, averager
        self.wanted = False
        self.last: Shares | None = None
        self._next: Shares | None = None

    def place_for(self, bucket: slice) -> Stretch | None:
        """Where this worker's share of the present step's bucket is to be summed."""
        if not self.wanted:
            return None
        layout = self._averager.layout
        if self._next is None or self._next.layout is not layout:
            self._next = Shares(layout, {span.start: self._new_place(span) for _, span in layout.buckets})
        return self._next.of_bucket[bucket.start]

    def _new_place(self, bucket: slice) -> Stretch:
        layout, vector = self._averager.layout, self._averager.vector
        if vector.is_cpu:
            return Stretch(vector)
        return Stretch.on_host(layout.cut(bucket, *self._block.share), layout.dtype, pinned=vector.is_cuda)

    def note_commit(self) -> None:
        self.last, spare = self._next, self.last
        self._turn_to(spare if spare and spare.layout is self._averager.layout else None)

    def abandon_next(self) -> None:
        """A collective that was left waiting may yet write there."""
        self._turn_to(None)

    def _turn_to(self, place: Shares | None) -> None:
        self._next = place
        if self._averager.vector.is_cpu:
            self._averager.use_vector(place.of_bucket[0].values if place else None)

    def clear(self) -> None:
        self.last = self._next = None
