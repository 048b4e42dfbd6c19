from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, Subset, WeightedRandomSampler

from shoal.trainers.data.changes import warning_of_changes


class Images(torch.utils.data.Dataset):
    def __init__(self):
        self.transforms = [SimpleNamespace(size=32)]
        self.trainer = SimpleNamespace(step=0)

    def __len__(self):
        return 4


def warnings_of(change, **options):
    loader, warnings = DataLoader(Subset(images := Images(), range(4)), **options), []
    with warning_of_changes(loader, warnings.append):
        change(images, loader)
    return warnings


def resize(images, _):
    images.transforms[0].size = 64


def test_a_change_deep_in_a_data_set_is_named():
    (warning,) = warnings_of(resize, num_workers=1)
    assert "dataset.dataset.transforms[0].size" in warning


def test_a_change_to_a_sampler_is_named():
    def reweigh(_, loader):
        loader.sampler.weights = torch.ones(4)

    (warning,) = warnings_of(reweigh, sampler=WeightedRandomSampler([1, 2, 3, 4], 4))
    assert "sampler.weights" in warning


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (resize, {"shuffle": True}),
        (resize, {"num_workers": 1, "persistent_workers": True}),
        (lambda images, _: setattr(images.trainer, "step", 1), {"num_workers": 1}),
        (lambda _, loader: loader.sampler.set_epoch(1), {"sampler": DistributedSampler(range(4), 1, 0)}),
    ],
    ids=["no processes", "torch would not see it either", "the trainer's counts", "set_epoch"],
)
def test_what_the_job_follows_as_torch_does_gets_no_warning(change, options):
    assert not warnings_of(change, **options)
