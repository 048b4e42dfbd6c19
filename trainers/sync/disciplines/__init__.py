"""The worker's half of each discipline: what it does within a round, and what a commit applies.

The coordinator's half, in `service/coordinator/rounds/discipline.py`, chooses each round's discipline.
"""

from shoal.protocol import messages as m
from shoal.trainers.sync.disciplines.exact import ExactSync
from shoal.trainers.sync.disciplines.fragmented import FragmentedSync
from shoal.trainers.sync.disciplines.late import LateSync
from shoal.trainers.sync.disciplines.local_sgd import LocalSgdSync
from shoal.trainers.sync.disciplines.overlapped import OverlappedSync
from shoal.trainers.sync.disciplines.strategy import SyncStrategy

STRATEGIES: dict[m.Discipline, type[SyncStrategy]] = {
    "exact": ExactSync,
    "local_sgd": LocalSgdSync,
    "overlapped": OverlappedSync,
    "fragmented": FragmentedSync,
    "late": LateSync,
}
