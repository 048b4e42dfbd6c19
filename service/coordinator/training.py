"""The phases of the round protocol: how each begins, what it waits for, and how it ends."""

import math
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from shoal.protocol import divergence
from shoal.protocol import messages as m
from shoal.protocol.lanes import lanes_of
from shoal.protocol.ledger import SiteLedger
from shoal.protocol.progress import Budget
from shoal.service.coordinator import control
from shoal.service.coordinator.block import BlockHandle
from shoal.service.coordinator.boundary import spec_warnings
from shoal.service.coordinator.boundary.barrier import SettleBarrier
from shoal.service.coordinator.boundary.best_weights import HeldWeights
from shoal.service.coordinator.boundary.copying import StateCopying
from shoal.service.coordinator.boundary.evaluation import SharedEvaluations
from shoal.service.coordinator.boundary.finishing import LoopExit, conclusion
from shoal.service.coordinator.boundary.handover import LeaderHandover
from shoal.service.coordinator.boundary.saving import CheckpointSaver, Seal
from shoal.service.coordinator.boundary.waiting import WorkerWait
from shoal.service.coordinator.events import EventRecorder
from shoal.service.coordinator.metrics.rungs import RungWait
from shoal.service.coordinator.outbox import Outbox
from shoal.service.coordinator.rounds.check import CheckPlan
from shoal.service.coordinator.rounds.pacing import Pacing
from shoal.service.coordinator.rounds.scouting import Scouting
from shoal.service.coordinator.rounds.sites import SiteRound, SiteRounds, one_for_each_vacant_site, site_plan
from shoal.service.coordinator.rounds.staleness import Alarm, Staleness
from shoal.service.coordinator.rounds.stints import Stints
from shoal.service.coordinator.rounds.transaction import Rounds
from shoal.service.coordinator.state import TrainingState
from shoal.text import counted

_LAST_SAVE_S = 60.0
"""How long a finished job waits for storage that keeps failing."""


class Phase(Enum):
    """Every phase but the last returns to `BOUNDARY`, where the next is chosen."""

    BOUNDARY = auto()
    """Nothing is in flight. The members, if there are any, all hold the anchor."""
    RESTORING = auto()
    ROUNDS = auto()
    SETTLING = auto()
    CLOSING_EPOCH = auto()
    COPYING = auto()
    """The leader's state is going to newcomers, or to members that differ from it."""
    FINISHING = auto()


@dataclass
class _StateTransfer:
    """State that is on its way to blocks from storage. It is done when none is awaited."""

    since: float
    """When the job stopped training for it."""
    awaited: set[str] = field(default_factory=set)


