from shoal.schedulers import Job, Node, Resources
from tests.support.snapshots import GPU, decide, holding


def test_workers_of_other_sizes_are_not_counted_against_a_jobs_room():
    on_gpus = Job("on_gpus", worker=GPU, min_workers=2, max_workers=2, blocks=holding({"n0": 2}))
    on_cpus = Job("on_cpus", min_workers=5, max_workers=5, blocks=holding({"n0": 5}))
    waiting = Job("waiting", worker=GPU, min_workers=3, max_workers=3, submitted_at_s=1)
    plan = decide([on_gpus, on_cpus, waiting], (Node("n0", Resources(4, 16)),), "fifo", now_s=2)
    assert plan.jobs["waiting"].reason.startswith(
        "Waiting for 3 workers: the nodes that suit it have room for 4 of its workers, "
        "but other jobs hold 2 GPUs and 7 CPUs."
    )
