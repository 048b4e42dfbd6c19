import gc
import threading

import pytest

from shoal.trainers.engine.watchdog import _frame_of
from tests.support.forked_job import start


def look_amid_garbage():
    """Freeing a `threading.local` takes the lock that Python holds while it lists the threads' frames."""
    for threshold in range(1, 30):
        gc.collect()
        gc.set_threshold(threshold)
        for _ in range(200):
            garbage = [threading.local()]
            garbage.append(garbage)
            del garbage
            assert _frame_of(threading.get_ident())
            assert gc.isenabled()


@pytest.mark.slow
def test_looking_at_the_training_thread_cannot_deadlock_with_the_collector(tmp_path):
    process = start(tmp_path, look_amid_garbage, ())
    process.join(120)
    process.kill()
    assert process.exitcode == 0
