from shoal.api.web import figures
from shoal.service.history.timelines import WorkPeriod


def test_blocks_are_stacked_to_the_number_of_workers():
    periods = [
        WorkPeriod("b1", ["a", "a"], 10, 30),
        WorkPeriod("b2", ["b"], 20, 40),
        WorkPeriod("b3", ["b"], None, 25),
    ]
    boxes = {
        (bars["name"], block, start / 1000, (start + length) / 1000, middle - height / 2, middle + height / 2)
        for bars in figures.workers(periods)["data"]
        for block, start, length, middle, height in zip(
            *(bars[key] for key in ("text", "base", "x", "y", "width")), strict=True
        )
    }
    assert boxes == {("a", "b1", 10, 30, 0, 2), ("b", "b2", 20, 30, 2, 3), ("b", "b2", 30, 40, 0, 1)}
