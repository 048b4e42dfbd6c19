"""The GAN example's own script, on forked workers and a few random pictures."""

import io

import pytest
import torch
from PIL import Image

from shoal.protocol.worker_settings import read_worker_settings
from shoal.trainers import Loop
from tests.support.examples import run_example
from tests.support.forked_job import ForkedJob
from tests.support.gate import Gate
from tests.support.image_files import write_idx

pytestmark = pytest.mark.slow

PICTURES = 21


def worker(gate, results):
    start = Loop.__init__

    def note_first_weights(loop, networks, *arguments, **options):
        torch.save(networks.state_dict(), results / "start.pt")
        start(loop, networks, *arguments, **options)

    Loop.__init__ = note_first_weights
    networks = run_example("gan", gate)["networks"]
    torch.save(networks.state_dict(), results / f"{read_worker_settings().block}.pt")


@pytest.mark.parametrize("spec", [{"sync": {"local_steps": 1}}, {}], ids=["exact", "default sync"])
def test_both_networks_train_and_stay_equal_on_all_workers(tmp_path, spec):
    write_idx(tmp_path / "data")
    params = {"path": str(tmp_path / "data"), "epochs": 6, "batch_size": 7, "width": 2}
    gate = Gate(0)
    with ForkedJob(
        tmp_path, worker, gate, tmp_path, params=params, workers={"min": 1, "max": 3}, **spec
    ) as job:
        leader = job.add()
        job.until(lambda _: gate.reached)
        early = job.until_block(job.add(), "ready").block
        gate.move_to(2 * PICTURES + 7)
        job.until(lambda _: gate.reached)
        late = job.until_block(job.add(), "ready").block
        job.processes[leader][0].kill()
        job.until_block(leader, "ended")
        gate.move_to()
        assert job.finish().outcome == "succeeded"
    assert len(job.of_kind("joined")) == 2
    assert job.of_kind("differed") + job.of_kind("restored") + job.of_kind("warning") == []

    ends = [torch.load(tmp_path / f"{block}.pt") for block in (early, late)]
    torch.testing.assert_close(*ends, rtol=0, atol=0)
    start = torch.load(tmp_path / "start.pt")
    assert [name for name in start if start[name].equal(ends[0][name])] == []
    assert Image.open(io.BytesIO(job.output("epoch-6.png"))).size == (242, 242)
