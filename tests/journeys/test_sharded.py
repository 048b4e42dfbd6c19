"""A sharded job through the client and real supervisors, on nodes that are plain processes."""

import pytest

from shoal.client import Client
from shoal.service.app import Service
from shoal.service.settings import Settings
from tests.support.process_runtime import ProcessRuntime
from tests.support.served import served
from tests.support.sharded_example import ShardedExample

pytestmark = pytest.mark.slow


def test_a_running_job_goes_on_in_blocks_of_another_size_and_loses_no_work(tmp_path):
    with Service(Settings(home=tmp_path / "home"), ProcessRuntime()) as service, served(service) as url:
        service.start()
        run = ShardedExample(Client(url, service.admin_token), tmp_path, workers={"min": 2, "sharded": True})
        before = run.trains(2)
        run.scale(per_block=3)
        after = run.trains(3, without=before.workers)
        assert len({worker.block for worker in after.workers}) == 1
        (restored,) = run.events("restored")
        assert restored.samples >= before.samples
        assert restored.cost_samples == 0
        run.finish()
