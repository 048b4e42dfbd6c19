import pickle
from collections import OrderedDict

import numpy as np
import pytest
import torch

from shoal.trainers.data.streams.sample_packing import packed, pickled

TABLE = torch.arange(12).reshape(3, 4)


@pytest.mark.parametrize(
    "samples",
    [
        [],
        [(), ()],
        [{}, {}],
        [(row, {"first": row[0], "text": "a", "array": row.numpy()}) for row in TABLE],
        [*TABLE.T.bfloat16()],
        [TABLE[0], TABLE[1, :2]],
        [TABLE[0], TABLE[1].float()],
        [TABLE[0].to_sparse(), TABLE[1].to_sparse()],
        [np.array(1), np.array(2)],
        [np.array(["a"]), np.array(["bc"])],
        [(1, 2), (3,), [4, 5]],
        [{"a": 1, "b": 2}, {"b": 3, "a": 4}],
        [OrderedDict(a=1), OrderedDict(a=2)],
        [torch.nn.Parameter(torch.ones(2))],
    ],
)
def test_samples_come_back_with_their_types_shapes_and_values(samples):
    assert repr(pickle.loads(pickled(packed(samples)))) == repr(samples)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_view_travels_without_the_rest_of_its_tensor(dtype):
    table = torch.zeros(1000, 1000, dtype=dtype)
    for samples in ([table[0], table[1]], [table[0], table[:2, 1]], [[table[0]]]):
        assert len(pickled(packed(samples))) < 10_000
