"""Frozen weights are stored once, and whatever a script does to them, the checkpoints are right."""

import os
from unittest import mock

import pytest
import safetensors.torch
import torch
from torch import nn

from shoal.storage.checkpoints import STATE, WEIGHTS
from shoal.storage.frozen import FrozenStore
from shoal.storage.stores import Storage
from shoal.trainers.state import frozen
from shoal.trainers.state.frozen import FrozenCopies, fingerprint
from tests.support.fine_tuning import BEST, LAYER_BYTES, WIDTH, Adapted, FineTune, assert_same
from tests.support.s3 import s3  # noqa: F401
from tests.support.threaded_job import ThreadedJob


def stored_tensors(folder, tenant="default"):
    return sorted((folder / f"storage/tenants/{tenant}/frozen/tensors").iterdir())


def assert_right_and_resumable(kind, folder, storage=None):
    whole = kind().run(folder, storage)
    for score, weights in whole.seen.items():
        assert_same(whole.download(score), weights)
    whole.forget_after(1)
    resumed = kind().run(folder, storage, attempt=2)
    assert list(resumed.seen) == list(range(2, kind.epochs))
    assert_same(resumed.model.state_dict(), whole.model.state_dict())
    return whole


def test_a_base_is_uploaded_once_for_each_tenant(tmp_path):
    with mock.patch.object(FrozenStore, "put", autospec=True, side_effect=FrozenStore.put) as put:
        first = assert_right_and_resumable(FineTune, tmp_path)
        FineTune().run(tmp_path, job_id="second")
        assert put.call_count == 2
        FineTune().run(tmp_path, job_id="third", tenant="speech")
    for tenant in ("default", "speech"):
        assert [file.stat().st_size for file in stored_tensors(tmp_path, tenant)] == [LAYER_BYTES] * 2
    manifest = first.checkpoint(1)
    files = (tmp_path / "storage/jobs/job/checkpoints" / manifest.name).iterdir()
    assert manifest.size_bytes == sum(file.stat().st_size for file in files if file.name != "manifest.json")
    assert manifest.size_bytes < LAYER_BYTES / 20
    assert (manifest.format, manifest.sha256.keys()) == (2, {WEIGHTS, STATE})


@pytest.mark.slow
def test_on_s3(tmp_path, s3):  # noqa: F811
    assert_right_and_resumable(FineTune, tmp_path, url := s3.url())
    assert len(FrozenStore(Storage(url), "default").listing()) == 2


def test_a_model_with_little_frozen_keeps_the_plain_format(tmp_path):
    class Small(FineTune):
        def make_model(self):
            return nn.Sequential(nn.Linear(WIDTH, 64).requires_grad_(False), nn.Linear(64, 1))

    run = Small().run(tmp_path)
    assert {manifest.format for manifest in run.job.checkpoints} == {1}
    file = tmp_path / "storage" / run.store.key(run.checkpoint(2).name, WEIGHTS)
    assert_same(safetensors.torch.load_file(file), run.seen[2])
    assert not (tmp_path / "storage/tenants").exists()


def test_a_teacher_that_keeps_changing_is_not_stored_apart_again(tmp_path):
    class Distilling(FineTune):
        epochs = 5

        def after_step(self, epoch):
            self.model.second.weight.data.mul_(0.9)

    assert_right_and_resumable(Distilling, tmp_path)
    assert len(stored_tensors(tmp_path)) == 3  # The base, and the teacher as each attempt first saw it.


