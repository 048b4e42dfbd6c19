"""A scripted cluster that is awkward to show: long names, many metrics, and nodes of every kind."""

import math
import time
from contextlib import contextmanager
from dataclasses import dataclass, replace

from shoal.service import cluster
from shoal.service.app import Service
from shoal.service.coordinator.control import Event
from shoal.service.identity.auth import authenticate
from shoal.service.jobs import jobs
from shoal.service.runtime.interface import Node
from shoal.spec import JobSpec
from shoal.wire import ClusterPatch
from tests.support.cluster import ADMIN, FakeCluster, scripted_service, settle
from tests.support.people import add_tenants, add_user
from tests.support.searches import finish, start_search, trial
from tests.support.served import store_checkpoint, store_output

TENANT = "speech-and-language-research-group-of-the-northern-laboratory"
MEMBER = "a-researcher-with-a-rather-long-user-name"
NAME = "fine-tune-the-multilingual-speech-encoder-on-the-second-release-of-the-corpus-with-seed-{}"
COMMAND = "python train.py " + " ".join(f"--option-{n} {n}" for n in range(20)) + " --seed {} --out output/"
METRIC = "validation/word_error_rate/by_language/without_punctuation/{}"
LONG_HOST = "ip-10-120-33-207.a-region-with-a-long-name.compute.internal"
LABEL = {"purpose of it": 'the "final" run'}


@dataclass
class Busy:
    service: Service
    member_token: str
    """Of a member of `TENANT` alone."""
    twins: list[str]
    """Two running jobs of one name, which differ in little. The first has had an eventful life."""
    waiting: str
    """It waits behind a rigid job."""
    search: str
    diverged: str
    """A trial that has succeeded with a loss of NaN."""


@contextmanager
def busy_cluster(folder):
    fake = FakeCluster(nodes=0)
    for node in (
        Node(
            "a" * 56,
            16,
            4,
            256,
            "NVIDIA-H100-80GB-HBM3",
            {"topology.kubernetes.io/zone": "north-1a" * 5},
            host=LONG_HOST,
        ),
        Node("b" * 56, 8, 2, 64, "L4", spot=True, host="spot-7"),
        Node("c" * 56, 8, 0, 32),
        Node("d" * 56, 8, 0, 32, spot=True),
    ):
        fake.nodes[node.id] = node
    with scripted_service(folder, fake) as service:
        add_tenants(service, TENANT, "vision")
        pool = {"name": "spot-l4", "cpus": 8, "gpus": 2, "spot": True, "max_nodes": 1}
        cluster.patch(service, ADMIN, ClusterPatch(prices={"gpu_hour": 2, "cpu_hour": 0.1}, pools=[pool]))
        token = add_user(service, MEMBER, **{TENANT: "member"}).secret

        def submit(caller, **fields):
            job_id = jobs.submit(service, caller, JobSpec(**{"command": "python train.py"} | fields)).id
            settle(service)
            return job_id

        member, one_gpu = authenticate(service, token), {"gpus": 1}
        twins = [
            submit(member, name=NAME.format(0), command=COMMAND.format(n), workers=one_gpu, **fields)
            for n, fields in enumerate(
                [{"params": {"lr": 0.05}, "labels": LABEL}, {"params": {"lr": "0.05"}}]
            )
        ]
        _live_through_much(service, twins[0])
        for job_id, accuracy in zip(twins, (0.99995, 0.99999), strict=True):
            _train(fake.coordinator(job_id), accuracy)
        submit(ADMIN, name="rigid", tenant="vision", elastic=False, workers={"min": 4, "gpus": 1})
        search = start_search(
            service, {"name": "sweep", "tenant": "vision", "workers": {"gpus": 0}}, trials=2
        )
        finish(service, search, 1, accuracy=math.nan, loss=math.nan)
        waiting = submit(member, name=NAME.format(1), workers={"min": 6, "gpus": 1})
        fake.nodes["d" * 56] = replace(fake.nodes["d" * 56], draining=True)
        settle(service)
        yield Busy(service, token, twins, waiting, search, trial(service, search, 1).id)


def _train(coordinator, accuracy):
    for samples in range(10, 501, 10):
        coordinator.report(samples, loss=math.exp(-samples / 200) + 1000 * (1 - accuracy))
    others = {METRIC.format(language): 0.1 for language in ("de", "en", "es", "fi", "fr", "it", "nl", "pt")}
    coordinator.report(500, accuracy=accuracy, **others)
    coordinator.progress(500, time_s={"compute": 30, "global_averaging": 4})


def _live_through_much(service, job_id):
    coordinator = service.runtime.coordinator(job_id)
    for kind, samples in [("joined", 100), ("paused", 300), ("restored", 300), ("lost", 301), ("lost", 302)]:
        coordinator.tell(kind, samples)
    coordinator.spool.add(Event(time.time(), "checkpoint", "Checkpoint 00001-000007 is damaged", 300))
    for number in range(250):
        coordinator.spool.add(Event(time.time(), "checkpoint", f"Saved checkpoint {number} in 0.1 s", 400))
    coordinator.say("a long line " * 40)
    store_output(service, job_id, "results.csv", b"1,2")
    store_checkpoint(service, job_id, "00001-000001", b"weights")
