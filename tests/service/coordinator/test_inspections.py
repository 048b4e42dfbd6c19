import time
from dataclasses import replace

import pytest

from shoal.service.coordinator.block import BlockHandle, SupervisorHandle
from shoal.service.coordinator.control import Inspection
from shoal.service.coordinator.inspections import Inspections
from shoal.service.coordinator.outbox import Outbox
from shoal.service.coordinator.supervision import Answered, EndInspection, Inspect

REQUEST = Inspection(Inspect(7, ["ls"], 60), [("b1", 0)], stop=False)


class Scene:
    def __init__(self):
        self.sent, self._outbox = [], Outbox(time.time)
        self.supervisor = SupervisorHandle(1, self.sent.append, lambda: None, 0, 0)
        block = BlockHandle("b1", 2, supervisors={0: self.supervisor})
        self.inspections = Inspections({"b1": block}, self._outbox)

    def answers(self):
        return [(one.rank, one.answered.last, one.answered.problem) for one in self._outbox.after(0).answers]


@pytest.fixture
def scene():
    return Scene()


def test_a_repeated_request_is_passed_on_once_even_after_its_answer(scene):
    scene.inspections.follow([REQUEST])
    scene.inspections.follow([REQUEST])
    scene.inspections.follow([replace(REQUEST, stop=True)])
    for _ in range(2):
        scene.inspections.note_answer("b1", 0, Answered(7, last=True))
        scene.inspections.follow([])
        scene.inspections.follow([REQUEST])
    assert (scene.sent, scene.answers()) == ([REQUEST.order, EndInspection(7)], [(0, True, None)])


def test_a_request_that_was_given_up_before_it_came_never_starts(scene):
    scene.inspections.follow([replace(REQUEST, stop=True)])
    scene.inspections.follow([REQUEST])
    assert (scene.sent, scene.answers()) == (
        [],
        [(0, True, "The request ended before it reached the worker.")],
    )


def test_a_worker_that_is_absent_or_lost_is_answered_for(scene):
    scene.inspections.follow([replace(REQUEST, workers=[("b1", 0), ("b1", 1)])])
    scene.supervisor.over = True
    scene.inspections.follow([])
    assert scene.answers() == [
        (1, True, "The worker has not started yet."),
        (0, True, "The worker has ended."),
    ]
