"""The ledger of samples: which are committed, which are leased, and which are still to be dealt.

It has a form for each kind of data. The worker's half of each is in `trainers/data/source.py`.
"""

from shoal.protocol.ledger.base import Ledger
from shoal.protocol.ledger.batches import BatchLedger
from shoal.protocol.ledger.effective import EffectiveLedger, effective_ledger
from shoal.protocol.ledger.indexed import IndexedLedger
from shoal.protocol.ledger.shards import ShardLedger
from shoal.protocol.ledger.sites import SiteLedger
from shoal.protocol.progress import BatchOrder, Budget, Progress, ShardOrder, SiteOrder

__all__ = ["EffectiveLedger", "Ledger", "SiteLedger", "ledger_for"]


def ledger_for(budget: Budget, progress: Progress | None = None) -> Ledger:
    if progress and progress.effective:
        return effective_ledger(budget, progress)
    match budget.order:
        case ShardOrder() as order:
            return ShardLedger(budget, progress, order)
        case BatchOrder() as order:
            return BatchLedger(budget, progress, order)
        case SiteOrder() as order:
            return SiteLedger(budget, progress, order)
    return IndexedLedger(budget, progress)
