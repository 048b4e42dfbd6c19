"""Lets the members out of their loops when training is over, and says why it ended."""

from shoal.protocol.messages import Finish
from shoal.protocol.progress import BatchOrder
from shoal.service.coordinator.block import BlockHandle
from shoal.service.coordinator.state import TrainingState


class LoopExit:
    """Workers that are already exiting go first.

    A script that gives up with an error looks, from inside, like one that broke out of its loop. So the
    others run the code after the loop only once those have exited with status 0.
    """

    def __init__(self, members: list[BlockHandle], finish: Finish, conclusion: str) -> None:
        self.leader = members[0]
        self.conclusion = conclusion
        self._finish = finish
        workers = [(block, rank, worker) for block in members for rank, worker in block.workers.items()]
        self._exiting = [(block, rank) for block, rank, worker in workers if worker.exiting]
        self._withheld = [worker for _, _, worker in workers if not worker.exiting]
        for block, rank in self._exiting:
            block.workers[rank].send(finish)

    def advance(self) -> None:
        supervisors = [block.supervisors[rank] for block, rank in self._exiting]
        if not all(supervisor.clean for supervisor in supervisors):
            self.abandon()
        elif all(supervisor.exit for supervisor in supervisors):
            while self._withheld:
                self._withheld.pop().send(self._finish)

    def completed_by(self, block: BlockHandle) -> bool:
        """Whether this block ran the code after the loop as the leader, and did not take the lead later."""
        if block is not self.leader or block.ending() != "finished":
            return False
        return block.workers[0].exiting is None or block.workers[0].exiting.led

    def abandon(self) -> None:
        while self._withheld:
            self._withheld.pop().hang_up()


def conclusion(state: TrainingState, stop_reason: str | None, *, saved: bool) -> str:
    ledger, skipped = state.ledger, state.verdicts.skipped_samples
    known = ledger.budget.samples and not isinstance(ledger.budget.order, BatchOrder)
    share = f"{ledger.samples:,} of {ledger.total:,} samples" if known else f"{ledger.samples:,} samples"
    if not ledger.done:
        sentences = [f"Stopped early: {stop_reason}.", f"It trained on {share}."]
    elif ledger.left_batches_out:
        sentences = [f"The script finished its epochs. It left batches out, and trained on {share}."]
    else:
        sentences = [f"The script finished. It spent its budget of {ledger.total:,} samples."]
    if ledger.raw_samples > ledger.samples:
        sentences.append(f"Those are effective samples, which took {ledger.raw_samples:,} at larger batches.")
    if skipped:
        sentences.append(f"Steps with {skipped:,} samples were skipped, for gradients that were not finite.")
    if not saved:
        sentences.append("Its last checkpoint could not be saved.")
    return " ".join(sentences)
