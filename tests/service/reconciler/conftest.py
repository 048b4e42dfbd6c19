from dataclasses import replace

import pytest

from shoal.schedulers import Plan, policy_named


class Spy:
    """First come, first served, with the test's amendments to each job's plan."""

    def __init__(self):
        self.amendments = {}

    def plan(self, snapshot):
        self.jobs = {job.id: job for job in snapshot.jobs}
        plans = policy_named("fifo").plan(snapshot).jobs
        return Plan({job: replace(plan, **self.amendments) for job, plan in plans.items()})


@pytest.fixture
def spy(monkeypatch):
    spy = Spy()
    monkeypatch.setattr("shoal.service.reconciler.loop.policy_named", lambda name: spy)
    return spy