class TrainingController:
    """The state machine of the round protocol. `decisions.py` chooses which phase it enters next."""

    def __init__(
        self,
        settings: control.AttemptSettings,
        budget: Budget,
        blocks: dict[str, BlockHandle],
        outbox: Outbox,
        seal: Seal,
        alarm: Alarm,
    ) -> None:
        self._settings = settings
        sync = settings.spec.sync.for_adam() if budget.adam else settings.spec.sync
        self._spec = spec = settings.spec.model_copy(update={"sync": sync})
        self.blocks = blocks
        self._outbox, self._clock = outbox, outbox.clock
        self.phase = Phase.BOUNDARY
        self.rounds = SiteRounds(sync) if spec.federated else Rounds(sync)
        self.state = TrainingState(budget, m.Restored(), spec.stop, outbox, self.rounds.late)
        self.position_known = settings.attempt == 1 and not settings.newest_checkpoint
        """A later attempt does not know how far the job had come until a block has looked at storage."""
        self.failure: str | None = None
        self.stints = Stints(self.rounds, outbox.clock)
        self._scouting = Scouting()
        self._scouted = False
        """Whether the next round has had to wait for scouting, which counts towards its time."""
        self.events = EventRecorder(outbox, lambda: self.state.ledger.samples)
        self.saver = CheckpointSaver(settings, outbox, self.events, seal)
        self.staleness = Staleness(self.rounds, self.events, outbox.clock, alarm)
        self.pacing = Pacing(spec, budget, outbox)
        self.rung_wait = RungWait(outbox.clock)
        self._handover = LeaderHandover(outbox.clock)
        self.check = CheckPlan(spec) if spec.check else None
        self.desired = control.DesiredState(spec.size.min)
        self._departed: list[BlockHandle] = []
        self.waiting = WorkerWait(self.rounds, self.pacing, self.events, outbox.clock, spec.federated)
        self.copying = StateCopying(self.rounds, self.events, outbox.clock)
        # What the present phase waits for.
        self._transfer = _StateTransfer(since=0)
        self._barrier = SettleBarrier([], "nothing")
        self._evaluations = SharedEvaluations([])
        self.finishing: LoopExit | None = None

    # What happened.

    def handle(self, block: BlockHandle, rank: int, message: m.FromWorker) -> None:
        state, who, membership = self.state, (block.name, rank), self.rounds.linked
        match message:
            case m.Trained():
                self.rounds.note_work(state.ledger, block, rank, message)
            case m.Stepped(steps, loss_sum, loss_weight):
                self.stints.note_stepped(state.ledger, steps)
                state.curves.note_losses(loss_sum, loss_weight, state.ledger.samples)
            case m.Scouted():
                self._scouting.note_answer(state.ledger, who, message)
            case m.Listed() if not state.note_listed(message):
                self.failure = self.failure or spec_warnings.orders_differ(message.pass_number)
            case m.Exchanged():
                self.rounds.note_exchange(block, rank, message)
            case m.Present():
                self.staleness.note_present(who, message)
            case m.Skipped() if block not in self.rounds.members:
                pass
            case m.Skipped() if not (block.sharded and rank):  # All of a replica's workers say the same.
                state.note_skipped(message.samples)
                self.events.skipped(message)
                self.failure = self.failure or divergence.after_skip(message.in_a_row, message.position)
            case m.Settled(digests, seconds, following):
                self.pacing.note_seconds({} if block.sharded and rank else seconds)
                self._barrier.arrive(who, digests, following)
                self._evaluations.leave(who)
            case m.Evaluate():
                self._evaluations.ask(who, message)
            case m.Scored():
                self._evaluations.note_scores(who, message)
            case m.Restored(refusal=str(refusal)):
                self.failure = self.failure or refusal
            case m.Restored() if self.phase is Phase.RESTORING:
                self._restored(block, message)
            case m.Listening():
                self.copying.note_listening(block, rank, message)
            case m.LaidOut() if not self.copying.following.note_laid_out(who, message):
                self.retry_under_new_membership()
            case m.StateTaken(copy):
                self.copying.note_taken(who, copy)
            case m.PeerAddress(membership.number):
                lane = lanes_of(membership)[message.lane]
                for name in membership.blocks.keys() - {block.name}:
                    self.blocks[name].workers[lane.carrier(membership.blocks[name])].send(message)
            case m.SkipEpoch():
                state.skipping_epoch = True
                self.rounds.cut_short()
            case m.Stop(exiting=True):
                block.workers[rank].exiting = message
                self.rounds.exiting.add(block)
            case m.Stop():
                state.stop("the script ended it")
            case m.Saved(diverged=True):
                self.failure = self.failure or message.error
            case m.Saved():
                self.saver.note_saved(message)
            case m.StorageTrouble(error):
                self.saver.note_trouble(error)
            case m.Warned(text):
                self.events.once("warning", text)

    def note_report(self, block: BlockHandle, report: m.Report) -> None:
        # Before it is a member, a worker has only its script's initial weights to report on.
        if block in self.rounds.members or block.out == "finishing":
            self.state.curves.note_report(block.name, report, block.site.size if block.site else 1)
        if report.weights_held and block in self.rounds.members:
            self.saver.best.note_held(HeldWeights(block, self.state.ledger.epoch, report))

    def remove(self, block: BlockHandle) -> None:
        """Goes on without a block, whether it has retired, finished or been lost."""
        member = block in self.rounds.members
        self.copying.forget(block)
        if self.phase is Phase.COPYING and member:
            self.copying.cancel()
            self.phase = Phase.BOUNDARY
        self._transfer.awaited.discard(block.name)
        if block in self.rounds.followers:
            self.retry_under_new_membership()
        if not member:
            return
        self.copying.following.drop()
        self.saver.forget(block)
        self._scouting.forget(block)
        self._barrier.remove(block)
        self._evaluations.leave(*((block.name, rank) for rank in range(block.size)))
        block.cost_s, block.cost_samples = None, self.rounds.remove(self.state.ledger, block)
        if not self.rounds.members:  # No commit will record what was reported in the latest stint.
            self.state.curves.flush(before=math.inf if self.stints.under_way else self.state.ledger.samples)
        self.stints.forget(block)
        if not self.stints.under_way:  # Or it is not yet known how far the job has come.
            self.state.curves.forget(block.name, after=self.state.ledger.samples)
        self._departed.append(block)
        if not self.rounds.members and self.phase is not Phase.FINISHING:
            self.phase = Phase.BOUNDARY
            self.waiting.note_no_members()

    def retry_under_new_membership(self) -> None:
        """Repeats whatever the blocks were doing together, under a new membership and without followers."""
        self.copying.following.drop()
        self.rounds.renumber()
        if self.rounds.open:
            self.rounds.exchange()

    def note_ended(self, block: BlockHandle) -> None:
        if block.ending() != "retired":
            self.saver.note_failure()
        if self.finishing:
            if not any(other.out == "finishing" and not other.ended for other in self.blocks.values()):
                self.state.curves.flush()
            if block is self.finishing.leader and not self.finishing.completed_by(block):
                # The code after the loop has to run again, from the last checkpoint.
                self.finishing.abandon()
                self.phase, self.finishing = Phase.BOUNDARY, None
                self.waiting.note_no_members()

    # Moving on.

    def end_phase_if_done(self) -> None:
        if taken := self.stints.take_over(self.state.ledger):
            self.pacing.note_stint(taken)
            for block in self._departed:
                self.state.curves.forget(block.name, after=self.state.ledger.samples)
        match self.phase:
            case Phase.ROUNDS if self.rounds.committable:
                self._commit()
            case Phase.SETTLING | Phase.CLOSING_EPOCH if self._barrier.passed:
                self._settled()
            case Phase.COPYING if self.copying.done:
                self.phase = Phase.BOUNDARY
                self.copying.finish(self.state, self._barrier.compared)
            case Phase.RESTORING if not self._transfer.awaited:
                self.phase = Phase.BOUNDARY

    def follow_up_departures(self) -> None:
        """Does what has to wait until other blocks have left their round, their loop or the job."""
        if not (self.rounds.open or self._scouting.waiting):
            self._charge_departures(0)
        if self.finishing:
            self.finishing.advance()
            self._handover.pass_to(self.finishing.leader)
        elif self.rounds.members:
            self._handover.pass_to(self.rounds.members[0])

    # Rounds.

    def next_plan(self) -> m.RoundPlan:
        ledger, rounds = self.state.ledger, self.rounds
        if isinstance(ledger, SiteLedger):
            return site_plan(ledger, check=bool(self.check))
        if self.check:
            return self.check.plan(ledger.budget, rounds.dealt, rounds.membership.workers)
        # A follower's vector is known to fit only at the end of a round, and its slices come one to a round.
        may_fragment = len(rounds.members) != 1 and not (rounds.followers or self.newcomers)
        return self.pacing.plan(ledger, self.desired.batch_size, may_fragment=may_fragment)

    def deal(self, *, in_stint: bool = False) -> None:
        """Deals the next round, or else sends the workers to scout for it. Either way their scripts run."""
        if warning := self.saver.best.warning_if_lost():
            self.events.once("warning", warning)
        ledger, workers = self.state.ledger, self.rounds.membership.replicas
        if isinstance(ledger, SiteLedger):
            workers = self.rounds.members[0].size  # Each site has batches of its own.
            for site in filter(None, (block.site for block in self.rounds.members)):
                ledger.enrol(site.name, site.size)
        plan = self.next_plan()
        if ledger.budget.batch_norm_1d and workers > 1 and plan.batch_size < 2 * workers:
            self.events.once("warning", spec_warnings.IDLE_WORKERS)
        if ledger.budget.grain > 1 and (runs := -(-plan.batch_size // ledger.budget.grain)) < workers:
            self.events.once("warning", spec_warnings.too_few_batches(runs))
        if self._scouting.waiting:
            return
        self.state.count_samples_at(plan.efficiency)
        ledger = self.state.ledger
        if self.phase is Phase.BOUNDARY and not self._scouted:
            self.pacing.note_boundary()
        self.state.between_epochs = False
        self.state.unsettle()
        # What a departure has cost shows in the round that follows it.
        stint = in_stint and plan.steps == 1 and not (self.check or self._departed)
        steps = self.pacing.steps_alike(ledger, self.stints.most_steps(ledger)) if stint else plan.steps
        had_more = ledger.has_more
        self._scouted = not self._scouting.ready(
            ledger, steps, plan.batch_size, self.rounds.present, self.rounds.membership
        )
        self.failure = self.failure or ledger.failure
        # An epoch that a larger budget has opened again may turn out to have no samples left.
        if not self._scouted and (ledger.has_more or not had_more):
            self.phase = Phase.ROUNDS
            if notice := self.rounds.choose_transport(plan):
                self.events.add("warning", notice)
            if not self.rounds.late:
                self.copying.following.send_slice(self.newcomers, exact=plan.steps == 1)
            plan = replace(plan, best_score=self.saver.best.score)
            if steps > plan.steps:
                watched = [goal.metric for goal in (self._spec.stop, self.desired.rung) if goal]
                self.stints.deal(ledger, plan, steps, self.pacing.warm_up_end(ledger), watched)
            else:
                self.rounds.deal(ledger, plan)

    def _commit(self) -> None:
        state = self.state
        if (round := self.rounds.commit(state.ledger)) is None:
            return
        if not state.ledger.budget.keeps_up_when_idle:
            state.behind |= round.blocks_left_behind(self.rounds.members[0].name)
        self.staleness.note_commit(round, state.ledger)
        for warning in round.warnings() if isinstance(round, SiteRound) else ():
            self.events.add("warning", warning)
        state.curves.note_commit(round, state.ledger.samples, state.epoch_over)
        self._charge_departures(self.pacing.note_commit(round, self.rounds.membership))
        if not self.rounds.open:
            self.phase = Phase.BOUNDARY

    def _charge_departures(self, waited_s: float) -> None:
        while self._departed:
            self._departed.pop().cost_s = waited_s

    # Settling.

    def settle(self, compared: m.Comparison) -> None:
        self.phase, self._barrier = Phase.SETTLING, SettleBarrier(self.rounds.present, compared)
        self.rounds.broadcast(m.Settle(self.rounds.membership, compared))

    def close_epoch(self) -> None:
        self.phase, self._barrier = Phase.CLOSING_EPOCH, SettleBarrier(self.rounds.members, "everything")
        self._evaluations = SharedEvaluations(self.rounds.members)
        self.rounds.broadcast(m.CloseEpoch(self.rounds.membership))

    def _settled(self) -> None:
        if self.phase is Phase.CLOSING_EPOCH:
            self.state.close_epoch()
            self.saver.note_changed()
        self.phase = Phase.BOUNDARY
        # A script that is exiting has run its code after the loop, which may have done anything to its state.
        differing = set() if self.rounds.script_exiting else self._barrier.differing()
        self.state.settle(self._barrier.compared, differing)
        for part in sorted(differing - self._barrier.following):
            self.events.once(
                "differed", f"Workers differed in {part}. Whenever they do, all get the leader's."
            )

    # Bringing state to blocks.

    @property
    def newcomers(self) -> list[BlockHandle]:
        blocks, members = self.blocks.values(), set(self.rounds.members)
        ready = [block for block in blocks if block not in members and block.ready and not block.retiring]
        return one_for_each_vacant_site(ready, self.rounds.members) if self._spec.federated else ready

    def _held_up_since(self, *, restoring: bool = False) -> float:
        """When a transfer's cost began. It includes a wait for workers, unless the job has yet to train."""
        since = self.waiting.since
        return since if since is not None and (restoring or self.rounds.dealt) else self._clock()

    def restore(self, blocks: list[BlockHandle]) -> None:
        self.phase = Phase.RESTORING
        self._transfer = _StateTransfer(self._held_up_since(restoring=True), {block.name for block in blocks})
        for block in blocks:
            block.send(m.Restore(self._settings.attempt, self.saver.may_exist, self.saver.newest))

    def _restored(self, block: BlockHandle, restored: m.Restored) -> None:
        self._transfer.awaited.discard(block.name)
        if block in self.rounds.members:  # In a check.
            if restored.problems:
                self.failure = restored.problems[0]
            return
        before, waited_s = self.state.ledger, self._clock() - self._transfer.since
        self.state = TrainingState(before.budget, restored, self._spec.stop, self._outbox, self.rounds.late)
        self.saver.note_restored(restored, self.state)
        self.position_known = True
        self.waiting.note_restored()
        self.rounds.members.append(block)
        self.rounds.renumber()
        if restored.checkpoint or before.samples or self._settings.attempt > 1:
            name, undone = restored.checkpoint, max(0, before.samples - self.state.ledger.samples)
            source = f"checkpoint {name}" if name else "the start, having no checkpoint"
            self.events.add("restored", f"Block {block.name} resumed from {source}", waited_s, undone)
            for change in restored.changes:
                self.events.once("continued", change)
        else:
            self.events.add("started", f"Block {block.name} is ready with {counted(block.size, 'worker')}")
            for warning in spec_warnings.at_start(self._spec, before.budget):
                self.events.once("warning", warning)

    def admit(self, newcomers: list[BlockHandle]) -> None:
        self.phase = Phase.COPYING
        self.copying.admit(newcomers, self._held_up_since(), exact=self.next_plan().steps == 1)

    def copy_differing_parts(self) -> None:
        self.phase = Phase.COPYING
        self.copying.copy_differing_parts(self.state.differing)

    # Saving, and the end.

    def ensure_saved(self) -> bool:
        return self.saver.ensure_saved(self.rounds.members[0], self.state, self.rounds.script_exiting)

    @property
    def stop_reason(self) -> str | None:
        """Only a verdict is checkpointed: the control plane repeats its stop, and an exit may be a crash."""
        return (
            self.state.verdicts.stop_reason
            or self.desired.stop
            or ("the check is complete" if self.check and self.check.complete(self.rounds.dealt) else None)
            or ("the script left its loop, by `break` or by exiting" if self.rounds.script_exiting else None)
        )

    def announce_stop(self) -> None:
        state = self.state
        if self.rounds.members and not (state.stop_announced or state.ledger.done) and self.stop_reason:
            state.stop_announced = True
            self.events.add("stopping", f"Training ends early: {self.stop_reason}")
            if not self.check:
                self.rounds.cut_short()

    def finish(self) -> None:
        state, members = self.state, list(self.rounds.members)
        if failure := divergence.at_end(state.verdicts.skipped_samples, state.ledger.raw_samples):
            self.failure = failure
            return
        if state.over_at is None:
            state.over_at = self._clock()
        if not (saved := self.ensure_saved()):
            if not self.saver.error or self._clock() - state.over_at < _LAST_SAVE_S:
                return
            self.events.add("storage", "Finishing without a last checkpoint")
        for warning in spec_warnings.at_end(self._spec, state, self.saver.best):
            self.events.once("warning", warning)
        finish = m.Finish(self.rounds.membership, state.ledger.samples)
        self.finishing = LoopExit(members, finish, conclusion(state, self.stop_reason, saved=saved))
        self.phase, self.waiting.reason = Phase.FINISHING, None
        for block in members:
            self.remove(block)
            block.finish()