def test_a_tensor_that_is_edited_once_is_soon_stored_apart_again(tmp_path):
    class Editing(FineTune):
        def before_epoch(self, epoch):
            if epoch == 1:
                self.model.second.weight.data.neg_()

    run = assert_right_and_resumable(Editing, tmp_path)
    assert [run.checkpoint(score).size_bytes // LAYER_BYTES for score in range(3)] == [0, 1, 0]


def test_thawed_layers_move_into_the_checkpoint(tmp_path):
    class Thawing(FineTune):
        def before_epoch(self, epoch):
            [self.model.adapter, self.model.second, self.model.first][epoch].requires_grad_(True)

    run = assert_right_and_resumable(Thawing, tmp_path)
    assert [run.checkpoint(score).format for score in range(3)] == [2, 2, 1]
    assert len(stored_tensors(tmp_path)) == 2


def test_the_best_weights_from_mid_epoch_have_the_base_as_it_was_then(tmp_path):
    class Validating(FineTune):
        def after_step(self, epoch):
            if not self.seen:
                self.report(10)
                self.model.second.weight.data.zero_()

    run = Validating().run(tmp_path)
    assert run.checkpoint(10).sha256.keys() == {WEIGHTS}
    assert run.checkpoint(10).size_bytes < LAYER_BYTES
    assert_same(run.download(10), run.seen[10])


def test_frozen_tensors_of_any_type_and_layout_make_a_file_that_can_be_mapped(tmp_path):
    class Mixed(FineTune):
        def make_model(self):
            model, values = Adapted(), torch.arange(200_000) % 97
            extras = [
                *(values.to(dtype) for dtype in (torch.bfloat16, torch.int8, torch.float64, torch.bool)),
                values.half()[1:-3],
                values.to(torch.int8)[:-1],
                values.float().view(400, 500).T,
            ]
            model.extras = nn.ParameterList(nn.Parameter(one, requires_grad=False) for one in extras)
            model.register_buffer("count", torch.tensor(7))
            return model

    run = assert_right_and_resumable(Mixed, tmp_path)
    (tmp_path / WEIGHTS).write_bytes(run.store.get(run.checkpoint(1), WEIGHTS))
    assert_same(safetensors.torch.load_file(tmp_path / WEIGHTS), run.seen[1])


@pytest.mark.parametrize("harm", [os.unlink, lambda file: file.write_bytes(bytes(LAYER_BYTES))])
def test_a_lost_or_damaged_tensor_is_mended_by_a_restore_and_by_another_job(tmp_path, harm):
    first = FineTune().run(tmp_path)
    first.forget_after(1)
    harm(stored_tensors(tmp_path)[0])
    assert list(FineTune().run(tmp_path, attempt=2).seen) == [2]
    harm(stored_tensors(tmp_path)[0])
    FineTune().run(tmp_path, job_id="second")
    assert_same(first.download(1), first.seen[1])


def test_damage_that_cannot_be_mended_is_reported_and_never_trained_from(tmp_path):
    class OtherBase(FineTune):
        def make_model(self):
            return Adapted(seed=1)

    first = OtherBase().run(tmp_path)
    stored_tensors(tmp_path)[0].write_bytes(bytes(LAYER_BYTES))
    again = FineTune().run(tmp_path, attempt=2)
    assert {one.name for one in again.job.damaged} == {one.name for one in first.job.checkpoints}
    assert list(again.seen) == [0, 1, 2]


def test_a_frozen_tensor_that_becomes_nan_is_never_saved(tmp_path):
    class Spoiling(FineTune):
        def after_epoch(self, epoch):
            if epoch == 2:
                self.model.second.weight.data[0, 0] = torch.nan
            self.report(epoch)

    with ThreadedJob(tmp_path, Spoiling().script, sync={}, checkpoints=BEST) as job:
        job.add()
        assert "second.weight" in job.until(lambda status: status.outcome == "failed").error
    assert 2 not in [manifest.metrics.get("score") for manifest in job.checkpoints]


def test_an_unchanged_tensor_is_neither_copied_nor_hashed_again():
    copies, tensors = FrozenCopies(), {"base": torch.randn(WIDTH, WIDTH)}
    (first,) = copies.refresh(tensors).values()
    checksum = first.checksum
    with mock.patch.object(frozen.hashlib, "sha256", side_effect=AssertionError):
        (second,) = copies.refresh(tensors).values()
        assert (second.tensor.data_ptr(), second.checksum) == (first.tensor.data_ptr(), checksum)


@pytest.mark.parametrize(
    "edit",
    [
        torch.neg,
        lambda x: 2 * x,
        lambda x: x.roll(1, 0),
        lambda x: x.roll(4, 0),
        lambda x: x.roll(7, 1),
        lambda x: x.view(-1, 256),
        lambda x: torch.cat([x.view(-1)[:-1], x.view(-1)[-1:].nextafter(torch.tensor(9.0))]).view_as(x),
    ],
)
@pytest.mark.parametrize("rows", [1, 512, 513])
def test_a_fingerprint_notices_what_sums_miss(edit, rows):
    tensor = torch.randn(rows, WIDTH)
    edited = edit(tensor)
    assert (fingerprint(edited) == fingerprint(tensor)) == torch.equal(edited, tensor)
    assert fingerprint(tensor.clone()) == fingerprint(tensor)
