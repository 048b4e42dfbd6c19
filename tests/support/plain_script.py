"""A script without a session, as its coordinator hears of it, on a clock that the test moves."""

from shoal.service.coordinator import supervision as s
from shoal.service.coordinator.attempt import TICK_S, Attempt
from shoal.service.coordinator.control import AttemptSettings, DesiredState, Poll
from shoal.spec import JobSpec

TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 1\n'


class Script:
    def __init__(self, ranks=1, newest_checkpoint=None, absent=0, **spec):
        """The last `absent` ranks have not called in."""
        self.now, self.orders, self._running = 0.0, [], set(range(ranks - absent))
        spec = JobSpec(command="x", workers=ranks, **{"elastic": False} | spec)
        settings = AttemptSettings(
            job_id="j", attempt=1, secret="", spec=spec, storage="", newest_checkpoint=newest_checkpoint
        )
        self.attempt = Attempt(settings, lambda: self.now, print, print)
        for rank in self._running:
            hello = s.Supervising("", "b", rank, ranks, 10 + rank)
            self.attempt.supervisor_called(hello, self.orders.append, list)

    def say(self, message, rank=0):
        self.attempt.supervisor_said("b", rank, message)

    def report(self, step, rank=0, origin="step", total=None, **values):
        self.say(s.Reported([s.ScriptReport("main", origin, step, values, total)]), rank)

    def exit(self, code, rank=0, error=None, terminated=True, stored=True):
        self._running.remove(rank)
        self.say(s.Exited(code, terminated), rank)
        self.say(s.Closing(error, stored), rank)

    def wait(self, seconds):
        for _ in range(round(seconds / TICK_S)):
            self.now += TICK_S
            for rank in self._running:
                self.say(s.Heartbeat(), rank)
            self.attempt.tick()

    def status(self, **desired):
        return self.attempt.polled(Poll("", DesiredState(1, **desired), 0))

    def points(self):
        return [(point.name, point.samples, point.value) for point in self.status().records.metrics]

    def events(self, kind):
        return [event.message for event in self.status().records.events if event.kind == kind]
