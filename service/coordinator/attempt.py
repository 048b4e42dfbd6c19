"""One attempt at a job: takes in all that happens, and decides how the job ends. It does no I/O."""

from collections.abc import Callable
from typing import Literal

from shoal.protocol import messages as m
from shoal.protocol.progress import SiteOrder
from shoal.protocol.version import PROTOCOL
from shoal.service.coordinator import decisions
from shoal.service.coordinator import supervision as s
from shoal.service.coordinator.block import KILL_GRACE_S, BlockHandle, Site, SupervisorHandle, WorkerHandle
from shoal.service.coordinator.block_failures import BlockFailures
from shoal.service.coordinator.boundary.saving import Seal
from shoal.service.coordinator.control import (
    AttemptSettings,
    DesiredState,
    Event,
    MetricPoint,
    Poll,
    Status,
    TrainingStatus,
    WorkerUse,
)
from shoal.service.coordinator.frozen_workers import FrozenWorkers
from shoal.service.coordinator.idle_gpus import IdleGpus
from shoal.service.coordinator.inspections import Inspections
from shoal.service.coordinator.outbox import Clock, Outbox
from shoal.service.coordinator.overdue import OverdueBlocks
from shoal.service.coordinator.plain_script.monitor import STOP_GRACE_S, ScriptMonitor
from shoal.service.coordinator.quiet_start import QuietStart
from shoal.service.coordinator.rounds.staleness import Alarm
from shoal.service.coordinator.status import block_status, training_status
from shoal.service.coordinator.time_limit import TimeLimit
from shoal.service.coordinator.training import TrainingController
from shoal.storage.checkpoints import Manifest

TICK_S = 0.1
_GRACE_S = 20.0
_EARLY_EXITS = 3
"""How many blocks may exit before their loop, while the job has training to do, until that fails it."""
CHECK_S = 30.0
"""How long a script that is not elastic, and whose steps nobody sees, must run to pass a check."""


