"""What must hold of every plan, on random clusters that are then disturbed."""

import math
import random
from collections import defaultdict
from dataclasses import replace
from functools import cache
from itertools import product

import pytest

from shoal.schedulers import (
    POLICY_NAMES,
    Job,
    MoveCosts,
    Node,
    Pool,
    Quota,
    Resources,
    Snapshot,
    StepTiming,
    StopRule,
    Tenant,
    policy_named,
)
from shoal.schedulers.allocation.fair_share import Fairness
from shoal.schedulers.resources import ROUNDING
from shoal.spec import SITE_LABEL
from tests.support.snapshots import GPU, carried_out, moves

SEEDS = range(40)
WITH_GUARANTEES = sorted(name for name in POLICY_NAMES if policy_named(name).fairness is Fairness.GUARANTEES)
WITH_USER_SHARES = sorted(set(POLICY_NAMES) - {"fifo"})
USERS = ("ann", "bo", "cy")
NONSENSE = (math.nan, math.inf, -math.inf, 0.0, -1.0, 1e-300, 1e300, 1.0, 50.0)


def with_reports(rng, job):
    curve = tuple((1000.0 * k, 1 / (1 + rng.uniform(0.9, 1.1) * k)) for k in range(1, rng.randint(1, 9)))
    workers = rng.randint(1, 4)
    return replace(
        job,
        budget_samples=10 ** rng.uniform(4, 7),
        done_samples=rng.uniform(0, 1e4),
        base_batch=64,
        batch_bounds=rng.choice([None, (64, 1024)]),
        noise_scale=rng.uniform(10, 1000),
        timings=(StepTiming(workers, rng.randint(1, workers), 64, 1 / workers + 0.2, rng.uniform(0, 0.2)),),
        losses=curve,
        stop=rng.choice([None, StopRule(curve, target=0.05), StopRule(curve, patience_samples=3000)]),
    )


def with_nonsense(rng, job):
    def number():
        return rng.choice(NONSENSE)

    curve = tuple((rng.choice([1000.0 * k, 1000.0 * k, number()]), number()) for k in range(12))
    return replace(
        job,
        budget_samples=number(),
        done_samples=number(),
        base_batch=rng.choice([0, 1, 10**12]),
        batch_bounds=rng.choice([None, (1, 10**9)]),
        noise_scale=number(),
        timings=tuple(
            StepTiming(rng.randint(0, 4), 1, rng.choice([0, 64]), number(), number()) for _ in range(4)
        ),
        losses=curve,
        stop=StopRule(curve, target=number(), patience_samples=rng.choice([None, 1000])),
    )


def as_sharded(rng, job):
    block, least = rng.choice([1, 2, 2, 3, 4, 6, 8]), rng.choice([1, 1, 2]) if job.elastic else 1
    most = least + rng.choice([0, 1, 5])
    return replace(job, sharded=True, per_block=block, min_workers=least * block, max_workers=most * block)


def as_part(rng, job):
    worker = job.worker._replace(gpus=rng.choice([0.1, 0.25, 1 / 3, 0.5, 0.5, 0.6, 0.75]))
    return replace(job, worker=worker, min_workers=1, max_workers=1, sharded=False, per_block=None)


def with_parts(rng, snapshot, step, mixed):
    """Adds jobs that share GPUs, enough to fill the cluster within a few steps."""
    new = [random_job(rng, f"p{step}-{i}", rng.choice("abc"), mixed) for i in range(rng.randint(2, 9))]
    return replace(snapshot, jobs=(*snapshot.jobs, *(as_part(rng, job) for job in new)))


def with_declarations(rng, snapshot):
    """Makes most new jobs rigid, with limits or resumable, and lets much time pass for those that run."""

    def declared(job):
        if job.blocks:
            return replace(job, ran_s=job.ran_s + rng.choice([1, 5000]))
        if job.ran_s or rng.random() < 0.2:
            return job
        limit_s, earlier_s = rng.choice([None, 100, 1e4, 1e6]), rng.choice([None, None, 300])
        resumable = rng.random() < 0.5
        return replace(job, elastic=False, resumable=resumable, time_limit_s=limit_s, earlier_run_s=earlier_s)

    now_s = snapshot.now_s + rng.choice([0, 600, 1e5])
    new = [random_job(rng, f"d{now_s}-{i}", rng.choice("abc"), False) for i in range(2)]
    new = [replace(job, submitted_at_s=now_s - rng.uniform(0, 900)) for job in new]
    return replace(snapshot, now_s=now_s, jobs=tuple(map(declared, (*snapshot.jobs, *new))))


