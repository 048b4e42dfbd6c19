import pytest

from shoal.service.runtime.node.gpu_check import check_gpus
from tests.support import gpu_driver
from tests.support.process_job import ProcessJob


@pytest.mark.slow
def test_no_command_starts_on_gpus_that_the_driver_cannot_use(tmp_path, monkeypatch):
    (script := tmp_path / "train.py").write_text("print('started')")
    monkeypatch.setattr("tests.support.process_job.shared_fork_server", lambda: None)
    gpu_driver.install(tmp_path, monkeypatch)
    with pytest.raises(OSError, match="the driver finds 1 of its 2"):
        check_gpus(("0", "broken"))
    with ProcessJob(tmp_path, script, workers={"gpus": 1}) as job:
        bad = job.until_block(job.add(gpus=[["broken"]]), "ended")
        assert "cannot use its GPU: the driver says CUDA_ERROR_NO_DEVICE" in bad.fault.reason
        job.add(gpus=[["0"]])
        assert (job.finish().outcome, job.printed("started")) == ("succeeded", ["started"])
