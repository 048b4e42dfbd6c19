import json
import math
import random
from unittest import mock

import pytest

from shoal import wire
from shoal.service.history import history
from tests.support.cluster import ADMIN, settle, submit


@pytest.fixture
def job(service):
    return settle(service, submit(service)).id


def texts(page):
    return [line.text for line in page.items]


def test_non_finite_metrics_and_nul_bytes_survive_the_database_and_json(service, job):
    coordinator = service.runtime.coordinator(job)
    coordinator.report(1, nan=math.nan, high=math.inf, low=-math.inf, tiny=5e-324)
    coordinator.say("a\0b \x1b[31m 魚")
    described = settle(service, job)

    spelled = {"nan": "NaN", "high": "Infinity", "low": "-Infinity", "tiny": 5e-324}
    assert json.loads(described.model_dump_json())["metrics"] == spelled
    points = history.metrics(service, ADMIN, job).model_dump_json()
    assert {point["name"]: point["value"] for point in json.loads(points)["items"]} == spelled
    assert math.isnan(wire.Page[wire.MetricPoint].model_validate_json(points).items[0].value)
    assert texts(history.logs(service, ADMIN, job)) == ["a\0b \x1b[31m 魚"]


def test_metrics_that_no_database_could_index_do_not_hold_up_the_reconciler(service, job):
    coordinator, name = service.runtime.coordinator(job), random.Random(0).randbytes(5000).hex()
    coordinator.report(1, **{name: 1.0})
    coordinator.report(10**30, far=1.0)
    assert settle(service, job).metrics == {name[:200]: 1.0}


def test_logs_can_be_followed_filtered_and_tailed(service, job):
    coordinator = service.runtime.coordinator(job)
    for number in range(4):
        coordinator.say(str(number), rank=number % 2)
    settle(service)
    assert texts(history.logs(service, ADMIN, job, rank=1)) == ["1", "3"]
    assert texts(history.logs(service, ADMIN, job, rank=0, tail=1)) == ["2"]
    assert texts(history.logs(service, ADMIN, job, tail=0)) == []
    assert texts(history.logs(service, ADMIN, job, block="another")) == []

    so_far = history.logs(service, ADMIN, job, tail=9)
    coordinator.say("later")
    settle(service)
    assert len(so_far.items) == 4
    assert texts(history.logs(service, ADMIN, job, cursor=str(so_far.items[-1].id))) == ["later"]


def test_records_are_stored_once_although_a_turn_fails_after_taking_them(service, job):
    service.runtime.coordinator(job).say("once")
    with mock.patch("shoal.service.reconciler.snapshot.take", side_effect=OSError), pytest.raises(OSError):  # noqa: PT011
        service.reconciler.turn()
    assert texts(history.logs(service, ADMIN, job)) == []
    settle(service)
    settle(service)
    assert texts(history.logs(service, ADMIN, job)) == ["once"]


def test_a_job_is_not_final_until_all_its_output_is_stored(service, job):
    coordinator = service.runtime.coordinator(job)
    lines = [f"{number}{'.' * (1 << 20)}" for number in range(5)]
    for line in lines:
        coordinator.say(line)
    coordinator.finish()
    assert settle(service, job).state == "succeeded"
    assert texts(history.logs(service, ADMIN, job)) == lines
    assert len(service.runtime.started) == 1


def test_a_restore_rolls_back_later_points_and_a_repeated_point_replaces_the_first(service, job):
    coordinator = service.runtime.coordinator(job)

    def curve(**options):
        points = history.metrics(service, ADMIN, job, name="loss", **options).items
        return [(point.samples, point.value) for point in points]

    coordinator.report(10, loss=9.0)
    coordinator.report(20, loss=8.0, accuracy=0.5)
    settle(service)
    coordinator.report(30, loss=7.0)
    coordinator.tell("restored", 10)
    assert settle(service, job).metrics == {"loss": 9.0}

    coordinator.report(10, loss=9.5)
    coordinator.report(40, loss=6.0)
    coordinator.tell("restored", 10)
    coordinator.report(20, loss=8.5)
    assert settle(service, job).metrics == {"loss": 8.5}
    assert curve() == [(10, 9.5), (20, 8.5)]
    assert curve(rolled_back=True) == [(20, 8.0), (30, 7.0), (10, 9.5), (40, 6.0), (20, 8.5)]
