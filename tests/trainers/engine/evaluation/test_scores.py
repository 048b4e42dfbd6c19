import math

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from shoal.trainers import Gather, Mean, Sum
from tests.support.scenes import linear_loop


def evaluate(score, dataset=range(5)):
    return linear_loop()[1].evaluate(dataset, score, batch_size=2)


def test_results_are_plain_numbers_and_copies_of_what_was_gathered():
    reused = torch.zeros(1)
    result = evaluate(
        lambda batch: {
            "nothing": Mean(math.nan, 0),
            "exact": Sum(2**60 + 1),
            "half": Sum(torch.tensor(2049.0) * batch[0].bfloat16().sign()),
            "reused": Gather(reused.add_(1)),
            "array": Gather(batch.numpy()),
            "ragged": Gather([{"ids": np.arange(size)} for size in batch.tolist()]),
        }
    )
    assert math.isnan(result["nothing"])
    assert (result["exact"], result["half"]) == (3 * 2**60 + 3, 4098)
    assert (result["reused"].tolist(), result["array"].tolist()) == ([1, 2, 3], [*range(5)])
    assert [len(one["ids"]) for one in result["ragged"]] == [*range(5)]


@pytest.mark.parametrize(
    ("score", "error"),
    [
        (lambda batch: batch.sum(), "by name"),
        (lambda batch: {"x": batch}, "'x' must be one number"),
        (lambda batch: {"x": Mean(1, batch)}, "'x' must be one number"),
        (lambda batch: {"x": Mean(1, batch[0] - 1)}, "negative"),
        (lambda batch: {"x": Sum(batch)}, r"shape \(2,\) in one batch, and \(1,\)"),
        (lambda _: {"x": Sum("text")}, "needs a number"),
        (lambda batch: {"x": Sum(1) if batch[0] else 1}, "a number in one batch, and a Sum"),
        (lambda _: {"x": Gather("text")}, "give a list"),
        (lambda _: {"x": Gather([object()])}, "To gather 'x'"),
        (lambda batch: {"x": Gather(torch.ones(2, batch[0]))}, "different lengths"),
    ],
)
def test_a_bad_score_is_named(score, error):
    with pytest.raises((TypeError, ValueError), match=error):
        evaluate(score)


@pytest.mark.parametrize(
    ("dataset", "error"),
    [
        ([], "empty"),
        (iter(()), "used up"),
        (DataLoader([1]), "DataLoader"),
        ("val.txt", "val.txt"),
        (3, "int"),
    ],
)
def test_a_bad_data_set_is_named(dataset, error):
    with pytest.raises((TypeError, ValueError), match=error):
        evaluate(lambda _: {}, dataset)


def test_no_batch_waits_for_the_gpu():
    def score(batch):
        # A tensor on this device has no values, so any attempt to read it or move it to the CPU raises.
        if batch[0] == 4:
            raise InterruptedError
        batch = batch.to("meta")
        return {
            "a": batch[0],
            "b": Mean(batch[0], batch[1]),
            "c": Mean(batch[0], 2),
            "d": Sum(batch),
            "e": Gather(batch),
        }

    with pytest.raises(InterruptedError):
        evaluate(score)
