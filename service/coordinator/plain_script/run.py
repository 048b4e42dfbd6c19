"""One run of a script that has no session, from its first report until its blocks have left."""

import math
from dataclasses import replace

from shoal.protocol.progress import Verdicts
from shoal.reporting import MOST_NAMES
from shoal.service.coordinator.block import BlockHandle
from shoal.service.coordinator.control import Event, MetricPoint, StepTiming, TrainingStatus
from shoal.service.coordinator.metrics import stop_rule
from shoal.service.coordinator.outbox import Outbox
from shoal.service.coordinator.plain_script.curve import Point, ScriptCurve, Writer
from shoal.service.coordinator.plain_script.progress import ScriptProgress
from shoal.service.coordinator.supervision import ScriptReport
from shoal.spec import StopRule

_STEPS_KEPT = 100_000
"""Over all curves: the steps whose mean a slow rank can still correct."""
_TIMING_EVERY_S = 5.0


class ScriptRun:
    """Records the script's curves, judges them by the stop rule, and times its steps for the scheduler.

    `earlier` is the run that it resumes, whose best value and patience it takes over.
    """

    def __init__(self, rule: StopRule | None, outbox: Outbox, earlier: "ScriptRun | None" = None) -> None:
        self._rule = rule
        self._outbox, self._clock = outbox, outbox.clock
        self.blocks: list[BlockHandle] = []
        """Those that have reported."""
        self.progress = ScriptProgress()
        # A verdict that came after the earlier run's SIGTERM is reached again by the next value.
        self.verdicts: Verdicts = replace(earlier.verdicts, stop_reason=None) if earlier else Verdicts()
        self._values_judged: int = earlier._values_judged if earlier else 0
        self._judged_step: int = earlier._judged_step if earlier else -1
        self._resumes = earlier is not None
        self._curves: dict[str, ScriptCurve] = {}
        self._reported_directly: set[str] = set()
        self._warned_of_going_back = False
        self._timed = -math.inf, 0
        """When the last timing was recorded, and at which step."""

    @property
    def names(self) -> list[str]:
        return sorted(self._curves)

    def note(self, block: BlockHandle, rank: int, reports: list[ScriptReport]) -> None:
        if block not in self.blocks:
            self.blocks.append(block)
        now = self._clock()
        for report in reports:
            self.progress.note(report, now)
            writer = Writer(block.name, rank, report.writer)
            for name, value in report.values.items():
                if curve := self._curve_for(name, block, direct=report.origin != "tensorboard"):
                    curve.add(writer, report.step, value, now)
                    if curve.went_back and not self._warned_of_going_back:
                        self._warn_of_going_back(name, report.step)
        self.record()

    def record(self, *, everything: bool = False) -> None:
        """Records the points that are ready, or also those that wait for some rank."""
        now = math.inf if everything else self._clock()
        for name, curve in self._curves.items():
            for point in curve.take_points(now, _STEPS_KEPT // len(self._curves)):
                recorded = MetricPoint(self._clock(), name, point.step, point.value, point.rewinds)
                self._outbox.add(recorded)
                if self._rule and name == self._rule.metric:
                    self._judge(self._rule, recorded, point)
        self._record_timing()

    def status(self) -> TrainingStatus:
        running = any(block.out is None for block in self.blocks)
        return TrainingStatus(
            samples=self.progress.done,
            total_samples=self.progress.total,
            dataset_size=0,
            epoch=0,
            epochs=0,
            base_batch_size=1,
            batch_size=1,
            local_steps=1,
            block_rounds=1,
            samples_per_s=self.progress.steps_per_s if running else None,
            noise_scale=None,
            holding=None,
            finishing=any(block.out == "finishing" and block.ending() != "lost" for block in self.blocks),
            unit="steps",
        )

    def _curve_for(self, name: str, block: BlockHandle, *, direct: bool) -> ScriptCurve | None:
        """`shoal.report` wins over a TensorBoard scalar of the same name, whose steps may count otherwise."""
        if name not in self._curves and len(self._curves) == MOST_NAMES:
            return None
        if direct and name not in self._reported_directly:
            self._reported_directly.add(name)
            self._curves.pop(name, None)
        if name not in self._curves:
            self._curves[name] = ScriptCurve(block.size)
        return self._curves[name] if direct or name not in self._reported_directly else None

    def _warn_of_going_back(self, name: str, step: int) -> None:
        self._warned_of_going_back = True
        message = (
            f"The script went back to step {step:,} for {name!r}, so the later values of that curve are "
            "replaced. To keep them all, count steps from the start of the script, and not of each epoch."
        )
        self._outbox.add(Event(self._clock(), "warning", message, self.progress.done))

    def _judge(self, rule: StopRule, recorded: MetricPoint, point: Point) -> None:
        carries_on = self._resumes and point.step > self._judged_step
        self._resumes, self._judged_step = False, point.step
        if point.rewinds and not (carries_on or self.verdicts.stop_reason):
            self.verdicts = Verdicts()
        # The rule ignores a value at position 0, which for a script is its first epoch's.
        self._values_judged += 1
        numbered = replace(recorded, samples=self._values_judged)
        self.verdicts = stop_rule.after_value(
            rule, self.verdicts, numbered, by_epochs=False, target_only=not point.advances
        )

    def _record_timing(self) -> None:
        """To the scheduler, the script's step is a batch of one sample."""
        now, done, speed = self._clock(), self.progress.done, self.progress.steps_per_s
        blocks = [block.name for block in self.blocks if block.out is None]
        if speed and blocks and now - self._timed[0] >= _TIMING_EVERY_S and done != self._timed[1]:
            self._outbox.add(StepTiming(now, blocks, 1, 1, 1, steps=1, step_s=1 / speed, sync_s=0))
            self._timed = now, done
