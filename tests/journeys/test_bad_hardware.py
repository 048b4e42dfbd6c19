"""Bad nodes, and scripts that only seem to be on one, under real supervisors and a real control plane."""

import pytest

from shoal.client import Client
from shoal.service.app import Service
from shoal.service.settings import Settings
from shoal.wire import ClusterPatch
from tests.support.journey import Run
from tests.support.process_runtime import ProcessRuntime
from tests.support.served import served

pytestmark = pytest.mark.slow

FAULT = "RuntimeError('CUDA error: an illegal memory access was encountered')"


@pytest.fixture
def start(tmp_path):
    settings, runtime = Settings(home=tmp_path / "home", policy="fifo"), ProcessRuntime(3, 1, warm=False)
    with Service(settings, runtime) as service, served(service) as url:
        service.start()

        def start(script):
            (code := tmp_path / "code").mkdir()
            (code / "train.py").write_text(script)
            return Run(Client(url, service.admin_token), "train.py", code)

        yield start


def closed(client):
    return {node.id: node.closed for node in client.cluster().nodes if node.closed}


def test_a_bad_node_is_closed_and_the_job_succeeds_on_another(start, tmp_path):
    run = start(f"""
import os, time
if not os.path.exists({str(tmp_path / "failed")!r}):
    os.mkdir({str(tmp_path / "failed")!r})
    raise {FAULT}
while not os.path.exists({str(tmp_path / "seen")!r}):
    time.sleep(0.05)
""")
    run.until(lambda _: run.events("lost") and run.now().workers)
    [(bad, why)] = closed(run.client).items()
    assert "illegal memory access" in why
    assert run.until(lambda job: job.workers).workers[0].node != bad
    (tmp_path / "seen").touch()
    job = run.reaches("succeeded")
    assert job.error is None
    run.client.update_cluster(ClusterPatch(reopen=[bad]))
    assert not closed(run.client)


def test_a_fault_that_follows_the_job_fails_it_and_leaves_the_nodes_open(start):
    run = start(f"raise {FAULT}")
    job = run.reaches("failed")
    assert "followed the job to other nodes" in job.reason
    assert 'train.py", line 1' in job.error
    assert len(run.events("lost")) == 3
    assert not closed(run.client)
