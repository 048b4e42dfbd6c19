"""Federated jobs on a scripted cluster, where three of five nodes hold a site's data and one more shares."""

from dataclasses import replace

import pytest
from pydantic import ValidationError

from shoal.errors import Invalid
from shoal.schedulers import POLICY_NAMES
from shoal.service.jobs import jobs
from shoal.service.runtime.interface import Node
from shoal.spec import SITE_LABEL, JobSpec
from tests.support.cluster import ADMIN, FakeCluster, scale, scripted_service, settle, submit

pytestmark = pytest.mark.slow

SITES = {"node-1": "north", "node-2": "south", "node-3": "west", "node-4": "west"}
FEDERATED = {"sites": ["north", "south", "west"]}


@pytest.fixture
def service(request, tmp_path):
    cluster = FakeCluster(nodes=5, slots=4)
    for node, site in SITES.items():
        cluster.nodes[node] = replace(cluster.nodes[node], labels={SITE_LABEL: site})
    with scripted_service(tmp_path, cluster, policy=getattr(request, "param", "shoal")) as service:
        yield service


def sites_of(service, job):
    """Each worker's site, which its block must also have been told."""
    told = {work.id: work.site for work in service.runtime.work.values()}
    sites = [service.runtime.nodes[worker.node].labels[SITE_LABEL] for worker in job.workers]
    assert sites == [told[worker.block] for worker in job.workers]
    return sorted(sites)


@pytest.mark.parametrize("service", POLICY_NAMES, indirect=True)
def test_each_site_gets_one_block_which_other_jobs_do_not_move(service):
    job = settle(service, submit(service, federated=FEDERATED, workers={"per_block": 2, "gpus": 0}))
    assert sites_of(service, job) == sorted(FEDERATED["sites"] * 2)
    assert len({worker.block for worker in job.workers}) == 3
    assert job.warnings == []
    assert settle(service, submit(service, workers={"min": 1, "max": 14})).workers
    assert settle(service, job.id).workers == job.workers


def test_a_job_that_fills_the_cluster_makes_room_at_the_sites(service):
    other = settle(service, submit(service, workers={"min": 1, "max": 20, "per_block": 1}))
    assert len(other.workers) == 20
    assert sites_of(service, settle(service, submit(service, federated=FEDERATED))) == FEDERATED["sites"]


def test_idle_blocks_elsewhere_do_not_draw_a_site_away(service):
    other = settle(service, submit(service, workers={"node_labels": {SITE_LABEL: "north"}}))
    service.runtime.coordinator(other.id).finish()
    assert settle(service, other.id).state == "succeeded"
    assert sites_of(service, settle(service, submit(service, federated=FEDERATED))) == FEDERATED["sites"]


@pytest.mark.parametrize("check", [False, True])
def test_a_lost_block_is_replaced_on_its_node(service, check):
    job = settle(service, submit(service, federated=FEDERATED, check=check))
    (lost,) = [worker for worker in job.workers if worker.node == "node-2"]
    service.runtime.coordinator(job.id).end(lost.block, "lost")
    after = settle(service, job.id)
    assert sites_of(service, after) == FEDERATED["sites"]
    assert [worker.node for worker in after.workers if worker not in job.workers] == ["node-2"]


def test_a_job_gives_up_its_blocks_while_a_site_has_no_node_and_resumes_when_one_comes(service):
    job = settle(service, submit(service, federated=FEDERATED))
    del service.runtime.nodes["node-2"]
    service.runtime.coordinator(job.id).progress(100, holding="waiting for site south")
    waiting = settle(service, job.id)
    assert (waiting.state, waiting.allocated) == ("queued", 0)
    assert waiting.reason == "Waiting for 3 workers, at 3 sites: no open node suits it at south."
    service.runtime.nodes["restarted"] = Node("restarted", 4, 0, 16, labels={SITE_LABEL: "south"})
    assert sites_of(service, settle(service, job.id)) == FEDERATED["sites"]


def test_what_could_never_be_placed_is_refused(service):
    with pytest.raises(Invalid, match="Site east has no node: none has the label shoal/site=east"):
        submit(service, federated={"sites": ["north", "east"]})
    with pytest.raises(Invalid, match="Site west needs a node that holds 5 workers of 1 CPU, and has none"):
        submit(service, federated={"sites": ["west"]}, workers={"per_block": 5})
    job = submit(service, federated=FEDERATED)
    with pytest.raises(Invalid, match=r"at each site, 3 in all, so `workers\.min` cannot be 1"):
        scale(service, job, max=1)
    assert jobs.get(service, ADMIN, job).spec.workers.max == 3


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"sync": "auto"}, "cannot have `sync.overlap` or `sync.fragments` or `sync.auto`"),
        ({"sync": {"local_steps": 2, "staleness": 1}}, "or `sync.staleness`"),
        ({"sync": {"warmup": 0.1}}, "cannot have `sync.warmup`"),
        ({"sync": {"local_steps": 4}}, "cannot have `sync.local_steps`"),
        ({"adaptive_batch": {"max": 64}}, "cannot have `adaptive_batch`"),
        ({"elastic": False}, "cannot have `elastic: false`"),
        ({"workers": {"sharded": True}}, "cannot have `workers.sharded`"),
        ({"command": None, "recipe": "image-classification"}, "cannot have a recipe"),
        ({"workers": 4}, "3 in all, so `workers.min` cannot be 4"),
        ({"federated": {"sites": ["north", "north"]}}, "north is listed twice"),
    ],
)
def test_a_spec_is_refused_what_cannot_be_federated(fields, error):
    with pytest.raises(ValidationError, match=error):
        JobSpec(**{"command": "python train.py", "federated": FEDERATED} | fields)


def test_a_federated_spec_has_no_warm_up_and_is_the_same_once_stored():
    spec = JobSpec(command="python train.py", federated=FEDERATED, workers={"per_block": 2})
    assert (spec.sync.warmup, spec.sync.for_adam().correct_adam, spec.size.min) == (0, None, 6)
    assert JobSpec.model_validate_json(spec.model_dump_json()).model_dump() == spec.model_dump()
    assert "federated" not in JobSpec(command="python train.py").model_dump()