class Attempt:
    """Each public method is one thing that can happen. Replies go out through the callers' own `send`."""

    def __init__(self, settings: AttemptSettings, clock: Clock, seal: Seal, alarm: Alarm) -> None:
        self._settings = settings
        self._clock = clock
        self._seal = seal
        self._alarm = alarm
        self._outbox = Outbox(clock)
        self._blocks: dict[str, BlockHandle] = {}
        self._live: list[BlockHandle] = []
        """The blocks that have not ended."""
        self._unannounced: list[BlockHandle] = []
        self._training: TrainingController | None = None
        self._desired = DesiredState(settings.spec.size.min)
        self._outcome: Literal["succeeded", "failed"] | None = None
        self._error: str | None = None
        self._warnings: set[str] = set()
        self._ticked_at = clock()
        self._early_exits = 0
        self._has_gpus = bool(settings.spec.workers.gpus)
        self._overdue = OverdueBlocks(settings.spec.hang_after_s)
        self._failures = BlockFailures(clock, settings.silence_s, self._has_gpus, self._overdue)
        self._limit = TimeLimit(settings.spec, settings.ran_s)
        self._inspections = Inspections(self._blocks, self._outbox)
        self._idle_gpus = IdleGpus(settings.idle_gpus_s)
        self._quiet_start = QuietStart(settings.spec)
        self._frozen = FrozenWorkers(settings.spec.hang_after_s)
        script = ScriptMonitor(settings.spec, self._outbox, settings.last_steps)
        self._script = None if settings.newest_checkpoint else script
        """None once the job is known to have a session."""

    # Workers.

    def worker_called(self, hello: m.Hello, worker: WorkerHandle) -> None:
        block = self._block(hello.block, hello.size)
        if block.out and hello.rank not in block.workers:
            worker.hang_up()
            return
        if self._training is None:
            if self._script:
                self._script.record_everything()
            self._script = None
            self._training = self._failures.training = TrainingController(
                self._settings, hello.budget, self._blocks, self._outbox, self._seal, self._alarm
            )
            self._training.desired = self._desired
        if isinstance(order := hello.budget.order, SiteOrder):
            block.site = block.site or Site(order.site, hello.budget.dataset_size)
        first = next((other for other in self._live if other.workers and not other.out), block)
        leads = first is block and not self._training.rounds.members
        spec, refusal = self._settings.spec, self._refusal(hello, block, self._training)
        sync = self._training.rounds.sync
        worker.send(m.Welcome(sync, leads, refusal, spec.checkpoints.best, spec.check, gpus=self._has_gpus))
        block.workers.setdefault(hello.rank, worker)

    def _refusal(self, hello: m.Hello, block: BlockHandle, training: TrainingController) -> str | None:
        if hello.protocol != PROTOCOL:
            return f"the script's Shoal speaks protocol {hello.protocol}, and the cluster's speaks {PROTOCOL}"
        if hello.rank in block.workers:
            return "a job has one Loop in each worker, and this is a second"
        expected = vars(training.state.ledger.budget)
        if block.site:
            expected = expected | {"dataset_size": block.site.size, "order": hello.budget.order}
        for name, jobs in expected.items():
            if (own := getattr(hello.budget, name)) != jobs:
                return f"this worker's Loop has {name}={own}, and another's has {name}={jobs}"
        return None

    def worker_said(self, name: str, rank: int, message: m.FromWorker) -> None:
        block, training = self._blocks[name], self._training
        if block.out == "dismissed" and isinstance(message, m.Stuck):  # It will never get to its `Leave`.
            block.terminate(KILL_GRACE_S)
        if training is None or block.out in ("dismissed", "broken"):
            return
        match message:
            case m.Report():
                training.note_report(block, message)
            case _ if block.out:
                return
            case m.Ready():
                block.workers[rank].ready = True
            case m.Preempted():
                self._notice(block, f"worker {rank} was sent SIGTERM", _GRACE_S)
            case m.NodeUnfit(reason):
                self._failures.lose(block, reason)
            case m.Alive():
                self._frozen.note_alive(block, rank)
                return
            case m.Moving():
                self._overdue.note_moving(name)
                return
            case m.Waiting(waiting):
                training.stints.note_waiting(block, rank, waiting)
                return
            case m.StintEnded():
                if not training.stints.note_ended(block, rank, message):
                    return
            case m.Stuck(stack):
                waited_s = self._settings.spec.hang_after_s
                self._event("hang", f"Block {name}: worker {rank} has not moved for {waited_s:g} s\n{stack}")
                if training.copying.waits_for(block):
                    self._failures.lose(block, "it stopped moving while it was joining")
                elif block in training.rounds.late:
                    self._failures.lose(block, "it stopped moving while it was late")
            case m.CopyFailed(copy, error) if training.copying.is_current(copy):
                self._failures.lose(block, f"it could not copy the job's state: {error}")
            case m.TransportFailed(membership) if membership == training.rounds.membership.number:
                self._failures.transport_failed(training, block, rank, message)
            case _:
                training.handle(block, rank, message)
        self._advance()

    def worker_hung_up(self, name: str, rank: int) -> None:
        # Before its loop a script may simply have ended, and its supervisor will say so.
        if (block := self._blocks[name]).out is None and block.workers[rank].ready:
            self._failures.lose(block, f"worker {rank} is gone", external_fault=False)
            self._advance()

    # Supervisors.

    def supervisor_called(
        self, hello: s.Supervising, send: Callable[[s.ToSupervisor], None], hang_up: Callable[[], None]
    ) -> None:
        block = self._block(hello.block, hello.size)
        now = self._clock()
        block.supervisors[hello.rank] = SupervisorHandle(
            hello.pid, send, hang_up, now, None if hello.installing else now
        )
        if block.out:
            send(s.Terminate(0))
            if block not in self._live:
                self._live.append(block)
        self._advance()

    def supervisor_said(self, name: str, rank: int, message: s.FromSupervisor) -> None:
        block = self._blocks[name]
        supervisor = block.supervisors[rank]
        match message:
            case s.Heartbeat():
                supervisor.heard_at = self._clock()
                return
            case s.Printed(lines):
                self._outbox.log(name, rank, lines)
                self._failures.command_printed(block, rank, lines)
                self._quiet_start.note_printed()
                if self._script:
                    self._script.note_activity()
                return
            case _ if supervisor.over:
                return
            case s.Used():
                self._outbox.add_use(WorkerUse(self._clock(), name, rank, message))
                self._quiet_start.note_use(message)
                if warning := self._idle_gpus.note(block, rank, message):
                    self._event("idle_gpus", warning)
                return
            case s.Answered():
                self._inspections.note_answer(name, rank, message)
                return
            case s.Reported(reports):
                self._note_reports(block, rank, reports)
            case s.Started(pid):
                supervisor.pid, supervisor.started_at = pid, self._clock()
            case s.Noticed(reason, seconds_left):
                self._notice(block, reason, seconds_left)
            case s.Warned(text) if text not in self._warnings:
                self._warnings.add(text)
                self._event("warning", text)
            case s.Exited():
                self._failures.command_exited(block, rank, message)
                if (block.out is None and len(block.exits) == block.size) or block.outran_interruption:
                    self._finished_without_loop(block)
            case s.Closing(error):
                supervisor.note_closing(message, has_gpus=self._has_gpus, training=block.entered_loop)
                if supervisor.exit is None:
                    self._failures.lose(block, error or f"worker {rank} was not started")
        self._advance()

    def supervisor_hung_up(self, name: str, rank: int) -> None:
        block = self._blocks[name]
        if not block.supervisors[rank].over:
            block.supervisors[rank].over = True
            self._failures.lose(block, f"the supervisor of worker {rank} is gone")
            self._advance()

    def _note_reports(self, block: BlockHandle, rank: int, reports: list[s.ScriptReport]) -> None:
        if self._script:
            self._script.note_reports(block, rank, reports)
        elif training := self._training:
            # These are from before the session, or from the script's other threads and processes.
            # TensorBoard is left out: its steps are not samples, and the session has the same values.
            for report in [report for report in reports if report.origin != "tensorboard"]:
                if block.entered_loop and training.position_known and training.rounds.dealt:
                    training.note_report(block, m.Report(training.state.ledger.samples, report.values))
                elif not (training.rounds.dealt or self._settings.newest_checkpoint):
                    for name, value in report.values.items():
                        self._outbox.add(MetricPoint(self._clock(), name, 0, value))

    def _finished_without_loop(self, block: BlockHandle) -> None:
        """Exiting with status 0 before the loop is a success only for a job that does not train."""
        if not (self._settings.newest_checkpoint or any(one.entered_loop for one in self._blocks.values())):
            block.finish()
            return
        self._early_exits += 1
        reason = "its script exited with status 0 before its loop, while the job had training to do"
        self._failures.lose(block, reason)
        if self._early_exits >= _EARLY_EXITS:
            self._fail(f"Block {block.name}: {reason}")

    def _notice(self, block: BlockHandle, reason: str, seconds_left: float) -> None:
        if block.out is None and block.notice is None:
            block.notice = reason
            self._event("notice", f"Block {block.name} must leave within {seconds_left:.0f} s: {reason}")
            self._take_back(block, reason, max(seconds_left - 2, 0))
            if self._training and block in self._training.rounds.members:
                self._training.rounds.cut_short()

    # The control plane, storage and the clock.

    def polled(self, poll: Poll) -> Status:
        self._desired = poll.desired
        if self._training:
            self._training.desired = poll.desired
        for block in self._live:
            self._apply_desired_state(block)
        self._advance()
        self._inspections.follow(poll.inspections)
        training = self._training
        return Status(
            outcome=None if self._live else self._outcome,
            error=self._error,
            blocks=[block_status(block, training) for block in self._blocks.values()],
            training=self._training_status(),
            storage_error=training.saver.error if training else None,
            records=self._outbox.after(poll.acknowledged),
            conclusion=self._conclusion(),
            ran_s=self._limit.ran_s,
        )

    def _training_status(self) -> TrainingStatus | None:
        if self._script:
            return self._script.status()
        return training_status(self._training) if self._training and self._training.position_known else None

    def _conclusion(self) -> str | None:
        if self._script:
            return self._script.conclusion()
        if self._training and self._training.finishing:
            return self._training.finishing.conclusion
        return "The script finished without entering its loop." if self._training else None

    def sealed(self, manifest: Manifest, error: str | None) -> None:
        assert self._training is not None
        self._training.saver.note_sealed(manifest, error)
        self._advance()

    def tick(self) -> None:
        """Call it every `TICK_S`, and at each alarm."""
        now = self._clock()
        deaf_s = max(0.0, now - self._ticked_at - 2 * TICK_S)
        self._failures.check_progress(now - self._ticked_at - deaf_s)
        self._warn_of_hangs(now - self._ticked_at - deaf_s)
        self._limit.count(now - self._ticked_at, self._live)
        self._ticked_at = now
        if self._script:
            self._script.tick(deaf_s)
            if error := self._script.check_for_hang():
                self._fail(error)
                for block in self._live:
                    self._retire(block, "its script seems to hang", STOP_GRACE_S)
        for block in self._live:
            self._failures.check_heartbeats(block, deaf_s)
            if block.terminate_at is not None and now >= block.terminate_at:
                block.terminate(KILL_GRACE_S)
            if self._has_passed_check(block):
                self._outcome = "succeeded"
                self._retire(block, f"a check takes {CHECK_S:g} s", KILL_GRACE_S)
        self._advance()

    def _warn_of_hangs(self, elapsed_s: float) -> None:
        reporting = self._script is not None and self._script.is_reporting
        if warning := self._quiet_start.after(elapsed_s, self._live, reporting=reporting):
            self._event("hang", warning)
        for warning in self._frozen.after(elapsed_s):
            self._event("hang", warning)

    def _has_passed_check(self, block: BlockHandle) -> bool:
        spec = self._settings.spec
        if not spec.check or spec.elastic or self._training or block.out:
            return False
        return any(
            one.started_at and self._clock() - one.started_at >= CHECK_S for one in block.supervisors.values()
        )

    # Consequences.

    def _block(self, name: str, size: int) -> BlockHandle:
        if name not in self._blocks:
            self._blocks[name] = BlockHandle(name, size, sharded=self._settings.spec.workers.sharded)
            self._live.append(self._blocks[name])
            self._unannounced.append(self._blocks[name])
            self._apply_desired_state(self._blocks[name])
        return self._blocks[name]

    def _apply_desired_state(self, block: BlockHandle) -> None:
        if block.name in self._desired.dead and not block.external_fault:
            self._failures.lose(block, self._desired.dead[block.name])
        elif block.name in self._desired.retire and not block.retiring:
            self._take_back(block, self._desired.retire[block.name])

    def _take_back(self, block: BlockHandle, reason: str, seconds_left: float | None = None) -> None:
        """Retires a block whose work is not done. `seconds_left` is what its node's notice allows."""
        should_save = self._settings.spec.saves_on_sigterm or self._limit.reason
        if self._script and should_save and block.out is None:
            self._script.interrupt(block, reason, seconds_left)
        else:
            self._retire(block, reason, _GRACE_S if seconds_left is None else seconds_left)

    def _retire(self, block: BlockHandle, reason: str, grace_s: float) -> None:
        """A member leaves at the next round boundary. Any other block has nothing to hand over."""
        if block.out:
            return
        block.retiring = reason
        if self._training and block in self._training.rounds.members:
            return
        if self._training:
            self._training.remove(block)
        block.dismiss(reason, grace_s)

    def _fail(self, error: str | None) -> None:
        if self._error is None:
            self._outcome, self._error = "failed", error

    def _advance(self) -> None:
        for block in [block for block in self._live if block.ended]:
            self._live.remove(block)
            self._note_ended(block)
            if self._script and self._outcome is None and all(other.out for other in self._live):
                self._limit.note_ended(block)
        if reason := self._limit.reason:
            for block in self._live:
                self._limit.end_code_after_loop(block)
                if not block.retiring:
                    self._take_back(block, reason)
        training = self._training
        if training and (self._outcome is None or (self._outcome == "succeeded" and training.finishing)):
            for block in [] if training.finishing else training.copying.stranded:
                self._failures.lose(block, "the members were lost while it was copying their state")
            decisions.advance(training)
            if training.failure:
                self._fail(training.failure)
        if self._script and self._outcome != "failed":
            self._script.stop_if_due(self._live, self._desired.stop)
        if self._outcome == "failed":
            for block in self._live:
                # A script that hangs has been dismissed, and is owed its grace period.
                dismissed = self._script and block.out == "dismissed"
                if not (block.external_fault or block.out == "broken" or dismissed):
                    self._failures.lose(block, "the job failed")
        elif training and (self._outcome or training.finishing):
            for block in self._live:
                self._retire(block, "training is over", 0)
        self._announce_departures()

    def _announce_departures(self) -> None:
        """A departure is announced once it is known why the block left, and what that cost."""
        for block in [block for block in self._unannounced if block.out and block.cost_s is not None]:
            if block.out == "dismissed":
                self._event("retired", f"Block {block.name} retired: {block.cause}", block.cost_s or 0)
            elif not block.ended:
                continue
            elif block.ending() == "lost" and self._outcome is None:
                message = f"Block {block.name} was lost: {block.cause}"
                self._event("lost", message, block.cost_s or 0, block.cost_samples)
            self._unannounced.remove(block)

    def _note_ended(self, block: BlockHandle) -> None:
        ending, training = block.ending(), self._training
        # A script without a loop, or one that never entered it, has no leader to wait for.
        decisive = not (training and block.entered_loop) or (
            training.finishing is not None and training.finishing.completed_by(block)
        )
        if ending == "failed":
            self._fail(block.script_error())
        elif ending == "finished" and self._outcome is None and decisive:
            self._outcome = "succeeded"
        if training:
            training.note_ended(block)
        elif self._script:
            self._script.note_ended(block)

    def _event(self, kind: str, message: str, cost_s: float = 0, cost_samples: int = 0) -> None:
        samples = self._training.state.ledger.samples if self._training else 0
        if self._script and (status := self._script.status()):
            samples = status.samples
        self._outbox.add(Event(self._clock(), kind, message, samples, cost_s, cost_samples))
