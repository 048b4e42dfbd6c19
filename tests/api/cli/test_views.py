"""The commands, where they could hide what matters or make different things look alike."""

import time

from shoal.service.coordinator.control import Event
from tests.support.cluster import settle
from tests.support.served import start_job


def test_routine_checkpoints_do_not_fill_a_jobs_events(shoal, service):
    job_id, coordinator = start_job(service)
    coordinator.spool.add(Event(time.time(), "lost", "Block b9 was lost", 0))
    for number in range(100):
        coordinator.spool.add(Event(time.time(), "checkpoint", f"Saved checkpoint {number}", 0))
    settle(service)
    shown = shoal("show", job_id).out
    assert ("Block b9 was lost" in shown, "(99 routine checkpoints" in shown) == (True, True)
    assert shown.count("Saved checkpoint") == shown.count("Saved checkpoint 99") == 1


def test_a_score_short_of_one_is_not_shown_as_one(shoal, service):
    job_id, coordinator = start_job(service)
    coordinator.report(100, accuracy=0.999996)
    settle(service)
    assert "accuracy 0.999996" in shoal("show", job_id).out


def test_close_losses_look_different_in_the_list(shoal, service):
    for loss in (0.123451, 0.123452):
        start_job(service)[1].report(100, loss=loss)
    settle(service)
    assert all(text in shoal("ps").out for text in ("0.123451", "0.123452"))
