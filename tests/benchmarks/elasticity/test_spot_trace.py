import pytest

from benchmarks.elasticity.spot_trace import Change, first_stretch, read_changes

TRACE = """0,add,a
100000,add,b
100000,add,c
200000,remove,c
300000,remove,a
400000,add,d
400000,add,e
500000,remove,d
700000,remove,b
"""


def test_a_trace_is_narrowed_to_its_first_places_and_paced_by_their_removals(tmp_path):
    (tmp_path / "trace.csv").write_text(TRACE)
    changes = read_changes(tmp_path / "trace.csv", places=2)

    stretch = first_stretch(changes, places=2, removals=2, every_s=30)

    assert (stretch.duration_s, stretch.speed_up) == (60, 10)
    assert stretch.changes == [Change(20, 0, False), Change(30, 0, True), Change(40, 0, False)]
    with pytest.raises(ValueError, match="no stretch of 3 removals"):
        first_stretch(changes, places=2, removals=3, every_s=30)