def random_job(rng, name, tenant, mixed):
    least = rng.choice([1, 1, 1, 2, 3, 6])
    job = Job(
        name,
        tenant,
        priority=rng.choice([0, 0, 1]),
        submitted_at_s=rng.uniform(0, 1000),
        min_workers=least,
        max_workers=least + rng.choice([0, 1, 3, 12]),
        worker=GPU,
        elastic=rng.random() < 0.75,
        per_block=rng.choice([None, None, 1, 3]),
    )
    if not mixed:
        return job
    return replace(
        with_reports(rng, job) if rng.random() < 0.7 else job,
        worker=rng.choice([GPU, GPU, Resources(2, 2, 8), Resources(0, 3, 0), Resources(1, 1, 24)]),
        gpu_type=rng.choice([None, None, None, "A100"]),
        labels=rng.choice([{}, {}, {}, {"zone": "a"}]),
        allow_spot=rng.random() < 0.8,
        costs=MoveCosts(always_restarts=rng.random() < 0.2),
    )


def random_snapshot(rng, mixed):
    """Guarantees add up to no more than the cluster. `mixed` varies nodes and workers, and adds reports."""
    nodes = [Node(f"n{i}", Resources(4, 8, 64)) for i in range(rng.randint(2, 5))]
    if mixed:
        nodes = [
            replace(
                node,
                capacity=Resources(rng.choice([0, 1, 3, 4]), 8, 64),
                spot=rng.random() < 0.3,
                gpu_type=rng.choice(["T4", "A100"]),
                labels={"zone": rng.choice("ab")},
            )
            for node in nodes
        ]
    gpus = int(sum(node.capacity.gpus for node in nodes))
    tenants = tuple(
        Tenant(
            name,
            Quota(gpus=rng.randint(0, gpus // 3)),
            rng.choice([Quota(), Quota(gpus=gpus // 2), Quota(cpus=gpus // 2 + 1, memory_gb=60)]),
            weight=rng.choice([1, 1, 3]),
            usage=rng.random(),
        )
        for name in "abc"
    )
    jobs = tuple(random_job(rng, f"j{i}", rng.choice("abc"), mixed) for i in range(rng.randint(1, 7)))
    pools = (Pool("more", Resources(4, 8, 64), max_nodes=2),) if mixed and rng.random() < 0.3 else ()
    return Snapshot(1000.0, tuple(nodes), jobs, tenants, pools)


def with_users(rng, snapshot):
    """Gives the jobs that have none a user, and the tenants a ceiling for each user, which may be new."""
    ceilings = [Quota(), Quota(), Quota(gpus=3), Quota(gpus=6, cpus=5)]
    tenants = [
        replace(tenant, user_ceiling=rng.choice(ceilings), user_usage={"ann": rng.random()})
        for tenant in snapshot.tenants
    ]
    jobs = [
        job if job.user else replace(job, user=rng.choice(USERS), tenant=rng.choice("aab"))
        for job in snapshot.jobs
    ]
    return replace(snapshot, tenants=tuple(tenants), jobs=tuple(jobs))


@cache
def history(seed, policy, mixed, sharded=False, users=False, parts=False, declared=False):
    """Four snapshots with their plans. Between them jobs come and go, and nodes close or vanish."""
    rng = random.Random(seed)
    snapshot, steps = random_snapshot(rng, mixed), []
    for step in range(4):
        if sharded:
            jobs = [
                j if j.blocks or j.shares_gpu or rng.random() < 0.4 else as_sharded(rng, j)
                for j in snapshot.jobs
            ]
            snapshot = replace(snapshot, jobs=tuple(jobs))
        if declared:
            snapshot = with_declarations(rng, snapshot)
        if parts:
            snapshot = with_parts(rng, snapshot, step, mixed)
        if users:
            snapshot = with_users(rng, snapshot)
        plan = policy_named(policy).plan(snapshot)
        steps.append((snapshot, plan))
        jobs = [job for job in carried_out(snapshot.jobs, plan, snapshot.now_s) if rng.random() < 0.85]
        jobs += [random_job(rng, f"j{step}-{i}", rng.choice("abc"), mixed) for i in range(2)]
        nodes = snapshot.nodes
        if mixed:
            nodes = tuple(replace(node, closed=rng.random() < 0.15) for node in nodes if rng.random() < 0.93)
        snapshot = replace(snapshot, now_s=snapshot.now_s + 200, nodes=nodes, jobs=tuple(jobs))
    return steps


def parts_by_device(jobs):
    """A device is a tenant's own, so two tenants' parts on a node take two of its GPUs."""
    parts = defaultdict(list)
    for job in jobs:
        for block in job.blocks if job.shares_gpu else ():
            parts[job.tenant, *block.layout, block.device].append(job.worker.gpus)
    return parts


def devices_of(tenant, jobs):
    own = [job for job in jobs if job.tenant == tenant]
    return len(parts_by_device(own)) + sum(job.workers * job.worker.gpus for job in own if not job.shares_gpu)


def assert_sound(snapshot, plan):
    nodes = {node.id: node for node in snapshot.nodes}
    on_node = dict.fromkeys(nodes, Resources())
    of_tenant = {tenant.id: Resources() for tenant in snapshot.tenants}
    for job in carried_out(snapshot.jobs, plan):
        decided = plan.jobs[job.id]
        assert decided.workers == job.workers
        assert job.workers == 0 or job.min_workers <= job.workers <= job.most_workers
        assert not any(nodes[node].closed for layout in decided.start for node in layout)
        assert job.elastic or len(job.blocks) <= 1
        assert decided.batch is None or job.batch_bounds[0] <= decided.batch <= job.batch_bounds[1]
        assert decided.finishes_at_s is None or snapshot.now_s <= decided.finishes_at_s < math.inf
        assert any(character.isdigit() for character in decided.reason)
        of_tenant[job.tenant] = of_tenant[job.tenant].plus(job.worker, job.workers)
        if job.sharded:
            shapes = {tuple(sorted(block.layout.values())) for block in job.blocks}
            assert [sum(shape) for shape in shapes] in ([], [job.per_block])
        for block in job.blocks:
            if job.elastic and not job.sharded:
                assert len(block.layout) == 1
                assert 0 < block.workers <= (job.per_block or 99)
            for node, workers in block.layout.items():
                assert job.accepts(nodes[node])
                worker = job.worker._replace(gpus=0) if job.shares_gpu else job.worker
                on_node[node] = on_node[node].plus(worker, workers)
    after = carried_out(snapshot.jobs, plan)
    for (_, node, _), parts in parts_by_device(after).items():
        assert sum(parts) <= 1 + ROUNDING
        on_node[node] = on_node[node].plus(Resources(gpus=1))
    assert all(devices_of(tenant.id, after) <= tenant.ceiling.devices for tenant in snapshot.tenants)
    assert all(min(nodes[node].capacity.plus(used, -1)) >= 0 for node, used in on_node.items())
    assert all(min(tenant.ceiling.left(of_tenant[tenant.id])) >= -ROUNDING for tenant in snapshot.tenants)
    for tenant, user in product(snapshot.tenants, USERS):
        used = Resources()
        for job in snapshot.jobs:
            used = used.plus(
                job.worker, plan.jobs[job.id].workers * ((job.tenant, job.user) == (tenant.id, user))
            )
        assert min(tenant.user_ceiling.left(used)) >= -ROUNDING
    assert all(plan.nodes_wanted.get(pool.name, 0) <= pool.max_nodes for pool in snapshot.pools)


def as_federated(rng, job):
    sites, block = tuple(rng.sample("xyz", rng.randint(1, 3))), rng.randint(1, 2)
    size = len(sites) * block
    return replace(
        job, sites=sites, sharded=True, elastic=True, per_block=block, min_workers=size, max_workers=size
    )


@pytest.mark.parametrize("policy", POLICY_NAMES)
def test_a_federated_job_has_one_block_at_each_site_or_none_at_all(policy):
    placed = 0
    for seed in SEEDS:
        rng = random.Random(seed)
        snapshot = random_snapshot(rng, mixed=seed % 2)
        site_of = {node.id: "xyzx-"[number] for number, node in enumerate(snapshot.nodes)}
        nodes = tuple(replace(n, labels={**n.labels, SITE_LABEL: site_of[n.id]}) for n in snapshot.nodes)
        jobs = ()
        for step in range(4):
            new = [random_job(rng, f"j{step}-{i}", rng.choice("abc"), seed % 2) for i in range(2)]
            snapshot = replace(snapshot, nodes=nodes, jobs=(*jobs, new[0], as_federated(rng, new[1])))
            plan = policy_named(policy).plan(snapshot)
            assert_sound(snapshot, plan)
            jobs = carried_out(snapshot.jobs, plan)
            for job in (job for job in jobs if job.sites and job.blocks):
                sites = [site_of[node] for block in job.blocks for node in block.layout]
                assert sorted(sites) == sorted(job.sites)
                placed += 1
            jobs = tuple(replace(job, blocks=job.blocks[rng.random() < 0.3 :]) for job in jobs)
    assert placed > len(SEEDS)


def gpus_of(tenant, snapshot, plan):
    return sum(plan.jobs[job.id].workers * job.worker.gpus for job in snapshot.jobs if job.tenant == tenant)


@pytest.mark.parametrize("policy", POLICY_NAMES)
def test_plans_keep_to_capacity_ceilings_sizes_and_constraints(policy):
    for seed in SEEDS:
        for snapshot, plan in history(seed, policy, mixed=True):
            assert_sound(snapshot, plan)


@pytest.mark.parametrize("policy", POLICY_NAMES)
def test_on_gpus_a_job_has_one_block_on_a_node_however_it_has_been_resized(policy):
    for seed in SEEDS:
        for snapshot, plan in history(seed, policy, mixed=True):
            for job in carried_out(snapshot.jobs, plan):
                nodes = [node for block in job.blocks for node in block.layout]
                assert job.per_block or not job.worker.gpus or len(nodes) == len(set(nodes)), (seed, job.id)


@pytest.mark.parametrize("policy", POLICY_NAMES)
def test_sharded_jobs_get_whole_blocks_of_one_shape(policy):
    spanning = resized = 0
    for seed in SEEDS:
        for snapshot, plan in history(seed, policy, mixed=True, sharded=True):
            assert_sound(snapshot, plan)
            for decided in (plan.jobs[job.id] for job in snapshot.jobs if job.sharded):
                spanning += any(len(layout) > 1 for layout in decided.start)
                resized += bool(decided.keep and decided.start)
    assert spanning
    assert resized


@pytest.mark.parametrize("policy", POLICY_NAMES)
def test_no_worker_is_set_aside_for_a_sharded_job_that_it_does_not_get(policy):
    for seed in SEEDS:
        for snapshot, plan in history(seed, policy, mixed=False, sharded=True):
            for job in carried_out(snapshot.jobs, plan):
                assert "in pieces" not in plan.jobs[job.id].reason
                for block in job.blocks if job.sharded else ():
                    parts = set(block.layout.values())
                    assert parts == {{6: 3, 8: 4}.get(job.per_block, job.per_block)}  # On nodes of 4.


@pytest.mark.parametrize("policy", POLICY_NAMES)
def test_preferred_sizes_keep_to_them_too(policy):
    for seed in SEEDS:
        *_, (snapshot, _) = history(seed, policy, mixed=True)
        jobs = [replace(j, preferred_workers=min(j.max_workers, j.min_workers + 2)) for j in snapshot.jobs]
        snapshot = replace(snapshot, jobs=tuple(jobs))
        assert_sound(snapshot, policy_named(policy).plan(snapshot))


@pytest.mark.parametrize("policy", POLICY_NAMES)
def test_the_same_snapshot_gives_the_same_plan_whatever_came_before(policy):
    first = [pair for seed in SEEDS[:10] for pair in history(seed, policy, mixed=True)]
    for snapshot, plan in reversed(first):
        assert policy_named(policy).plan(snapshot) == plan


@pytest.mark.parametrize("policy", WITH_GUARANTEES)
def test_no_job_lacks_workers_that_its_tenants_guarantee_would_cover(policy):
    for seed in SEEDS:
        for snapshot, plan in history(seed, policy, mixed=False):
            for tenant in snapshot.tenants:
                unspent = tenant.guarantee.gpus - gpus_of(tenant.id, snapshot, plan)
                own = [job for job in snapshot.jobs if job.tenant == tenant.id]
                for job in own:
                    workers = plan.jobs[job.id].workers
                    # Its own tenant may keep room from it for an older job that the guarantee cannot hold.
                    held_back = not job.elastic and plan.jobs[job.id].cause == "reserved"
                    if workers < job.most_workers and not held_back:
                        assert unspent < max(1, job.min_workers - workers), (seed, job.id)


@pytest.mark.parametrize("policy", WITH_GUARANTEES)
def test_nonsense_reports_cost_no_other_tenant_its_share(policy):
    for seed in SEEDS:
        rng = random.Random(seed)
        jobs = tuple(
            Job(f"{t}{i}", t, max_workers=16, worker=GPU) for t in "ab" for i in range(rng.randint(1, 3))
        )
        honest = Snapshot(0, tuple(Node(f"n{i}", Resources(4, 8)) for i in range(4)), jobs)
        lying = replace(honest, jobs=tuple(with_nonsense(rng, j) if j.tenant == "a" else j for j in jobs))
        plan = policy_named(policy).plan(lying)
        assert gpus_of("b", lying, plan) >= gpus_of("b", honest, policy_named(policy).plan(honest)) > 0


@pytest.mark.parametrize("policy", POLICY_NAMES)
def test_plans_keep_to_users_ceilings(policy):
    at_ceiling = 0
    for seed in SEEDS:
        for snapshot, plan in history(seed, policy, mixed=True, sharded=seed % 2, users=True):
            assert_sound(snapshot, plan)
            at_ceiling += any(decided.cause == "user_ceiling" for decided in plan.jobs.values())
    assert at_ceiling > len(SEEDS)


@pytest.mark.parametrize("policy", POLICY_NAMES)
def test_no_shared_gpu_is_overfilled_or_has_two_tenants_and_every_part_granted_is_placed(policy):
    shared = 0
    for seed in SEEDS:
        for snapshot, plan in history(seed, policy, seed % 4 > 0, seed % 3 == 0, seed % 2, parts=True):
            assert_sound(snapshot, plan)
            assert not any("in pieces" in plan.jobs[j.id].reason for j in snapshot.jobs if j.shares_gpu), seed
            shared += sum(len(on) > 1 for on in parts_by_device(carried_out(snapshot.jobs, plan)).values())
    assert shared > len(SEEDS)


@pytest.mark.parametrize("policy", WITH_GUARANTEES)
def test_other_tenants_parts_cost_no_tenant_a_guaranteed_gpu(policy):
    for seed in SEEDS[:15]:
        for snapshot, plan in history(seed, policy, mixed=False, parts=True):
            # Where placing packs the parts tighter than granting did, the next decision hands out the rest.
            packed = replace(snapshot, jobs=carried_out(snapshot.jobs, plan))
            plan = policy_named(policy).plan(packed)
            after = carried_out(packed.jobs, plan)
            guarantees = {tenant.id: tenant.guarantee.gpus for tenant in snapshot.tenants}
            for job in after:
                if not job.workers and plan.jobs[job.id].cause not in ("reserved", "ceiling"):
                    assert guarantees[job.tenant] - devices_of(job.tenant, after) < job.min_workers, seed


@pytest.mark.parametrize("mixed", [False, True])
def test_an_undisturbed_cluster_with_shared_gpus_comes_to_rest(mixed):
    for seed in (*SEEDS, 185):  # In the last, a waiting job fits on a guaranteed GPU, and a running one not.
        *_, (snapshot, plan) = history(seed, "shoal", mixed, seed % 3 == 0, seed % 2, parts=True)
        for _ in range(4):
            snapshot = replace(snapshot, jobs=carried_out(snapshot.jobs, plan))
            plan = policy_named("shoal").plan(snapshot)
        assert not moves(snapshot.jobs, plan), seed


@pytest.mark.parametrize("mixed", [False, True])
def test_plans_with_time_limits_and_resumable_jobs_are_sound_and_come_to_rest(mixed):
    stopped = 0
    for seed in SEEDS:
        for snapshot, plan in history(
            seed, "shoal", mixed, users=seed % 2, parts=seed % 5 == 0, declared=True
        ):
            assert_sound(snapshot, plan)
            stopped += sum(
                bool(j.resumable and j.blocks and not plan.jobs[j.id].workers) for j in snapshot.jobs
            )
        for _ in range(4):
            snapshot = replace(snapshot, jobs=carried_out(snapshot.jobs, plan, snapshot.now_s))
            plan = policy_named("shoal").plan(snapshot)
        assert not moves(snapshot.jobs, plan), seed
    assert stopped > len(SEEDS) / 4


def crowded_tenant(rng, **fields):
    """One tenant, whose users could each fill the cluster. The first has many more jobs, and older ones."""
    nodes = tuple(Node(f"n{i}", Resources(4, 8, 64)) for i in range(rng.randint(2, 4)))
    users = [USERS[0]] * 20 + [user for user in USERS for _ in range(16)]
    jobs = (Job(f"j{i}", user=user, submitted_at_s=i, worker=GPU, **fields) for i, user in enumerate(users))
    return Snapshot(100.0, nodes, tuple(jobs))


def workers_by_user(snapshot, plan):
    return [sum(plan.jobs[job.id].workers for job in snapshot.jobs if job.user == user) for user in USERS]


@pytest.mark.parametrize("policy", WITH_USER_SHARES)
def test_users_start_as_many_jobs_as_each_other_however_many_they_submit(policy):
    for seed in SEEDS[:10]:
        snapshot = crowded_tenant(random.Random(seed), elastic=seed % 2)
        held = workers_by_user(snapshot, policy_named(policy).plan(snapshot))
        assert sum(held) == snapshot.capacity.gpus
        assert max(held) - min(held) <= 1, seed


@pytest.mark.parametrize("policy", WITH_USER_SHARES)
def test_users_grow_to_equal_shares_however_many_jobs_they_run(policy):
    for seed in SEEDS[:10]:
        rng = random.Random(seed)
        users = [*USERS, *[USERS[0]] * rng.randint(1, 3)]
        jobs = [Job(f"j{i}", user=user, max_workers=16, worker=GPU) for i, user in enumerate(users)]
        snapshot = Snapshot(0, tuple(Node(f"n{i}", Resources(4, 8)) for i in range(3)), tuple(jobs))
        held = workers_by_user(snapshot, policy_named(policy).plan(snapshot))
        assert held == [4, 4, 4], seed


@pytest.mark.parametrize("policy", POLICY_NAMES)
def test_no_running_job_is_stopped_for_another_users_share(policy):
    for seed in SEEDS[:10]:
        everyone = crowded_tenant(random.Random(seed), elastic=seed % 2, max_workers=1 + seed % 3)
        alone = replace(everyone, jobs=everyone.jobs[:36])
        running = carried_out(alone.jobs, policy_named(policy).plan(alone))
        plan = policy_named(policy).plan(replace(everyone, jobs=running + everyone.jobs[36:]))
        assert all(plan.jobs[job.id].workers for job in running if job.blocks), seed


@pytest.mark.parametrize("policy", POLICY_NAMES)
def test_users_change_no_size_under_fifo_or_where_a_tenant_has_only_one(policy):
    for seed in SEEDS[:10]:
        for snapshot, plan in history(seed, policy, mixed=True):
            users = [job.id if policy == "fifo" else job.tenant for job in snapshot.jobs]
            jobs = tuple(replace(job, user=user) for job, user in zip(snapshot.jobs, users, strict=True))
            assert policy_named(policy).plan(replace(snapshot, jobs=jobs)) == plan


@pytest.mark.parametrize("users", [False, True])
@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("mixed", [False, True])
def test_an_undisturbed_cluster_comes_to_rest(mixed, sharded, users):
    for seed in SEEDS:
        *_, (snapshot, plan) = history(seed, "shoal", mixed=mixed, sharded=sharded, users=users)
        for _ in range(4):
            snapshot = replace(snapshot, jobs=carried_out(snapshot.jobs, plan))
            plan = policy_named("shoal").plan(snapshot)
        assert not moves(snapshot.jobs, plan), seed
