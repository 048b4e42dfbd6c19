"""Which errors lose a block to its hardware, and which are the script's. The texts are torch's own."""

import pytest

from shoal.protocol.messages import RoundPlan, Trained
from shoal.service.coordinator import supervision as s
from shoal.service.coordinator.block import BlockHandle
from shoal.service.coordinator.hardware import silent_abort, symptom_in
from shoal.service.coordinator.overdue import OverdueBlocks
from shoal.service.coordinator.rounds.discipline import ExactRound, SampleLease
from shoal.service.coordinator.rounds.transaction import Rounds
from shoal.sync_spec import Sync
from tests.service.coordinator.test_attempt import Bench

ECC = "torch.AcceleratorError: CUDA error: uncorrectable ECC error encountered"
ASSERT = "torch.AcceleratorError: CUDA error: device-side assert triggered"
GLOO = "[rank1]: RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:4242"
NCCL = "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:94, NCCL version 2.30.7\n"
NO_GPU = "RuntimeError: No CUDA GPUs are available"


@pytest.mark.parametrize(
    ("error", "of"),
    [
        (ECC, "device"),
        ("torch.AcceleratorError: CUDA error: unspecified launch failure", "device"),
        ("RuntimeError: CUDA error: no kernel image is available for execution on the device", "device"),
        ("RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED", "device"),
        (NO_GPU, "device"),
        (GLOO, "collective"),
        (NCCL + "ncclRemoteError: A call failed possibly due to a network error", "collective"),
        (NCCL + "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.", None),
        (
            NCCL + "ncclUnhandledCudaError: Call to CUDA function failed.\nCuda failure 2 'out of memory'",
            None,
        ),
        (ASSERT, None),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", None),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", None),
        ("torch.AcceleratorError: CUDA error: invalid device ordinal", None),
        ('[rank0]:     raise KeyError(name)  # no "CUDA error: ..."\n[rank0]: KeyError: 3', None),
    ],
)
def test_an_error_is_of_the_device_of_a_collective_or_of_the_script(error, of):
    symptom = symptom_in(error.splitlines(), has_gpus=True)
    assert (symptom and symptom.of) == of


@pytest.mark.parametrize(
    ("last_words", "is_hardware"),
    [
        ("Fatal Python error: Aborted", True),
        ("free(): invalid pointer", False),
        ("double free or corruption (!prev)", False),
        ("OMP: Error #15: Initializing libiomp5.so, but found libomp.so already initialized.", False),
        ("Fatal Python error: Cannot recover from stack overflow.", False),
    ],
)
def test_an_abort_for_a_bug_in_the_program_is_not_the_hardwares(last_words, is_hardware):
    assert bool(silent_abort([last_words])) == is_hardware


@pytest.mark.parametrize(
    ("exits", "ending", "blamed"),
    [
        ([(1, 1, GLOO), (0, 1, ECC)], "lost", [0]),
        ([(0, 75, f"[shoal] Another worker of this block is gone: {ECC}"), (1, 75, None)], "lost", [0]),
        ([(1, 1, GLOO), (0, 1, GLOO)], "lost", [None]),
        ([(1, 1, GLOO), (0, -9, None)], "lost", []),
        ([(1, 1, GLOO), (0, 1, "KeyError: 3")], "failed", []),
        ([(0, 1, "KeyError: 3"), (1, 1, ECC)], "failed", []),
        ([(1, 1, GLOO), (0, 0, None)], "failed", []),
        ([(0, 1, NO_GPU), (1, 1, NO_GPU)], "failed", []),  # The job has asked for none.
    ],
)
def test_a_block_is_judged_by_the_cause_and_not_by_the_first_to_exit(exits, ending, blamed):
    bench = Bench()
    for exit in exits:
        bench.exit(*exit)
    status = bench.status()
    [block] = status.blocks
    assert (block.ending, [block.fault.rank] if block.fault else []) == (ending, blamed)
    assert ("KeyError" in (status.error or "")) == ("KeyError" in str(exits))


@pytest.mark.parametrize(("error", "ending"), [(ECC, "lost"), (ASSERT, "failed")])
def test_an_error_is_found_above_an_aborts_frames_and_a_launchers_summary(error, ending):
    frames = [f"frame #{number}: c10d::ProcessGroupNCCL::Watchdog::run()" for number in range(30)]
    aborts = ["terminate called after throwing an instance of 'c10::Error'", f"  what():  {error}", *frames]
    for code, printed in [(-6, aborts), (1, [error, *frames, "errors.ChildFailedError:"])]:
        bench = Bench()
        bench.attempt.supervisor_said("b", 0, s.Printed(printed))
        bench.exit(0, code, "\n".join(printed[-20:]))
        bench.exit(1, 75)
        assert bench.status().blocks[0].ending == ending


def test_patience_is_for_blocks_that_move_and_grows_with_each_that_is_given_up():
    overdue, rounds = OverdueBlocks(hang_after_s=10), Rounds(Sync())
    rounds.members = [BlockHandle("leader", 1), BlockHandle("other", 1)]

    def waited_for(*late, moving=False):
        rounds.dealt += 1
        names = [block.name for block in rounds.members]
        leases = [SampleLease(name, range(2), [(0, 1)], 1) for name in names]
        for lease in leases:
            for rank in range(1 if lease.block in late else 2):
                lease.note_work(rank, Trained(1))
        rounds.open = [ExactRound(rounds.dealt, RoundPlan(2), 0, leases=leases)]
        for second in range(1000):
            if moving:
                overdue.note_moving(late[0])
            if found := overdue.after(1, rounds):
                assert tuple(found) == late
                return second - 1
        return None

    assert waited_for("leader", "other") is waited_for("other", moving=True) is None
    assert [waited_for(late) for late in ("leader", "leader", "other", "other")] == [40, 160, 10, 40]
