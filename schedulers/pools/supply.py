"""What has been seen of a pool: how often it loses nodes, and whether it delivers them."""

from dataclasses import dataclass, replace
from typing import Self

from shoal.schedulers.snapshot import Pool

HOUR_S = 3600
PATIENCE_S = 600
"""How long a pool has to deliver a node. If it does not, it is sold out for as long again."""
HALF_LIFE_S = 24 * HOUR_S
"""Markets change, and a pool that is no longer bought from has to get another chance."""
PRIOR_NODE_HOURS = 10.0
PRIOR_SPOT_RATE = 0.05
"""A pool starts as if it had been watched for that many node-hours: a spot pool at this rate, others at 0."""


@dataclass(frozen=True)
class Supply:
    """One pool's record. The service stores it, so a new field needs a default."""

    pool: str
    measured_at_s: float
    node_hours: float = 0.0
    preemptions: float = 0.0  # Both totals halve every HALF_LIFE_S.
    waiting_since_s: float | None = None  # Since when it has been asked for nodes, and has delivered none.
    sold_out_until_s: float = 0.0

    def measured(self, now_s: float, nodes: int, lost: int) -> Self:
        """Adds the time since the last measurement, in which the pool had `nodes` and lost `lost` of them."""
        elapsed_s = max(0.0, now_s - self.measured_at_s)
        kept = 0.5 ** (elapsed_s / HALF_LIFE_S)
        return replace(
            self,
            measured_at_s=now_s,
            node_hours=kept * self.node_hours + nodes * elapsed_s / HOUR_S,
            preemptions=kept * self.preemptions + lost,
        )

    def awaited(self, now_s: float, *, asked: bool, delivered: bool) -> Self:
        """Follows the wait for a node. A pool that is still asked when it is overdue stays sold out."""
        if delivered:
            return replace(self, waiting_since_s=now_s if asked else None, sold_out_until_s=0.0)
        if not asked:
            return replace(self, waiting_since_s=None)
        if self.waiting_since_s is None:
            return replace(self, waiting_since_s=now_s)
        if now_s - self.waiting_since_s >= PATIENCE_S:
            return replace(self, waiting_since_s=now_s, sold_out_until_s=now_s + PATIENCE_S)
        return self

    def applied_to(self, pool: Pool, now_s: float) -> Pool:
        """The pool as a policy should see it."""
        prior = PRIOR_NODE_HOURS * PRIOR_SPOT_RATE * pool.spot
        rate = (self.preemptions + prior) / (self.node_hours + PRIOR_NODE_HOURS)
        return replace(pool, preemption_rate=rate, sold_out=now_s < self.sold_out_until_s)
