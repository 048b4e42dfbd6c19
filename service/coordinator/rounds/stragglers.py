"""Finds the blocks that are slower than the rest, and gives them fewer of a round's steps."""

from collections import Counter, defaultdict

from shoal.protocol.messages import RoundPlan
from shoal.service.coordinator.block import BlockHandle
from shoal.service.coordinator.rounds.discipline import Round

_EVIDENCE_S = 1.0
_CLEARLY_SLOWER = 0.8


class Stragglers:
    def __init__(self) -> None:
        self.speeds: dict[str, float] = {}
        """The speed of each slow block, as a share of the fastest block's."""
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._steps: Counter[str] = Counter()

    def note_commit(self, round: Round) -> None:
        slowest: dict[str, tuple[float, int]] = {}
        for lease in round.leases:
            if lease.work and lease.steps:
                own = (lease.work.compute_s, lease.steps)
                slowest[lease.block] = max(own, slowest.get(lease.block, own))
        for block, (seconds, steps) in slowest.items():
            self._seconds[block] += seconds
            self._steps[block] += steps
        if max(self._seconds.values(), default=0) < _EVIDENCE_S:
            return
        step_s = {block: seconds / self._steps[block] for block, seconds in self._seconds.items()}
        fastest = min(step_s.values())
        self.speeds = {block: fastest / s for block, s in step_s.items() if fastest < _CLEARLY_SLOWER * s}
        self._seconds.clear()
        self._steps.clear()


def participants(plan: RoundPlan, step: int, blocks: list[BlockHandle]) -> list[BlockHandle]:
    """The blocks that train in a step. A slow block's steps are spread evenly, from the first on."""
    speeds = [plan.speeds.get(block.name, 1) for block in blocks]
    fastest = max(speeds)
    counts = [max(1, round(plan.steps * speed / fastest)) if fastest else plan.steps for speed in speeds]
    return [block for block, own in zip(blocks, counts, strict=True) if step * own % plan.steps < own]
