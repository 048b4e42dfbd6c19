"""A metric that `score` updates on several workers must compute what it does when it sees every batch."""

from types import ModuleType, SimpleNamespace

import pytest
import torch
import torchmetrics as tm
from sklearn.metrics import f1_score
from torch.utils.data import TensorDataset
from torchmetrics import classification

from tests.support.scenes import evaluate_in_threads

pytestmark = pytest.mark.slow

TARGET = (torch.arange(40) < 12).double()
GUESS = torch.arange(40.0).double() * 7 % 40 / 41 + 0.01
DATA = TensorDataset(GUESS, TARGET)


class EveryReduction(tm.Metric):
    def __init__(self):
        super().__init__()
        for reduction, default in {"sum": 5, "mean": 0, "max": -1, "min": 9}.items():
            self.add_state(f"{reduction}_", torch.tensor(default).double(), reduction)
        self.add_state("rows", [], "cat")
        self.add_state("batches", [], None)

    def update(self, guess, _target):
        self.sum_ += guess.sum()
        self.mean_ += (guess.mean() - self.mean_) / self.update_count
        self.max_, self.min_ = self.max_.maximum(guess.max()), self.min_.minimum(guess.min())
        self.rows.append(guess)
        self.batches.append(guess[:1])

    def compute(self):
        return torch.cat(
            [torch.stack([self.sum_, self.mean_, self.max_, self.min_]), *self.rows, *self.batches]
        )


class UndeclaredState(tm.Metric):
    count = 0

    def update(self, guess, _target):
        self.count += len(guess)

    def compute(self):
        return torch.tensor(self.count)


def collection():
    # These two agree on the second worker's first batch, though not on the whole set.
    lowest = GUESS[16:20].min().item()
    alike = {
        "low": classification.BinaryAccuracy(0.0),
        "higher": classification.BinaryAccuracy(lowest - 1e-6),
    }
    return tm.MetricCollection(alike | {"f1": classification.BinaryF1Score(), "rank": tm.SpearmanCorrCoef()})


def check(folder, make, evaluate, batch_size=4):
    """Evaluates twice without a reset. Returns how many samples each worker scored."""

    def twice(loop):
        metric = make()
        counts = [evaluate(loop, metric, batch_size) for _ in range(2)]
        return metric.compute(), counts[-1]

    whole = make()
    for _ in range(2):
        for batch in zip(GUESS.split(batch_size), TARGET.split(batch_size), strict=True):
            whole.update(*batch)
    values, counts = zip(*evaluate_in_threads(folder, twice).values, strict=True)
    torch.testing.assert_close(values, [whole.compute()] * 3)
    return sorted(counts)


def updating(loop, metric, batch_size):
    task = SimpleNamespace(metrics={"validation": [metric]}, samples=0)

    def score(batch):
        task.metrics["validation"][0].update(*batch)
        task.samples += len(batch[0])

    loop.evaluate(DATA, score, batch_size=batch_size)
    return task.samples


@pytest.mark.parametrize("make", [EveryReduction, collection])
@pytest.mark.parametrize(("batch_size", "shares"), [(4, [12, 12, 16]), (32, [0, 8, 32])])
def test_states_are_merged_also_on_a_worker_with_no_samples(tmp_path, make, batch_size, shares):
    assert check(tmp_path, make, updating, batch_size) == shares


def test_calling_a_metric_gives_the_batchs_value_and_merges_its_state(tmp_path):
    def evaluate(loop):
        metric = classification.BinaryF1Score()
        result = loop.evaluate(DATA, lambda batch: {"f1": metric(*batch)}, batch_size=8)
        return result["f1"], metric.compute().item()

    batches = zip(TARGET.split(8), (GUESS > 0.5).split(8), strict=True)
    expected = sum(f1_score(*batch, zero_division=0) for batch in batches) / 5, f1_score(TARGET, GUESS > 0.5)
    assert evaluate_in_threads(tmp_path, evaluate).values == [pytest.approx(expected)] * 3


@pytest.mark.parametrize(
    "make", [tm.PearsonCorrCoef, UndeclaredState, lambda: tm.wrappers.Running(tm.MeanAbsoluteError(), 3)]
)
def test_a_metric_that_cannot_be_merged_sees_the_whole_set_on_each_worker(tmp_path, make):
    with pytest.warns(UserWarning, match="cannot be merged"):
        assert check(tmp_path, make, updating) == [40] * 3


def test_so_does_one_that_is_not_found_and_that_only_one_workers_samples_update(tmp_path):
    def evaluate(loop):
        library, found = ModuleType("library"), tm.SumMetric()
        library.metric = tm.SumMetric()

        def score(batch):
            found.update(batch)
            if batch[0] >= 8:
                library.metric.update(batch)

        loop.evaluate(range(12), score, batch_size=2)
        return found.compute(), library.metric.compute()

    with pytest.warns(UserWarning, match="SumMetric cannot be merged"):
        assert evaluate_in_threads(tmp_path, evaluate).values == [(66, 38)] * 3
