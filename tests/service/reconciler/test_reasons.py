"""What a job that cannot start is told."""

from shoal.schedulers.explanations import NO_ESTIMATE
from tests.support.cluster import FakeCluster, scripted_service, settle, skip_ahead, submit
from tests.support.served import start_job

SILENT = "The cluster does not answer."


def test_a_cluster_is_given_time_for_its_first_answer_only(tmp_path):
    cluster = FakeCluster()
    cluster.reachable = False
    with scripted_service(tmp_path, cluster) as service:
        job_id = submit(service)
        assert "is connecting to the cluster" in settle(service, job_id).reason
        skip_ahead(service, 600)
        assert settle(service, job_id).reason == SILENT


def test_a_cluster_that_has_answered_is_missed_at_once(service):
    service.runtime.reachable = False
    assert settle(service, submit(service)).reason == SILENT


def test_a_job_is_told_why_its_start_has_no_estimate_until_it_has_one(service):
    _, ahead = start_job(service, elastic=False, workers={"min": 4})
    waiting = settle(service, submit(service))
    assert (waiting.estimated_start_at, waiting.reason.endswith(NO_ESTIMATE)) == (None, True)
    ahead.progress(100)
    ahead.timing(1.0)
    waiting = settle(service, waiting.id)
    assert (waiting.estimated_start_at is None, NO_ESTIMATE in waiting.reason) == (False, False)
