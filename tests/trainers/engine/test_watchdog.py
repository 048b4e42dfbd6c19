import subprocess
import sys

import pytest

# Freeing a `threading.local` takes the lock that Python holds while it lists the threads' frames.
LOOK_AMID_GARBAGE = """
import gc, threading
from shoal.trainers.engine.watchdog import _frame_of

for threshold in range(1, 30):
    gc.collect()
    gc.set_threshold(threshold)
    for _ in range(200):
        garbage = [threading.local()]
        garbage.append(garbage)
        del garbage
        assert _frame_of(threading.get_ident()) and gc.isenabled()
"""


@pytest.mark.slow
def test_looking_at_the_training_thread_cannot_deadlock_with_the_collector():
    assert subprocess.run([sys.executable, "-c", LOOK_AMID_GARBAGE], timeout=120).returncode == 0
