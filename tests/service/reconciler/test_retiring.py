"""How long a block may take to retire."""

from dataclasses import replace

import pytest

from shoal.service.jobs import jobs
from shoal.service.reconciler import observing, polling
from tests.support.cluster import ADMIN, scale, scripted_service, settle, skip_ahead, submit

LONG_S = observing.RETIRE_DEADLINE_S + 1


class Retiring:
    """A job of two blocks whose coordinator has always answered, and lets none of them go."""

    def __init__(self, service):
        self.service, self.storage_error = service, None
        self.id = settle(service, submit(service, workers={"max": 2, "per_block": 1})).id
        self.coordinator = service.runtime.coordinator(self.id)
        self.coordinator.obeys = False
        poll = self.coordinator.poll
        self.coordinator.poll = lambda request: replace(poll(request), storage_error=self.storage_error)

    def killed_after(self, seconds):
        settle(self.service)
        skip_ahead(self.service, seconds)
        settle(self.service)
        return len(self.coordinator.desired.dead)


@pytest.fixture
def job(tmp_path, monkeypatch):
    collect = polling._collect
    monkeypatch.setattr(polling, "_collect", lambda *a, **k: replace(collect(*a, **k), answering_s=1e9))
    with scripted_service(tmp_path) as service:
        yield Retiring(service)


def test_the_last_blocks_wait_for_storage_and_have_their_full_time_once_it_is_back(job):
    job.storage_error = "S3 does not answer"
    jobs.pause(job.service, ADMIN, job.id)
    assert job.killed_after(10 * observing.SAVE_DEADLINE_S) == 0
    job.storage_error = None
    assert job.killed_after(observing.RETIRE_DEADLINE_S / 2) == 0
    assert job.killed_after(LONG_S) == 2


def test_a_block_that_leaves_others_training_does_not_wait_for_storage(job):
    job.storage_error = "S3 does not answer"
    scale(job.service, job.id, max=1)
    assert job.killed_after(LONG_S) == 1


def test_a_slow_last_checkpoint_has_longer_and_leaves_time_to_store_outputs(job):
    job.coordinator.progress(100, holding="saving a checkpoint before the last block retires")
    jobs.pause(job.service, ADMIN, job.id)
    assert job.killed_after(LONG_S) == 0
    job.coordinator.change("b1", state="ending")
    assert job.killed_after(10) == 0
    assert job.killed_after(LONG_S) == 1
    assert job.killed_after(observing.SAVE_DEADLINE_S) > 0
    assert "b2" in job.coordinator.desired.dead
