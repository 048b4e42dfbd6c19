import signal

import pytest
import torch
from torch._subclasses import FakeTensorMode

from shoal.service.coordinator.block import BlockHandle, SupervisorHandle
from shoal.service.coordinator.supervision import Exited
from shoal.service.reconciler.diagnosis import diagnose

ENDING = "\n\nBlock b1: worker 0 exited with status 1"


@pytest.mark.parametrize(
    ("words", "reason", "retries"),
    [
        ("Traceback\nValueError: bad", "The script failed: ValueError: bad", 9),
        ("Traceback\ntorch.OutOfMemoryError: CUDA out of memory. Tried", "Out of memory.", 1),
        (
            "RuntimeError: CUDA error: out of memory\nFor debugging consider\nCompile with",
            "Out of memory.",
            1,
        ),
        (
            "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. 4.00 GiB allowed; Of",
            "Out of memory. Lower the batch (with a Loop, `micro_batch`), or raise `workers.gpus`",
            1,
        ),
        ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.", "Out of memory.", 1),
    ],
)
def test_a_failure_is_named(words, reason, retries):
    found, allowed = diagnose(words + ENDING, 9)
    assert (found[: len(reason)], allowed) == (reason, retries)


def test_a_loss_that_works_only_without_the_gpus_default_autocast_is_named_with_its_cure():
    with FakeTensorMode():
        chances = torch.empty(2, device="cuda")
        torch.set_autocast_enabled("cuda", True)  # `torch.autocast` would not, for want of a GPU.
        try:
            with pytest.raises(RuntimeError) as raised:
                torch.nn.BCELoss()(chances, chances)
        finally:
            torch.set_autocast_enabled("cuda", False)
    reason, retries = diagnose(f"Traceback\nRuntimeError: {raised.value}{ENDING}", 9)
    assert ("bf16=False" in reason, retries) == (True, 0)


def test_a_kill_is_the_scripts_failure_only_if_it_was_for_want_of_memory():
    def error_after_a_kill(out_of_memory):
        block = BlockHandle("b1", 1, supervisors={0: SupervisorHandle(1, None, None, 0, 0)})
        block.note_exit(0, Exited(-signal.SIGKILL, False, out_of_memory))
        return block.script_error()

    assert error_after_a_kill(False) is None
    assert diagnose(error_after_a_kill(True), 0)[0].startswith("Out of memory.")
