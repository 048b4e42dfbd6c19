"""Follows a script that has no session, and ends it by SIGTERM when it should stop or has hung."""

from collections.abc import Mapping

from shoal.service.coordinator.block import BlockHandle
from shoal.service.coordinator.control import Event, TrainingStatus
from shoal.service.coordinator.outbox import Outbox
from shoal.service.coordinator.plain_script.counts import ContinuedCounts
from shoal.service.coordinator.plain_script.run import ScriptRun
from shoal.service.coordinator.supervision import ScriptReport
from shoal.spec import JobSpec

STOP_GRACE_S = 20.0
SAVE_GRACE_S = 60.0
"""For a resumable script, which may finish its step first, and then writes all its state."""
FINISHED = "The script finished."
"""The conclusion of a script that no signal has cut short."""
HUNG = "The script hangs"
"""How the error of a job that is ended for its silence begins."""
_NEARLY_DONE = 0.9
"""A script that reports every so many steps may leave out its last."""
_DEFAULT_HANG_S = JobSpec.model_fields["hang_after_s"].default


class ScriptMonitor:
    """It does nothing until the script has reported, since only that shows that the script trains."""

    def __init__(self, spec: JobSpec, outbox: Outbox, last_steps: Mapping[str, int]) -> None:
        self._spec = spec
        self._counts = ContinuedCounts(last_steps)
        self._outbox, self._clock = outbox, outbox.clock
        self._run: ScriptRun | None = None
        self._stop_reason = ""
        self._active_at = self._clock()
        self._longest_silence_s = 0.0
        self._flagged = False

    @property
    def is_reporting(self) -> bool:
        """Whether a block that is still running has reported."""
        return self._run is not None and not all(block.out for block in self._run.blocks)

    def status(self) -> TrainingStatus | None:
        return self._run.status() if self._run else None

    def conclusion(self) -> str | None:
        if (run := self._run) is None:
            return None
        if not any(block.was_stopped for block in run.blocks):
            return FINISHED
        total = f" of {run.progress.total:,}" if run.progress.total else ""
        return f"Stopped early: {self._stop_reason}. It reached step {run.progress.done:,}{total}."

    def note_reports(self, block: BlockHandle, rank: int, reports: list[ScriptReport]) -> None:
        run = self._run
        if run is None or (block not in run.blocks and all(other.out for other in run.blocks)):
            self.record_everything()
            earlier = run if self._spec.saves_on_sigterm else None
            run = self._run = ScriptRun(self._spec.stop, self._outbox, earlier)
            self._counts.begin_run()
            self._active_at = self._clock()
        self.note_activity()
        if self._spec.saves_on_sigterm:
            reports = [self._counts.shifted(report) for report in reports]
        run.note(block, rank, reports)

    def note_activity(self) -> None:
        """The script has reported or printed."""
        now = self._clock()
        self._longest_silence_s = max(self._longest_silence_s, now - self._active_at)
        self._active_at, self._flagged = now, False

    def record_everything(self) -> None:
        """Records the values that still wait for some rank."""
        if self._run:
            self._run.record(everything=True)

    def note_ended(self, block: BlockHandle) -> None:
        if self._run and all(other.ended for other in self._run.blocks):
            self.record_everything()
        if block.interrupted and block.out == "dismissed":
            self._warn_of_failed_save(block)
        if self._spec.saves_on_sigterm and block.ending() == "finished" and not block.was_stopped:
            self._warn_of_steps_left()
        rule, names = self._spec.stop, self._run.names if self._run else []
        if rule and rule.metric not in names and block.ending() == "finished":
            reported = ", ".join(names[:20]) or "nothing"
            self._event(
                "warning", f"`stop` did nothing: the script reported {reported}, not {rule.metric!r}."
            )

    def tick(self, deaf_s: float) -> None:
        """`deaf_s` is how long this process was held up and heard nobody, which is not silence."""
        self._active_at = min(self._active_at + deaf_s, self._clock())
        if self._run:
            self._run.record()

    def stop_if_due(self, blocks: list[BlockHandle], asked: str | None) -> None:
        """A script that has done all its steps is left to write its results."""
        if (run := self._run) is None:
            return
        if not any(block.stopping and block.ending() != "lost" for block in run.blocks):
            reason = run.verdicts.stop_reason or asked
            if not reason or run.progress.complete or all(block.out for block in run.blocks):
                return
            self._stop_reason = reason
            self._event("stopping", f"Training ends early, by SIGTERM: {reason}")
        for block in blocks:
            if block.out is None:
                block.stop(STOP_GRACE_S)

    def interrupt(self, block: BlockHandle, reason: str, seconds_left: float | None = None) -> None:
        """Has the script save and exit before its work is done. `seconds_left` is its node's notice."""
        usual_s = SAVE_GRACE_S if self._spec.saves_on_sigterm else STOP_GRACE_S
        grace_s = usual_s if seconds_left is None else seconds_left
        self._event("stopping", f"The script is stopped by SIGTERM, with {grace_s:.0f} s to save: {reason}")
        block.interrupt(reason, grace_s)

    def check_for_hang(self) -> str | None:
        """Flags a long silence. Returns the job's error if its spec has set a limit, and so ends it."""
        if self._run is None or self._flagged or not self.is_reporting:
            return None
        chosen = self._spec.hang_after_s != _DEFAULT_HANG_S
        # Nobody has said that the default suits this script, whose epochs may be long and quiet.
        limit_s = self._spec.hang_after_s if chosen else max(_DEFAULT_HANG_S, 2 * self._longest_silence_s)
        if self._clock() - self._active_at < limit_s:
            return None
        self._flagged = True
        silence = f"neither reported nor printed for {limit_s:.4g} s after step {self._run.progress.done:,}"
        self._event(
            "hang", f"The script has {silence}. It is {'sent SIGTERM' if chosen else 'left running'}."
        )
        return f"{HUNG}: it has {silence}, which is its `hang_after_s`." if chosen else None

    def _warn_of_failed_save(self, block: BlockHandle) -> None:
        for rank, supervisor in block.supervisors.items():
            if supervisor.raised_own_error:
                cause = f"worker {rank} raised {(supervisor.error or '').splitlines()[-1]:.300}"
            elif block.external_fault or not supervisor.outputs_stored:
                cause = "its outputs could not all be stored"
            else:
                continue
            self._event("warning", f"What the script saved when it was stopped may be incomplete: {cause}")
            return

    def _warn_of_steps_left(self) -> None:
        """A script that obeys somebody else's SIGTERM exits just as one that has chosen to stop early."""
        progress = self._run.progress if self._run else None
        if progress and progress.done < _NEARLY_DONE * progress.total:
            self._event(
                "warning",
                f"The script exited with status 0 at step {progress.done:,} of {progress.total:,}, although "
                "Shoal had not stopped it. If something else sent it SIGTERM, it is only partly trained.",
            )

    def _event(self, kind: str, message: str) -> None:
        self._outbox.add(Event(self._clock(), kind, message, self._run.progress.done if self._run else 0))
