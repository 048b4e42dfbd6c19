"""Stops one worker at a time for a while, as a busy or swapping node would."""

import random
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path

STALL_S = 2
EVERY_S = 10


@contextmanager
def stalling(workers: Sequence[subprocess.Popen[bytes]], began: Path, seed: int) -> Iterator[list[float]]:
    """Once `began` exists, stalls a random worker at a random time in every `EVERY_S`. Yields those times."""
    over, stalled_at = threading.Event(), []

    def stall() -> None:
        while not (began.exists() or over.wait(0.05)):
            pass
        chance, start = random.Random(seed), time.time()
        for period in count():
            due = start + period * EVERY_S + chance.uniform(0, EVERY_S - STALL_S)
            if over.wait(due - time.time()):
                return
            worker = chance.choice(workers)
            worker.send_signal(signal.SIGSTOP)
            stalled_at.append(time.time())
            over.wait(STALL_S)
            worker.send_signal(signal.SIGCONT)

    thread = threading.Thread(target=stall)
    thread.start()
    try:
        yield stalled_at
    finally:
        over.set()
        thread.join()


def stalled_s(stalled_at: Sequence[float], until: float) -> float:
    return sum(min(STALL_S, until - at) for at in stalled_at if at < until)
