"""Passes each request to look inside a job on to its supervisors once, and sees that each is answered."""

from collections.abc import Iterable, Mapping

from shoal.service.coordinator.block import BlockHandle, SupervisorHandle, WorkerId
from shoal.service.coordinator.control import Inspection, WorkerAnswer
from shoal.service.coordinator.outbox import Outbox
from shoal.service.coordinator.supervision import Answered, EndInspection

_GONE = "The worker has ended."
_NOT_STARTED = "The worker has not started yet."


class Inspections:
    """A request belongs to one attempt, so no later coordinator needs to know which have been seen."""

    def __init__(self, blocks: Mapping[str, BlockHandle], outbox: Outbox) -> None:
        self._blocks = blocks
        self._outbox = outbox
        self._seen: set[int] = set()
        self._awaited: dict[tuple[int, WorkerId], SupervisorHandle] = {}

    def follow(self, requests: Iterable[Inspection]) -> None:
        """Takes the requests of a poll, most of which repeat those of the last."""
        for request in requests:
            for worker in request.workers:
                if request.order.id not in self._seen:
                    self._begin(request, worker)
                elif request.stop and (supervisor := self._awaited.get((request.order.id, worker))):
                    supervisor.send(EndInspection(request.order.id))
            self._seen.add(request.order.id)
        for (inspection, worker), supervisor in list(self._awaited.items()):
            if supervisor.over:
                self.note_answer(*worker, Answered(inspection, last=True, problem=_GONE))

    def note_answer(self, block: str, rank: int, answered: Answered) -> None:
        if (key := (answered.inspection, (block, rank))) in self._awaited:
            self._outbox.add(WorkerAnswer(self._outbox.clock(), block, rank, answered))
            if answered.last:
                del self._awaited[key]

    def _begin(self, request: Inspection, worker: WorkerId) -> None:
        name, rank = worker
        supervisor = self._blocks[name].supervisors.get(rank) if name in self._blocks else None
        if supervisor and not request.stop:
            self._awaited[request.order.id, worker] = supervisor
            supervisor.send(request.order)
            return
        problem = "The request ended before it reached the worker." if supervisor else _NOT_STARTED
        refusal = Answered(request.order.id, last=True, problem=problem)
        self._outbox.add(WorkerAnswer(self._outbox.clock(), name, rank, refusal))
