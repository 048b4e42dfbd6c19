"""A job of an earlier release is continued by the present code."""

import pytest
import torch

from shoal.client import Client
from shoal.service.app import Service
from tests.support.process_runtime import ProcessRuntime
from tests.support.served import served

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("installation", ["sqlite"], indirect=True)
def test_the_paused_job_is_cancelled_and_continued_to_the_weights_of_the_finished_one(installation, tmp_path):
    with Service(installation.settings, ProcessRuntime()) as service, served(service) as url:
        service.start()
        client = Client(url, installation.tokens["member"])
        cancelled = client.cancel(installation.jobs["paused"])
        job = client.wait(
            client.continue_job(cancelled.id, {"params.slow_epoch": None, "sync.balance": None}).id
        )
        assert job.state == "succeeded", job.error
        assert [one.samples for one in client.events(job.id) if one.kind == "restored"] == [cancelled.samples]
        assert [one.message for one in client.events(job.id) if one.kind == "warning"] == []
        client.download(installation.jobs["finished"], tmp_path / "finished")
        client.download(job.id, tmp_path / "continued")

    expected, continued = (torch.load(tmp_path / name / "result.pt") for name in ("finished", "continued"))
    torch.testing.assert_close(continued["weights"], expected["weights"], rtol=0, atol=1e-9)
    assert (tmp_path / "continued/history.txt").read_text().split() == ["0", "1", "2", "3"]
