"""A stand-in for the control plane, for tests of one coordinator."""

from dataclasses import replace

from shoal.service.coordinator.control import AttemptSettings, DesiredState, Poll, poll
from shoal.service.coordinator.server import CoordinatorServer
from shoal.spec import JobSpec
from tests.support.processes import wait_until

JOB_ID = "job"
SECRET = "secret"


class Poller:
    """Starts a coordinator, and keeps all that it reports."""

    def __init__(self, storage, attempt=1, newest_checkpoint=None, job_id=JOB_ID, **spec):
        self.spec = JobSpec.model_validate({"command": "python train.py"} | spec)
        self.settings = AttemptSettings(
            job_id=job_id,
            attempt=attempt,
            secret=SECRET,
            spec=self.spec,
            storage=str(storage),
            newest_checkpoint=newest_checkpoint,
        )
        self.server = CoordinatorServer(self.settings, "127.0.0.1")
        self.desired = DesiredState(self.spec.workers.min)
        self.logs, self.metrics, self.events, self.timings, self.checkpoints = [], [], [], [], []
        self.damaged, self._acknowledged = [], 0

    def status(self):
        status = poll(self.server.address, Poll(SECRET, self.desired, self._acknowledged), timeout_s=60)
        for kind in ("logs", "metrics", "events", "timings", "checkpoints", "damaged"):
            getattr(self, kind).extend(getattr(status.records, kind))
        self._acknowledged = status.records.through
        return status

    def until(self, condition):
        """Returns the first status that meets the condition."""

        def met():
            status = self.status()
            if condition(status):
                return status
            assert status.outcome is None, f"the job {status.outcome} first: {status.error}"
            return None

        return wait_until(met)

    def until_event(self, kind):
        self.until(lambda _: self.of_kind(kind))
        return self.of_kind(kind)[0]

    def until_samples(self, samples):
        return self.until(lambda status: status.training and status.training.samples >= samples)

    def until_block(self, name, state):
        def find(status):
            return next(
                (block for block in status.blocks if (block.block, block.state) == (name, state)), None
            )

        return find(self.until(find))

    def of_kind(self, kind):
        return [event for event in self.events if event.kind == kind]

    def curve(self, name):
        return [(point.samples, point.value) for point in self.metrics if point.name == name]

    def retire(self, *blocks):
        self.desired = replace(
            self.desired, retire=self.desired.retire | dict.fromkeys(blocks, "the test wants it")
        )
        self.status()
