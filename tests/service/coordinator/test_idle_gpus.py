from shoal.service.coordinator.block import BlockHandle
from shoal.service.coordinator.idle_gpus import IdleGpus
from shoal.service.coordinator.supervision import GpuUse, Used


def events(idle, block, reports, *busy, rank=0):
    used = Used(10, 1, 1, [GpuUse(one, 0) for one in busy])
    return [message for _ in range(reports) if (message := idle.note(block, rank, used))]


def test_an_episode_has_one_event_and_work_or_a_departure_ends_it():
    idle, block = IdleGpus(after_s=600), BlockHandle("b1", 1)
    assert events(idle, block, 59, 0) + events(idle, block, 1, 0.5) + events(idle, block, 59, 0.01) == []
    (message,) = events(idle, block, 500, 0)
    assert message.startswith("Its GPU has been less than 5% busy for 10m 00s, on b1/0.")
    assert events(idle, block, 1, 0.9) == []
    assert len(events(idle, block, 60, 0)) == 1
    block.dismiss("it is replaced")
    assert len(events(idle, BlockHandle("b2", 1), 60, 0)) == 1


def test_gpus_that_a_script_never_uses_are_counted_and_unknown_ones_are_not():
    idle, block = IdleGpus(after_s=600), BlockHandle("b1", 2)
    assert events(idle, block, 100, None, None) + events(idle, BlockHandle("b2", 1), 100) == []
    assert events(idle, block, 59, 1, 0) == []
    (message,) = events(idle, block, 60, 0, 0, rank=1)
    assert message.startswith("3 of its 4 GPUs have been less than 5% busy for 10m 00s, on b1/0, b1/1.")
