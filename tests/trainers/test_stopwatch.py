from shoal.trainers import stopwatch


def test_time_is_counted_from_when_it_was_made_and_not_from_the_machines_start(monkeypatch):
    readings = iter([2000, 2003, 2004])
    monkeypatch.setattr(stopwatch, "time", type("Clock", (), {"monotonic": lambda: next(readings)}))
    watch = stopwatch.Stopwatch()
    watch.rename("resize")
    watch.switch("compute")
    assert watch.take() == {"resize": 3, "compute": 1}
