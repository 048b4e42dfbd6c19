"""What averaging would cost a GPU: copies of the weights, and waits. The benchmark does the counting."""

import pytest

from benchmarks import device_use
from tests.support.forked_job import preload

pytestmark = pytest.mark.slow

preload(device_use.__name__)

PIECES = 0.1
"""What the pieces that are on their way, and the counts, may add to so small a model."""


@pytest.mark.parametrize(
    ("sync", "blocks", "kind", "copies", "waits"),
    [
        ("exact", [1], {}, 0, 1),
        ("exact", [2], {}, 1, 1),
        ("exact", [2, 1], {}, 1, 1),
        ("exact", [2, 2], {"sharded": True}, 1 / 2, 1),
        ("default", [2, 1], {}, 2, 2 / 4),
        ("overlap", [2, 1], {}, 3, 1 / 4),
        ("4 fragments", [2, 1], {}, 2.25, 1 / 4),
    ],
    ids=str,
)
def test_no_worker_has_more_copies_or_waits(tmp_path, sync, blocks, kind, copies, waits):
    use = device_use.measure(tmp_path, sync, blocks, **kind)
    assert copies <= use.copies < copies + PIECES
    assert use.waits == waits


@pytest.mark.parametrize(
    ("sync", "copies"), [("exact", 1), ("default", 2), ("overlap", 3), ("4 fragments", 2.25)]
)
def test_a_check_of_one_worker_allocates_what_the_job_will(tmp_path, sync, copies):
    assert copies <= device_use.measure(tmp_path, sync, [1], check=True).copies < copies + PIECES
