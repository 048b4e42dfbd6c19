import os
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]

SCRIPT = """
import hashlib, os, threading
import torch, torch.distributed as dist
from shoal.trainers import Loop

model = torch.nn.Linear(1, 1)
loop = Loop(model, torch.optim.SGD(model.parameters(), lr=0.1), torch.ones(4, 1), batch_size=2, epochs=1)
for _ in loop.epochs():
    for batch in loop.batches():
        loop.step(model(batch).mean())

freeing = threading.Event()

class SlowToFree:
    # As on a busy machine, the thread that frees it is not done when the script is.
    def __del__(self):
        freeing.set()
        for _ in range(300):
            hashlib.pbkdf2_hmac("sha256", b"", b"", 3000)
        os.write(1, b"freed")

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
gathered = torch.empty(2**24)
gathered.passenger = SlowToFree()
dist.all_gather([gathered], torch.ones(2**24), async_op=True)
del gathered
freeing.wait()
"""


def test_a_script_exits_cleanly_while_gloo_is_still_freeing_its_last_tensors():
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ended = subprocess.run([sys.executable, "-c", SCRIPT], env=env, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout.endswith("freed")) == (0, True), ended.stderr
