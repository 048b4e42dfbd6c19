"""Holds a forked job's script at a position, so that a test can do something to the job just there."""

import math
import time

from shoal.trainers.engine.stint import StintTaker
from shoal.trainers.step.instances import instances_of
from tests.support.forked_job import forking


def end_stint():
    """What a test does at a gate is to take effect at the next step, however late `EndStint` arrives."""
    for taker in instances_of(StintTaker):
        taker.wants_end = True


class Gate:
    def __init__(self, position=math.inf):
        self._position = forking.RawValue("d", position)
        self._reached = forking.RawValue("d", -1)

    def wait(self, loop):
        """For the script."""
        self.wait_at(loop._session._cursor.position)

    def wait_at(self, reached):
        if reached >= self._position.value:
            end_stint()
        while reached >= (position := self._position.value):
            self._reached.value = position
            time.sleep(0.001)

    def move_to(self, position=math.inf):
        self._position.value = position

    @property
    def position(self):
        return self._position.value

    @property
    def reached(self):
        return self._reached.value == self._position.value
