"""Jobs with a part of a GPU: where they go, what they count for, and the nodes that they ask for."""

import pytest

from shoal.schedulers import Block, Job, Node, Pool, Quota, Resources, Tenant, refusal
from tests.support.snapshots import GPU, carried_out, decide, holding, moves, sizes


def nodes(*gpus, cpus=16):
    return tuple(Node(f"n{i}", Resources(count, cpus)) for i, count in enumerate(gpus))


def part(name, gpus, on=None, **fields):
    blocks = (Block(name, {on[0]: 1}, device=on[1]),) if on else ()
    return Job(name, **{"worker": Resources(gpus, 1), "elastic": False, "blocks": blocks} | fields)


def parts(count, gpus, tenant="default"):
    return [part(f"{tenant}{i}", gpus, tenant=tenant) for i in range(count)]


def devices(jobs, plan):
    after = carried_out(jobs, plan)
    return {job.id: (*block.layout, block.device) for job in after for block in job.blocks}


@pytest.mark.parametrize(("gpus", "running"), [(0.6, 2), (0.5, 4), (1 / 3, 6), (0.1, 20)])
def test_a_device_holds_parts_up_to_one(gpus, running):
    plan = decide(parts(25, gpus), nodes(2, cpus=32))
    assert sum(sizes(plan).values()) == running
    assert "neither a free GPU nor one that tenant default shares has room" in plan.jobs["default24"].reason


def test_two_tenants_never_share_a_device():
    jobs = [part("a", 0.25, ("n0", 0), tenant="a"), part("b", 0.25, tenant="b")]
    assert sizes(decide(jobs, nodes(1))) == {"a": 1, "b": 0}


def test_two_half_free_devices_do_not_make_a_whole_one():
    jobs = [part("a", 0.5, ("n0", 0)), part("b", 0.5, ("n0", 1)), Job("whole", worker=GPU)]
    plan = decide(jobs, nodes(2))
    assert not plan.jobs["whole"].workers
    assert not moves(jobs, plan)


def test_a_part_joins_the_fullest_device_that_holds_it():
    held = [part("a", 0.25, ("n0", 0)), part("b", 0.5, ("n1", 0)), part("c", 0.75, ("n1", 1))]
    jobs = [*held, part("new", 0.5)]
    assert devices(jobs, decide(jobs, nodes(4, 4)))["new"] == ("n1", 0)


def test_parts_that_come_together_are_packed_largest_first():
    jobs = [part(str(i), gpus) for i, gpus in enumerate([0.3, 0.3, 0.7, 0.7])]
    assert len(set(devices(jobs, decide(jobs, nodes(4))).values())) == 2


def test_a_further_device_leaves_whole_nodes_free_unless_it_could_not_be_filled():
    for cpus, node in ((1, "n1"), (15, "n0")):
        jobs = [Job("whole", worker=Resources(1, cpus), blocks=holding({"n1": 1})), *parts(4, 0.25)]
        assert set(devices(jobs, decide(jobs, nodes(4, 4))).values()) == {("n1", 0), (node, 0)}


def test_a_guarantee_covers_devices_and_not_the_sum_of_the_parts():
    tenants = (Tenant("a", Quota(gpus=2)), Tenant("b", Quota(gpus=1)))
    jobs = [part(f"a{i}", 0.25, ("n0", i), tenant="a") for i in range(3)] + [Job("b", "b", worker=GPU)]
    plan = decide(jobs, nodes(3), tenants=tenants)
    assert set(sizes(plan).values()) == {1}
    assert len({at for job, at in devices(jobs, plan).items() if job != "b"}) == 2
    assert len(moves(jobs, plan)) == 2


def test_only_the_jobs_that_lose_their_device_to_a_guarantee_are_moved():
    jobs = [part(f"a{i}", 0.5, (f"n{i // 2}", 0), tenant="a", submitted_at_s=i) for i in range(8)]
    jobs.append(Job("b", "b", worker=GPU))
    plan = decide(jobs, nodes(1, 1, 1, 1), tenants=(Tenant("b", Quota(gpus=1)),))
    assert moves(jobs, plan) == ["a6", "a7", "b"]


def test_tenants_get_equal_numbers_of_devices_whatever_the_size_of_their_parts():
    plan = decide([*parts(8, 0.51, "a"), *parts(16, 0.5, "b")], nodes(8, cpus=64))
    running = [job[0] for job, workers in sizes(plan).items() if workers]
    assert (running.count("a"), running.count("b")) == (4, 8)


@pytest.mark.parametrize(
    ("ceiling", "gpus", "running", "uses"),
    [
        (0.5, 0.25, 2, "0.5 GPUs and 2 CPUs, on 1 device"),
        (1, 0.25, 4, "1 GPU and 4 CPUs"),
        (2, 0.6, 2, "1.2 GPUs and 2 CPUs, on 2 devices"),
    ],
)
def test_a_ceiling_limits_both_the_parts_and_their_devices(ceiling, gpus, running, uses):
    tenants = (Tenant("default", ceiling=Quota(gpus=ceiling)),)
    pools = (Pool("more", Resources(4, 16), max_nodes=2),)
    plan = decide([*parts(6, gpus), Job("whole", worker=GPU)], nodes(4), tenants=tenants, pools=pools)
    assert sum(sizes(plan).values()) == running
    assert f"uses {uses}, and its ceiling" in plan.jobs["default5"].reason
    assert not plan.nodes_wanted


def test_a_higher_priority_takes_the_room_of_one_job_on_a_full_device():
    jobs = [part("a", 0.5, ("n0", 0)), part("b", 0.5, ("n0", 0)), part("urgent", 0.5, priority=1)]
    assert moves(jobs, decide(jobs, nodes(1))) == ["b", "urgent"]


@pytest.mark.parametrize(
    ("jobs", "wanted"),
    [
        (parts(8, 0.25), 1),
        (parts(3, 0.6), 2),
        ([*parts(1, 0.25, "a"), *parts(1, 0.25, "b"), *parts(1, 0.25, "c")], 2),
        ([*parts(1, 0.5, "a"), *parts(1, 0.5, "b"), Job("whole", worker=GPU)], 2),
        (parts(9, 0.1), 2),  # For their CPUs.
        (parts(20, 0.9), 5),
    ],
)
def test_as_many_nodes_are_asked_for_as_the_parts_then_fill(jobs, wanted):
    pools = (Pool("more", Resources(2, 8), max_nodes=5),)
    assert decide(jobs, nodes(0), pools=pools).nodes_wanted == {"more": wanted}
    assert sum(sizes(decide(jobs, nodes(*[2] * wanted, cpus=8))).values()) == min(len(jobs), 10)


def test_a_part_needs_a_node_with_a_gpu():
    tenant = Tenant("default", ceiling=Quota(gpus=0.5))
    assert refusal(part("a", 0.5), tenant, nodes(1)) is None
    assert "A worker needs 0.5 GPUs" in refusal(part("a", 0.5), tenant, nodes(0))


def test_a_running_part_is_not_packed_away_for_a_job_without_a_guarantee():
    jobs = [part(f"a{i}", 0.25, ("n0", i), tenant="a") for i in range(2)] + [Job("b", "b", worker=GPU)]
    assert not moves(jobs, decide(jobs, nodes(2), tenants=(Tenant("a", Quota(gpus=1)),)))
