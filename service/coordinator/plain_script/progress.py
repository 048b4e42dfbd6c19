"""How far a script has come, and how fast, by the steps that it reports."""

from collections import deque

from shoal.service.coordinator.supervision import ScriptReport

_SPEED_WINDOW_S = 60.0
_MARK_EVERY_S = 0.5


class ScriptProgress:
    """A script may count several things, such as batches and epochs, and progress follows only one.

    Steps that come with a total go first, then other steps, then TensorBoard's, then counts of values.
    """

    def __init__(self) -> None:
        self._step = 0
        self._total = 0
        self._from_zero = False
        self._precedence = -1
        self._first_with_total: int | None = None
        """The first step that came with a total."""
        self._marks: deque[tuple[float, int]] = deque()
        """The times at which it reached some recent steps."""

    @property
    def done(self) -> int:
        """A script that counts from 0 has done one step more than it reports."""
        return min(self._step + self._from_zero, self._total) if self.total else self._step

    @property
    def total(self) -> int:
        """0 if the script has given none, or has gone past it."""
        return self._total if self._step <= self._total else 0

    @property
    def complete(self) -> bool:
        return 0 < self.total == self.done

    @property
    def steps_per_s(self) -> float | None:
        if len(self._marks) < 2:
            return None
        (began, first), (ended, last) = self._marks[0], self._marks[-1]
        return (last - first) / (ended - began)

    def note(self, report: ScriptReport, now: float) -> None:
        self._total = report.total_steps or self._total
        if not report.values and report.origin != "step":
            return
        if report.total_steps and self._first_with_total is None:
            self._first_with_total = report.step
        # A total that is given only once, at the start, is for the steps of the calls that follow.
        with_total = bool(report.total_steps) and report.step != self._first_with_total
        precedence = 3 if with_total else ("count", "tensorboard", "step").index(report.origin)
        if precedence > self._precedence:
            if not (with_total and self._step == self._first_with_total):  # It now follows another count.
                self._marks.clear()
            self._from_zero = (self._first_with_total if with_total else report.step) == 0
            self._precedence, self._step = precedence, report.step
        elif precedence == self._precedence and report.step > self._step:
            self._step = report.step
        else:
            return
        self._mark(now)

    def _mark(self, now: float) -> None:
        marks = self._marks
        if marks and now - marks[-1][0] < _MARK_EVERY_S:
            if now - marks[-1][0] < _MARK_EVERY_S / 10:  # Reports that were read together.
                marks[-1] = marks[-1][0], self._step
            return
        marks.append((now, self._step))
        while len(marks) > 2 and now - marks[1][0] > _SPEED_WINDOW_S:
            marks.popleft()
