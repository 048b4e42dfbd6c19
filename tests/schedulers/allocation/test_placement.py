from dataclasses import replace

from shoal.schedulers import Job, Node, Resources, StepTiming
from tests.support.snapshots import GPU, cpu_nodes, decide, holding, measured, sizes


def test_blocks_are_at_most_a_node_and_half_the_job_unless_it_says_otherwise():
    def starts(nodes, **fields):
        return decide([Job("a", **fields)], nodes).jobs["a"].start

    assert starts(cpu_nodes(2, 2), max_workers=4) == ({"n0": 2}, {"n1": 2})
    assert starts(cpu_nodes(2, 8), max_workers=5) == ({"n0": 3}, {"n0": 2})
    assert starts(cpu_nodes(2, 8), max_workers=5, per_block=8) == ({"n0": 5},)
    assert starts(cpu_nodes(2, 2), min_workers=3, max_workers=4, elastic=False) == ({"n0": 2, "n1": 1},)


def test_a_shrink_keeps_the_whole_blocks_that_come_closest_and_replaces_one_it_cuts():
    job = Job("a", max_workers=4, blocks=holding({"n0": 3}, {"n1": 2}, {"n1": 2}))
    decided = decide([job], cpu_nodes(2, 4)).jobs["a"]
    assert (decided.keep, decided.start) == (("b1", "b2"), ())

    job = Job("a", min_workers=3, max_workers=3, blocks=holding({"n0": 2}, {"n1": 2}))
    decided = decide([job]).jobs["a"]
    assert (decided.keep, decided.start) == (("b0",), ({"n1": 1},))


def test_a_small_job_fills_a_used_node_and_leaves_the_whole_one():
    jobs = [Job("old", blocks=holding({"n1": 1})), Job("new")]
    assert decide(jobs).jobs["new"].start == ({"n1": 1},)


def test_a_job_that_lost_a_node_is_topped_up_to_its_minimum_or_stopped():
    job = Job("a", min_workers=3, max_workers=4, blocks=holding({"n0": 2}, {"gone": 2}))
    decided = decide([job]).jobs["a"]
    assert (decided.keep, decided.start) == (("b0",), ({"n1": 2},))
    decided = decide([job], cpu_nodes(1)).jobs["a"]
    assert (decided.workers, decided.keep) == (0, ())
    assert decided.reason == "Waiting for 3 workers: the open nodes that suit it hold only 2 workers."


def test_a_closed_node_keeps_its_blocks_and_gets_no_new_one():
    nodes = (Node("n0", Resources(cpus=4), closed=True), Node("n1", Resources(cpus=2)))
    decided = decide([Job("a", max_workers=8, blocks=holding({"n0": 2}))], nodes).jobs["a"]
    assert (decided.keep, decided.start) == (("b0",), ({"n1": 2},))


def test_a_job_that_can_run_anywhere_makes_way_for_one_that_cannot():
    nodes = (Node("a100", Resources(1, 8), "A100"), Node("t4", Resources(1, 8), "T4"))
    flexible, picky = Job("flexible", worker=GPU), Job("picky", worker=GPU, gpu_type="A100", submitted_at_s=1)
    plan = decide([flexible, picky], nodes)
    assert (plan.jobs["flexible"].start, plan.jobs["picky"].start) == (({"t4": 1},), ({"a100": 1},))
    assert sizes(decide([replace(flexible, labels={"zone": "x"}), picky], nodes)) == {
        "flexible": 0,
        "picky": 1,
    }


def test_spot_nodes_are_used_only_by_jobs_that_allow_them():
    nodes = (Node("spot", Resources(cpus=2), spot=True), Node("firm", Resources(cpus=2)))
    assert decide([Job("a", max_workers=4, allow_spot=False)], nodes).jobs["a"].start == ({"firm": 2},)


def test_borrowed_workers_are_moved_when_the_free_room_is_in_pieces():
    spread = Job("spread", max_workers=2, per_block=1, blocks=holding({"n0": 1}, {"n1": 1}))
    plan = decide([spread, Job("wide", worker=Resources(cpus=2))])
    assert sizes(plan) == {"spread": 2, "wide": 1}
    assert len(plan.jobs["spread"].keep) == 1


def test_a_node_that_one_job_avoids_keeps_its_blocks_and_is_open_to_others():
    wary = Job("wary", max_workers=8, per_block=4, blocks=holding({"n0": 1}), avoided=frozenset({"n0"}))
    plan = decide([wary, Job("other", min_workers=3, max_workers=3, per_block=3)], cpu_nodes(2, 4), "drf")
    assert (plan.jobs["wary"].keep, plan.jobs["wary"].start) == (("b0",), ({"n1": 4},))
    assert plan.jobs["other"].start == ({"n0": 3},)


def on_gpus(workers, *layouts, nodes=1, others=(), **fields):
    """What is kept and started for a job of this size that holds these blocks, on nodes of 8 GPUs."""
    job = Job("a", min_workers=workers, max_workers=workers, worker=GPU, blocks=holding(*layouts), **fields)
    decided = decide([*others, job], tuple(Node(f"n{i}", Resources(8, 8)) for i in range(nodes))).jobs["a"]
    return decided.keep, decided.start


def test_on_gpus_a_job_has_one_block_on_each_node():
    assert on_gpus(2) == ((), ({"n0": 2},))
    assert on_gpus(12, nodes=2) == ((), ({"n0": 8}, {"n1": 4}))
    assert on_gpus(6, {"n0": 4}) == on_gpus(6, {"n0": 8}) == ((), ({"n0": 6},))
    assert on_gpus(14, {"n0": 8}, {"n1": 4}, nodes=2) == (("b0",), ({"n1": 6},))
    assert on_gpus(10, {"n0": 8}, {"n1": 4}, nodes=2) == (("b0",), ({"n1": 2},))


def test_on_gpus_a_jobs_only_block_is_resized_on_another_node_if_one_has_room():
    assert on_gpus(6, {"n0": 4}, nodes=2) == on_gpus(6, {"n0": 8}, nodes=2) == ((), ({"n1": 6},))
    other = Job("other", min_workers=3, max_workers=3, worker=GPU, blocks=holding({"n1": 3}))
    assert on_gpus(6, {"n0": 4}, nodes=2, others=[other]) == ((), ({"n0": 6},))


def test_on_gpus_per_block_buys_cheap_resizing_with_more_blocks():
    assert on_gpus(6, {"n0": 4}, per_block=4) == (("b0",), ({"n0": 2},))
    assert on_gpus(8, {"n0": 4}, {"n0": 2}, per_block=4) == (("b0",), ({"n0": 4},))
    assert on_gpus(6, {"n0": 3}, per_block=4) == (("b0",), ({"n0": 3},))
    assert on_gpus(4, {"n0": 4}, {"n0": 4}, per_block=4) == (("b0",), ())


def test_a_block_of_gpus_is_restarted_only_for_growth_that_pays_for_it():
    def size(held, left_s):
        timings = (StepTiming(held, 1, 100, step_s=1.0),)
        job = measured("a", left_s, max_workers=8, worker=GPU, timings=timings, blocks=holding({"n0": held}))
        return sizes(decide([job], (Node("n0", Resources(8, 8)),)))["a"]

    assert [size(2, left_s=3600), size(2, left_s=60), size(7, left_s=300)] == [8, 2, 7]
