"""What happens when a block dies. However the coordinator notices it, `BlockFailures.lose` is called."""

from dataclasses import dataclass

from shoal.protocol.messages import TransportFailed
from shoal.protocol.worker_settings import GPU_UNUSABLE
from shoal.service.coordinator.block import BlockHandle, describe_exit
from shoal.service.coordinator.control import HardwareFault
from shoal.service.coordinator.hardware import fallback_in, symptom_in
from shoal.service.coordinator.outbox import Clock
from shoal.service.coordinator.overdue import OverdueBlocks
from shoal.service.coordinator.supervision import Exited
from shoal.service.coordinator.training import TrainingController

_TRANSPORT_TRIES = 3


@dataclass
class BlockFailures:
    clock: Clock
    silence_s: float
    has_gpus: bool
    overdue: OverdueBlocks
    training: TrainingController | None = None
    """None until a worker has built its `Loop`."""
    _transport_failures: tuple[int, int] = (0, 0)
    """The round that they happened in, and how many there were."""

    def lose(self, block: BlockHandle, reason: str, *, external_fault: bool = True) -> None:
        """Every loss comes here. Without an external fault, the block's exit codes may yet fail the job.

        The survivors get a new membership and the block's samples, and its processes are cut off.
        """
        training = self.training
        if training and block.out is None:
            training.remove(block)
        block.break_off(reason, self.clock(), external_fault=external_fault)
        # A block whose script missed a step must not lead, or all workers would copy its stale state.
        if training and (members := training.rounds.members) and members[0].name in training.state.behind:
            self.lose(members[0], "it had no samples in a step, and so could not take the lead")
        if training and (late := list(training.rounds.late)) and len(late) == len(training.rounds.members):
            self.lose(late[0], "the blocks that held the latest weights were lost while it was late")

    def lose_to_hardware(self, block: BlockHandle, rank: int | None, reason: str) -> None:
        if block.out is None:
            block.found_fault = HardwareFault(rank, reason, f"Block {block.name}: {reason}")
            self.lose(block, reason)

    def command_printed(self, block: BlockHandle, rank: int, lines: list[str]) -> None:
        if not (supervisor := block.supervisors[rank]).over:
            supervisor.printed.extend(lines)
        if self.has_gpus and (why := fallback_in(lines)):
            self.lose_to_hardware(block, rank, f"worker {rank}: {GPU_UNUSABLE}: {why}")

    def check_progress(self, elapsed_s: float) -> None:
        if training := self.training:
            for name, still_s in self.overdue.after(elapsed_s, training.rounds).items():
                reason = f"it has not moved for {still_s:.0f} s, in a round that other blocks have finished"
                # A worker that is stuck while it holds Python's lock cannot say so itself.
                training.events.add("hang", f"Block {name}: {reason}")
                self.lose_to_hardware(training.blocks[name], None, reason)

    def command_exited(self, block: BlockHandle, rank: int, exit: Exited) -> None:
        block.note_exit(rank, exit)
        if self.training and block.supervisors[rank].started_at is None:
            # The requirements have installed on another node, so this one or the package index is at fault.
            self.lose(block, "the requirements could not be installed on its node")
        if block.out is None and (exit.code != 0 or block.ready):
            self.lose(block, describe_exit(rank, exit), external_fault=False)

    def check_heartbeats(self, block: BlockHandle, deaf_s: float) -> None:
        """`deaf_s` is how long this process was held up and heard nobody, which must not count as silence."""
        now = self.clock()
        for rank, supervisor in block.supervisors.items():
            supervisor.heard_at = min(supervisor.heard_at + deaf_s, now)
            if not supervisor.over and (silent_s := now - supervisor.heard_at) > self.silence_s:
                supervisor.over = True
                self.lose(block, f"worker {rank} was silent for {silent_s:.1f} s")
                supervisor.hang_up()  # Should it wake, it must not store its outputs over newer ones.

    def transport_failed(
        self, training: TrainingController, block: BlockHandle, rank: int, failure: TransportFailed
    ) -> None:
        """The blocks try again. If that keeps failing in one round, the youngest is given up."""
        error = failure.error
        symptom = symptom_in(error.splitlines(), has_gpus=self.has_gpus)
        # Its link has failed because its own GPU has. NCCL may say the same of another block's.
        if symptom and symptom.of == "device" and "nccl" not in error.lower():
            self.lose_to_hardware(block, rank, f"worker {rank}: {symptom.line}")
            return
        rounds = training.rounds
        # Timing out on a peer that is still computing is no sign of a broken link.
        all_trained = all(round.trained for round in rounds.open)
        if rounds.transport.name == "nccl":  # No block is given up until Gloo has failed too.
            notice = rounds.transport.note_failure(
                failure, rounds.linked, rounds.dealt, all_trained=all_trained
            )
            if notice:
                training.events.add("warning", notice)
        elif all_trained:
            round, failures = self._transport_failures
            self._transport_failures = (rounds.dealt, failures + 1 if round == rounds.dealt else 1)
        if self._transport_failures == (rounds.dealt, _TRANSPORT_TRIES):
            self._transport_failures = (0, 0)
            youngest = training.blocks[list(rounds.membership.blocks)[-1]]
            self.lose(youngest, f"the blocks cannot reach each other: {error}")
        else:
            training.retry_under_new_membership()
