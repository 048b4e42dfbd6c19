"""An average that is registered with `as_model` is downloaded, and the trained weights are resumed from."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from shoal.storage.checkpoints import WEIGHTS, CheckpointStore
from shoal.storage.stores import Storage
from shoal.trainers import Loop
from tests.support.fine_tuning import BEST, LAYER_BYTES, Adapted, FineTune, assert_same, copy_of
from tests.support.polling import JOB_ID
from tests.support.threaded_job import run_in_threads


class Averaging(FineTune):
    """It averages with torch's `AveragedModel`."""

    first_epoch = 0

    def make_average(self):
        return AveragedModel(self.model)

    def update(self):
        self.average.update_parameters(self.model)

    def averaged(self):
        return self.average.module.state_dict()

    def before_loop(self):
        self.average = self.loop.register("average", self.make_average(), as_model=True)

    def after_step(self, epoch):
        if epoch >= self.first_epoch:
            self.update()

    def downloadable(self):
        return {name.replace("_orig_mod.", ""): value for name, value in self.averaged().items()}


class Unfrozen(Averaging):
    def make_model(self):
        return Adapted().requires_grad_(True)


class Compiled(Averaging):
    def make_average(self):
        return AveragedModel(torch.compile(self.model, backend="eager"))


class Timm(Averaging):
    kind = "ModelEmaV3"

    def make_average(self):
        return getattr(pytest.importorskip("timm.utils"), self.kind)(self.model, decay=0.5)

    def update(self):
        self.average.update(self.model)


class OlderTimm(Timm):
    kind = "ModelEmaV2"


class Copied(Averaging):
    def make_average(self):
        return copy.deepcopy(self.model)

    def update(self):
        for own, new in zip(self.average.parameters(), self.model.parameters(), strict=True):
            own.data.lerp_(new.data, 0.5)

    def averaged(self):
        return self.average.state_dict()


class ByName(Averaging):
    """Like `named_parameters`, it has a tied weight under only one name."""

    def make_model(self):
        model = Adapted()
        model.first.requires_grad_(True)
        return model

    def make_average(self):
        return copy_of({name: one for name, one in self.model.named_parameters() if one.requires_grad})

    def update(self):
        for name, old in self.average.items():
            self.average[name] = old.lerp(self.model.get_parameter(name).detach(), 0.5)

    def averaged(self):
        return self.model.state_dict() | self.average | {"tied.weight": self.average["first.weight"]}


@pytest.mark.parametrize(
    "kind",
    [
        *(Averaging, Unfrozen, Copied, ByName),
        *(pytest.param(kind, marks=pytest.mark.slow) for kind in (Compiled, Timm, OlderTimm)),
    ],
)
def test_the_average_is_downloaded_and_the_trained_weights_are_resumed(tmp_path, kind):
    whole = kind().run(tmp_path)
    for score, weights in whole.seen.items():
        assert_same(whole.download(score), weights)
        assert whole.checkpoint(score).format == 2
    plain = Adapted()
    plain.load_state_dict(whole.download(2))
    assert not plain.adapter.weight.equal(whole.model.adapter.weight)

    whole.forget_after(1)
    resumed = kind().run(tmp_path, attempt=2)
    assert list(resumed.seen) == [2]
    assert_same(resumed.model.state_dict(), whole.model.state_dict())
    assert_same(resumed.download(2), whole.seen[2])


def test_an_averages_copy_of_the_base_is_not_stored_again(tmp_path):
    assert Copied().run(tmp_path).checkpoint(2).size_bytes < LAYER_BYTES / 10
    assert len(list((tmp_path / "storage/tenants/default/frozen/tensors").iterdir())) == 2


def test_the_best_weights_from_mid_epoch_are_the_averages(tmp_path):
    class Validating(Unfrozen):
        def after_step(self, epoch):
            self.update()
            if epoch == 1 and 10 not in self.seen:
                self.report(10)

    run = Validating().run(tmp_path)
    assert (run.checkpoint(10).format, run.checkpoint(10).sha256.keys()) == (1, {WEIGHTS})
    assert_same(run.download(10), run.seen[10])


@pytest.mark.parametrize("kind", [Averaging, Copied])
def test_until_its_first_update_the_trained_weights_are_downloaded(tmp_path, kind):
    class Late(kind):
        first_epoch, seed = 2, 0

        def make_model(self):
            return Adapted(self.seed)

        def downloadable(self):
            return self.averaged() if 1 in self.seen else self.model.state_dict()

    class LateWithOtherInitialWeights(Late):
        seed = 1

    first = Late().run(tmp_path)
    for score, weights in first.seen.items():
        assert_same(first.download(score), weights)
    first.forget_after(0)
    assert_same(LateWithOtherInitialWeights().run(tmp_path, attempt=2).download(1), first.seen[1])


def test_with_start_from_the_average_begins_at_the_given_weights(tmp_path):
    source = Copied().run(tmp_path)

    class Loading(Copied):
        def make_model(self):
            model = Adapted()
            model.load_state_dict(source.seen[2])
            return model

    class Started(Copied):
        def make_model(self):
            return Adapted(seed=1)

    start = "job", source.checkpoint(2).name
    started = Started().run(tmp_path, job_id="heir", tenant="speech", weights_from=start)
    assert_same(started.download(2), Loading().run(tmp_path, job_id="oracle").seen[2])


@pytest.mark.slow
def test_several_workers_save_one_average_and_one_base(tmp_path):
    def script(*_):
        (worker := Copied()).script()
        return worker.seen

    job = run_in_threads(tmp_path, script, [2, 1], sync={}, checkpoints=BEST)
    store = CheckpointStore(Storage(job.settings.storage), JOB_ID)
    assert (len(job.values), job.checkpoints[-1].size_bytes // LAYER_BYTES) == (3, 0)
    for seen in job.values:
        assert_same(safetensors.torch.load(store.get(job.checkpoints[-1], WEIGHTS)), seen[2])


def loop_of(model):
    return Loop(model, torch.optim.SGD(model.parameters()), torch.zeros(4, 2), batch_size=2, epochs=1)


@pytest.mark.parametrize(
    ("average", "reason"),
    [
        (nn.Linear(2, 3), r"'weight' has the shape \[3, 2\], and the model's has \[1, 2\]"),
        (AveragedModel(nn.Sequential(nn.Linear(2, 1))), "it has '0.weight'"),
        ({"weight": torch.zeros(1, 2), "bais": torch.zeros(1)}, "it has 'bais'"),
        ({"module.weight": torch.zeros(1, 2), "bais": torch.zeros(1)}, "it has 'module.weight'"),
        ({"weight": [0, 0]}, "'weight' is a list"),
        ({}, "none of the model's tensors"),
    ],
)
def test_what_does_not_fit_is_refused(average, reason):
    loop = loop_of(model := nn.Linear(2, 1))
    with pytest.raises(ValueError, match=reason):
        loop.register("average", average, as_model=True)
    loop.register("average", AveragedModel(model), as_model=True)
    with pytest.raises(ValueError, match="'average' is already registered as the model"):
        loop.register("another", AveragedModel(model), as_model=True)
