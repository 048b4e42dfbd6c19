"""A job whose workers are forked processes that run a function: real signals and exits, in milliseconds.

Each worker's supervisor is a thread here, which does no more than report its exit and store its files.
"""

import atexit
import gc
import io
import itertools
import multiprocessing
import os
import random
import sys
import threading
import traceback
from contextlib import suppress

import numpy as np
import torch

from shoal.protocol.channel import Channel, Decoder
from shoal.protocol.worker_settings import VARIABLE, WorkerSettings
from shoal.service.coordinator import supervision as s
from shoal.service.runtime.node.environment import reserve_port
from shoal.storage.output_folder import OutputFolder
from shoal.storage.stores import Storage, output_prefix
from shoal.trainers.seeds import seed_what_is_unseeded
from tests.support.polling import JOB_ID, SECRET, Poller

forking = multiprocessing.get_context("forkserver")
_preloaded = []


def preload(*modules):
    """Spares each worker a slow import. Call it when tests are collected, before any has forked."""
    _preloaded.extend(modules)
    forking.set_forkserver_preload(_preloaded)


preload("pytest", "torch._dynamo", __name__, "tests.support.generated_script")


def start(folder, script, arguments, settings=None, variables=None):
    """Runs `script(*arguments)` in `folder` as a fresh interpreter would. Its errors go to the file `log`."""
    folder.mkdir(parents=True, exist_ok=True)
    process = forking.Process(
        target=_run, args=[folder, script, arguments, settings, variables], daemon=False
    )
    process.start()
    # Or each later start would poll it too, and of two threads that read its status, one gets 255.
    multiprocessing.process._children.discard(process)
    return process


