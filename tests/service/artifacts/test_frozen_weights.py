"""The service's half of frozen weights: whole downloads, and deletion. Real trainers write the files."""

import hashlib
import io

import pytest
import safetensors.torch

from shoal.client import Client
from shoal.errors import NotFound, ShoalError
from shoal.model_wire import NewModel
from shoal.service.artifacts import files, model_files, registry, retention
from shoal.service.coordinator.control import Damaged
from shoal.storage.checkpoints import WEIGHTS
from shoal.storage.frozen import FrozenStore
from tests.support.cluster import ADMIN, settle
from tests.support.fine_tuning import LAYER_BYTES, FineTune, assert_same
from tests.support.people import add_tenants, add_user
from tests.support.served import served, start_job


def fine_tune(service, folder, kind=FineTune):
    job_id, coordinator = start_job(service, checkpoints={"keep": 1})
    run = kind().run(folder, service.storage.url, job_id=job_id)
    for manifest in run.job.checkpoints:
        coordinator.spool.add(manifest)
    settle(service)
    return job_id, run


def stored_after_clean_up(service):
    settle(service)
    retention.clean_up(service)
    return FrozenStore(service.storage, "default").listing()


def discard_all(service, job_id):
    for checkpoint in files.checkpoints(service, ADMIN, job_id).items:
        service.runtime.coordinator(job_id).spool.add(Damaged(checkpoint.name))


def test_a_download_is_one_whole_file_in_small_pieces(service, tmp_path):
    job_id, run = fine_tune(service, tmp_path)
    download = files.checkpoint_file(service, ADMIN, job_id, "latest", WEIGHTS)
    content = b"".join(chunks := list(download.chunks))
    assert_same(safetensors.torch.load(content), run.seen[2])
    assert download.size_bytes == len(content) > 3 * max(map(len, chunks))
    assert hashlib.sha256(content).hexdigest() == run.job.checkpoints[-1].sha256[WEIGHTS]


@pytest.mark.slow
def test_clients_get_a_whole_model_or_an_error(service, tmp_path):
    job_id, run = fine_tune(service, tmp_path)
    add_tenants(service, "speech")
    registry.register(service, ADMIN, NewModel(name="tuned", job=job_id, checkpoint="latest"))
    registry.share(service, ADMIN, None, "tuned", "speech", shared=True)
    with served(service) as url:
        owner = Client(url, add_user(service, "olga", default="member").secret)
        guest = Client(url, add_user(service, "gus", speech="viewer").secret)
        paths = owner.download(job_id, tmp_path / "all", checkpoint="latest")
        assert [path.name for path in paths] == [WEIGHTS, "state.pt"]
        for path in (paths[0], guest.download_model("default/tuned", tmp_path / "shared")):
            assert_same(safetensors.torch.load_file(path), run.seen[2])

        store = FrozenStore(service.storage, "default")
        store.put(checksum := min(store.listing()), io.BytesIO(bytes(LAYER_BYTES)))
        with pytest.raises(ShoalError):
            guest.download_model("default/tuned", tmp_path / "damaged")
        assert not list((tmp_path / "damaged").iterdir())
        service.storage.delete_file(f"tenants/default/frozen/tensors/{checksum}")
        with pytest.raises(NotFound, match=f"frozen tensor {checksum} is missing"):
            guest.download_model("default/tuned", tmp_path / "missing")


def test_the_base_stays_until_no_checkpoint_or_model_needs_it(service, tmp_path):
    (first, _), (second, run) = (fine_tune(service, tmp_path) for _ in range(2))
    registry.register(service, ADMIN, NewModel(name="tuned", job=second, checkpoint=run.checkpoint(0).name))
    discard_all(service, first)
    assert len(stored_after_clean_up(service)) == 2
    discard_all(service, second)
    assert len(stored_after_clean_up(service)) == 2
    content = b"".join(model_files.file(service, ADMIN, None, "tuned", "model.safetensors").chunks)
    assert_same(safetensors.torch.load(content), run.seen[0])

    registry.remove(service, ADMIN, None, "tuned:1")
    discard_all(service, second)
    stored_after_clean_up(service)
    assert service.storage.sizes("tenants") == {}


def test_a_thawed_layer_goes_with_the_last_checkpoint_that_had_it_frozen(service, tmp_path):
    class Thawing(FineTune):
        def before_epoch(self, epoch):
            self.model.second.requires_grad_(epoch > 0)

    _, run = fine_tune(service, tmp_path, Thawing)
    assert len(FrozenStore(service.storage, "default").listing()) == 2
    first = hashlib.sha256(run.model.first.weight.numpy().tobytes()).hexdigest()
    assert stored_after_clean_up(service).keys() == {first}


def test_a_checkpoint_that_is_being_written_keeps_the_base_until_its_attempt_ends(service, tmp_path):
    finished, _ = fine_tune(service, tmp_path)
    writing, coordinator = start_job(service)
    store = FrozenStore(service.storage, "default")
    store.refer(writing, "00001-000001", store.listing())
    coordinator.spool.add(Damaged("00000-000000"))  # That makes its clean-up due.
    discard_all(service, finished)
    assert len(stored_after_clean_up(service)) == 2
    coordinator.finish()
    assert stored_after_clean_up(service) == {}
