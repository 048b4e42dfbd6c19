"""Small clusters for the schedulers' tests, and a way to carry a plan out."""

from dataclasses import replace

from shoal.schedulers import Block, Job, Node, Resources, Snapshot, StepTiming, policy_named

GPU = Resources(gpus=1, cpus=1)


def cpu_nodes(count=2, slots=2, **fields):
    return tuple(Node(f"n{i}", Resources(cpus=slots), **fields) for i in range(count))


def holding(*layouts, **fields):
    return tuple(Block(f"b{i}", layout, **fields) for i, layout in enumerate(layouts))


def measured(job_id, left_s, **fields):
    """A job that has run on one worker, and would need it for `left_s` more."""
    fields = {"max_workers": 4, "timings": (StepTiming(1, 1, 100, step_s=1.0),), "base_batch": 100} | fields
    return Job(job_id, budget_samples=fields.get("done_samples", 0) + left_s * 100, **fields)


def decide(jobs, nodes=None, policy="shoal", now_s=0, **fields):
    return policy_named(policy).plan(Snapshot(now_s, nodes or cpu_nodes(), tuple(jobs), **fields))


def sizes(plan):
    return {job_id: decided.workers for job_id, decided in plan.jobs.items()}


def carried_out(jobs, plan, now_s=0.0):
    """The jobs once the plan's blocks are running."""
    after = []
    for job in jobs:
        decided = plan.jobs[job.id]
        kept = [block for block in job.blocks if block.id in decided.keep]
        name = "+".join(block.id for block in job.blocks)
        new = [
            Block(f"{name}/{i}", layout, device=decided.device, started_at_s=now_s)
            for i, layout in enumerate(decided.start)
        ]
        after.append(replace(job, blocks=(*kept, *new)))
    return tuple(after)


def moves(jobs, plan):
    """The ids of the jobs whose blocks the plan changes."""
    return [j.id for j in jobs if plan.jobs[j.id].start or len(plan.jobs[j.id].keep) != len(j.blocks)]
