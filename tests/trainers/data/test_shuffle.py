import numpy as np
from scipy.stats import chisquare

from shoal.trainers.data.shuffle import Shuffle


def test_every_size_gets_a_permutation():
    for size in [*range(1, 200), 1003, 60_000]:
        assert sorted(Shuffle(size, 7, size)[range(size)]) == list(range(size))


def test_the_order_is_fixed_for_good():
    assert Shuffle(10, 0, 1)[range(10)].tolist() == [7, 0, 9, 4, 1, 5, 6, 3, 8, 2]


def test_neighbouring_positions_get_independent_and_uniform_samples():
    size = 23
    counts = np.zeros((size, size))
    for epoch in range(3000):
        counts[tuple(Shuffle(size, 0, epoch)[[0, 1]])] += 1
    assert chisquare(counts[~np.eye(size, dtype=bool)]).pvalue > 0.001


def test_a_data_set_sorted_by_class_is_mixed():
    classes = Shuffle(50_000, 0, 0)[range(50_000)].reshape(-1, 100) // 5000
    per_batch = np.stack([np.bincount(batch, minlength=10) for batch in classes])
    assert 0.9 < per_batch.var() / (100 * 0.1 * 0.9) < 1.1