def _run(folder, script, arguments, settings, variables):
    gc.freeze()  # Walking the fork server's objects would copy all of its memory.
    os.chdir(folder)
    os.environ.update(variables or {})
    sys.stdout = sys.stderr = open("log", "w", buffering=1)  # noqa: SIM115
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    torch.default_generator.seed()
    np.random.set_bit_generator(np.random.MT19937())
    random.seed()
    if settings:
        (folder / "settings.json").write_text(settings.model_dump_json())
        os.environ[VARIABLE] = str(folder / "settings.json")
        # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
        os.environ.update(NCCL_HOSTID=str(os.getpid()), NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        seed_what_is_unseeded()
    code = 0
    atexit._clear()
    try:
        script(*arguments)
    except SystemExit as exit:
        code = exit.code or 0
    except Exception as error:
        code, sys.last_value = 1, error
        traceback.print_exc()
    atexit._run_exitfuncs()
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(code)


class ForkedJob(Poller):
    def __init__(self, folder, script, *arguments, attempt=1, newest_checkpoint=None, storage=None, **spec):
        super().__init__(storage or folder / "storage", attempt, newest_checkpoint, **spec)
        self.folder = folder
        self.processes = {}
        """Of each block, by rank."""
        self._script, self._arguments = script, arguments
        self._numbers = itertools.count()
        self._supervisors = []
        self._ports = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.server.close()
        for thread in self._supervisors:
            thread.join()
        for port in self._ports.values():
            port.close()

    def add(self, size=1, *arguments, storage=None, site=None):
        """Starts a block, whose script may get other arguments than the job's, or its node other storage."""
        block = f"b{self.settings.attempt}.{next(self._numbers)}"
        (self.folder / block).mkdir(parents=True)
        self._ports[block] = reserve_port("127.0.0.1")
        self.processes[block] = [
            self._start(block, rank, size, arguments or self._arguments, storage, site)
            for rank in range(size)
        ]
        self.until(lambda status: any(one.block == block for one in status.blocks) or status.outcome)
        return block

    def join(self, *sizes):
        return [self.until_block(self.add(size), "training").block for size in sizes]

    def finish(self):
        return self.until(lambda status: status.outcome and not status.records.more)

    def output(self, name):
        with Storage(self.settings.storage).read(f"{output_prefix(JOB_ID)}/{name}") as file:
            return file.read()

    def result(self):
        """What the leader gave to `keep`."""
        return torch.load(io.BytesIO(self.output("result.pt")), weights_only=False)

    def _start(self, block, rank, size, arguments, storage, site):
        own = self.folder / block / str(rank)
        settings = WorkerSettings(
            job_id=JOB_ID,
            coordinator=self.server.address,
            secret=SECRET,
            block=block,
            rank=rank,
            size=size,
            params=self.spec.params,
            storage=str(storage or self.settings.storage),
            output_dir=own / "output",
            block_dir=self.folder / block,
            first_workers=self.spec.workers.min,
            hang_after_s=self.spec.hang_after_s,
            start_from=(source := self.spec.start_from) and (source.job, source.checkpoint),
            sharded=self.spec.workers.sharded,
            federated=self.spec.federated,
            site=site,
        )
        OutputFolder.of_worker(settings).lay_out(self.settings.attempt, may_lead=rank == 0)
        world = as_torchrun(rank, size, self._ports[block]) if settings.sharded else None
        process = start(own, self._script, arguments, settings, world)
        # Not before: the first start waits for the fork server, and a caller that stays silent is dropped.
        channel = Channel(self.server.address, Decoder(s.Terminate))
        channel.send(s.Supervising(SECRET, block, rank, size, process.pid))
        ordered = threading.Event()
        threading.Thread(target=_obey, args=[channel, process, ordered], daemon=True).start()
        self._supervisors.append(
            threading.Thread(target=_supervise, args=[channel, process, settings, ordered])
        )
        self._supervisors[-1].start()
        return process


def as_torchrun(rank, size, port):
    """All ranks take the first GPU, if there is one."""
    host, number = port.getsockname()
    values = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": 0, "MASTER_ADDR": host, "MASTER_PORT": number}
    return {name: str(value) for name, value in values.items()} | {"GLOO_SOCKET_IFNAME": "lo"}


def _obey(channel, process, ordered):
    with suppress(OSError, ValueError):
        channel.receive()
    ordered.set()
    process.kill()


def _supervise(channel, process, settings, ordered):
    with suppress(OSError):
        while process.join(s.HEARTBEAT_S) or process.exitcode is None:
            channel.send(s.Heartbeat())
        channel.send(s.Exited(process.exitcode, terminated=ordered.is_set()))
        OutputFolder.of_worker(settings).store("killed" if process.exitcode < 0 else "idle")
        log = settings.output_dir.with_name("log")
        channel.send(s.Closing(log.read_text() if process.exitcode == 1 else None))
    process.join()
    channel.close()


def keep(loop, result):
    if loop.is_leader:
        torch.save(result, loop.output_dir / "result.pt")


def run_forked(folder, script, *arguments, blocks=(1, 1), **spec):
    """Runs a job at one size to its end, which is then its `last`."""
    spec = {"sync": {}, "workers": {"min": sum(blocks)}} | spec
    with ForkedJob(folder, script, *arguments, **spec) as job:
        job.join(*blocks[:-1])
        job.add(blocks[-1])
        job.last = job.finish()
    return job


def run_alone(folder, script, *arguments):
    """What the script keeps when it runs without Shoal."""
    process = start(folder, script, arguments)
    process.join()
    assert process.exitcode == 0, (folder / "log").read_text()
    return torch.load(folder / "output/result.pt", weights_only=False)


def run_under_torchrun(folder, size, script, *arguments):
    """What the script keeps when so many processes run it without Shoal."""
    with reserve_port("127.0.0.1") as port:
        worlds = [as_torchrun(rank, size, port) for rank in range(size)]
        processes = [start(folder / world["RANK"], script, arguments, None, world) for world in worlds]
        for process in processes:
            process.join()
    logs = "\n".join(path.read_text() for path in sorted(folder.glob("*/log")))
    assert not any(process.exitcode for process in processes), logs
    assert [path.parts[-3] for path in folder.glob("*/output/result.pt")] == ["0"]
    return torch.load(folder / "0/output/result.pt", weights_only=False)
