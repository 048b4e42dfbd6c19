"""What a late block has trained on since its last commit, and what that is still worth."""

from dataclasses import dataclass, field

from shoal.protocol.ledger import Ledger
from shoal.protocol.progress import Span
from shoal.service.coordinator.rounds.discipline import SampleLease


@dataclass
class LateWork:
    position: int
    """Where the first round that the block missed began."""
    leases: list[SampleLease] = field(default_factory=list)
    age: int = 0
    """How many commits the block has missed."""
    dropped: bool = False
    merging: bool = False
    """Whether the block takes part in the open round, whose commit will end its lateness."""

    @property
    def spans(self) -> list[Span]:
        return [span for lease in self.leases for span in lease.spans]

    @property
    def trained(self) -> bool:
        return all(lease.answered for lease in self.leases)

    @property
    def weight(self) -> float:
        """What each of its samples counts in the mean. The formula is FedBuff's."""
        return 0 if self.dropped else (1 + self.age) ** -0.5

    def drop(self, ledger: Ledger) -> None:
        ledger.give_back(self.spans)
        self.dropped = True
        for lease in self.leases:
            lease.spans = []
