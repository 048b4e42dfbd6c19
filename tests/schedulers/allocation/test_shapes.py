"""Where the blocks of a sharded job go."""

from dataclasses import replace

import pytest

from shoal.schedulers import POLICY_NAMES, Job, Node, Pool, Quota, Resources, Tenant, refusal
from tests.support.snapshots import cpu_nodes, decide, holding, sizes


def sharded(per_block, least=1, most=1, name="a", **fields):
    bounds = {"min_workers": least * per_block, "max_workers": most * per_block}
    return Job(name, sharded=True, per_block=per_block, **bounds, **fields)


def nodes_of(*slots):
    return tuple(Node(f"n{i}", Resources(cpus=count)) for i, count in enumerate(slots))


@pytest.mark.parametrize("elastic", [True, False])
@pytest.mark.parametrize(
    ("per_block", "slots", "parts"),
    [
        (4, (2, 2, 8), [4]),
        (12, (8, 8, 8), [6, 6]),
        (8, (3, 3, 3, 3), [2, 2, 2, 2]),
        (3, (2, 2, 2), [1, 1, 1]),
        (3, (2, 2), [2, 1]),
        (4, (1, 3), [3, 1]),
    ],
)
def test_a_block_has_equal_parts_on_the_fewest_nodes_or_else_unequal_ones(per_block, slots, parts, elastic):
    (layout,) = decide([sharded(per_block, elastic=elastic)], nodes_of(*slots)).jobs["a"].start
    assert list(layout.values()) == parts


def test_the_shape_is_one_in_which_the_minimum_fits_and_later_blocks_keep_it():
    decided = decide([sharded(4, 2, 2)], nodes_of(4, 2, 2)).jobs["a"]
    assert decided.start == ({"n0": 2, "n1": 2}, {"n0": 2, "n2": 2})
    job = sharded(2, most=3, blocks=holding({"n0": 1, "n1": 1}))
    assert decide([job], nodes_of(1, 1, 4, 1)).jobs["a"].start == ({"n2": 1, "n3": 1},)


@pytest.mark.parametrize("policy", POLICY_NAMES)
def test_what_is_no_whole_block_goes_to_another_job(policy):
    jobs = [sharded(3, most=4), Job("b", max_workers=2, submitted_at_s=1)]
    assert sizes(decide(jobs, cpu_nodes(2, 4), policy)) == {"a": 6, "b": 2}
    ceiling = (Tenant("default", ceiling=Quota(cpus=5)),)
    assert sizes(decide(jobs, cpu_nodes(2, 4), policy, tenants=ceiling)) == {"a": 3, "b": 2}


def test_a_lost_node_ends_its_block_alone_and_a_shrink_takes_a_whole_one():
    job = sharded(4, most=2, blocks=holding({"n0": 2, "n1": 2}, {"n2": 2, "n3": 2}))
    decided = decide([job], cpu_nodes(3)).jobs["a"]
    assert (decided.keep, decided.start) == (("b0",), ())
    assert decided.reason == (
        "Has 4 of up to 8 workers, in blocks of 4 on 2 nodes each: "
        "the open nodes that suit it hold only 1 such block."
    )
    plan = decide([job, Job("b", max_workers=3)], cpu_nodes(4))
    assert (plan.jobs["a"].keep, sizes(plan)) == (("b0",), {"a": 4, "b": 3})


def test_borrowed_workers_are_moved_to_clear_a_node_for_a_block():
    spread = Job("spread", max_workers=2, per_block=1, blocks=holding({"n0": 1}, {"n1": 1}))
    plan = decide([spread, sharded(2)])
    assert (plan.jobs["a"].start, plan.jobs["spread"].start) == (({"n1": 2},), ({"n0": 1},))


def test_nodes_are_asked_for_by_whole_blocks_less_those_that_have_come():
    def wanted(job, present, most):
        nodes = cpu_nodes(present, 3, pool="more") + nodes_of(0, 0, 0, 0, 0)[4:]
        return decide([job], nodes, pools=(Pool("more", Resources(cpus=3), most),)).nodes_wanted

    assert [wanted(sharded(4), present, 9) for present in range(3)] == [{"more": 2}, {"more": 1}, {}]
    assert wanted(sharded(2, 3, 3), 0, 9) == {"more": 3}
    growing = sharded(4, most=2, blocks=holding({"n0": 2, "n1": 2}))
    assert [wanted(growing, 2, most) for most in (3, 4)] == [{}, {"more": 2}]


def test_a_job_whose_blocks_could_never_lie_alike_is_refused():
    job, nodes = sharded(4, 2, 2), nodes_of(5, 3)
    assert refusal(job, Tenant("default"), nodes) == (
        "The job needs 8 workers of 1 CPU, in blocks of 4 that all lie alike on their nodes, "
        "but there is room for 1 such block on 2 nodes."
    )
    assert refusal(job, Tenant("default"), nodes, [Pool("more", Resources(cpus=4), 1)]) is None
    assert refusal(replace(job, min_workers=4), Tenant("default"), nodes) is None
