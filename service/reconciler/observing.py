"""Brings the rows of nodes, blocks and assignments up to what the cluster and the coordinators show."""

from dataclasses import replace

from shoal.service.active.rows import ActiveRows
from shoal.service.coordinator.control import BlockStatus, Status
from shoal.service.db import scheduler_inputs, tables
from shoal.service.db.vault import Vault
from shoal.service.reconciler import backoff, hardware_faults, masking, records, to_stored
from shoal.service.reconciler.polling import PollResult, PollResults
from shoal.service.runtime.interface import BlockView, ClusterView
from shoal.service.telemetry import prometheus
from shoal.text import node_name

START_DEADLINE_S = 600
RETIRE_DEADLINE_S = 300
SAVE_DEADLINE_S = 3600
"""For a job's last blocks, while they write the checkpoint without which their work is lost."""
_KILL_DEADLINE_S = 10
_STOP_DEADLINE_S = 20


def record_reports(rows: ActiveRows, polls: PollResults, vault: Vault) -> PollResults:
    """Records what the coordinators said. This goes first, since they know best why a block has ended.

    Returns the polls without any status that could not be recorded. Its outcome must not end the attempt,
    because the coordinator still holds the records that came with it, and will send them again.
    """
    recorded = rows.for_each(
        rows.jobs_with_attempts(),
        "record what it reported",
        lambda job: _record_report(rows, job, polls, vault),
    )
    usable = PollResults()
    for job_id, attempt in rows.attempts.items():
        usable[attempt.coordinator] = replace(polls.of(attempt), status=recorded.get(job_id))
        if status := recorded.get(job_id):
            prometheus.records.labels("metric_point").inc(len(status.records.metrics))
            prometheus.records.labels("log_line").inc(len(status.records.logs))
    return usable


def record_cluster(rows: ActiveRows, view: ClusterView, polls: PollResults, idle_block_s: float) -> None:
    """Records which nodes, coordinators and blocks the cluster has."""
    rows.replace_nodes({node.id: to_stored.node(node) for node in view.nodes})
    jobs = [job for job in rows.jobs.values() if job.id in rows.attempts or job.spec.workers.gpus is None]
    rows.for_each(jobs, "record its blocks' states", lambda job: _update_job(rows, job, view, polls))
    for block in rows.blocks.values():
        _update_block(rows, block, view.blocks.get(block.name), idle_block_s)


def _record_report(rows: ActiveRows, job: tables.Job, polls: PollResults, vault: Vault) -> Status | None:
    """Returns the status that was recorded, if the coordinator gave one that follows what is stored."""
    attempt = rows.attempts[job.id]
    poll = polls.of(attempt)
    if poll.mismatch:
        rows.forbid_growth(job)  # A new block could not talk to this coordinator either.
    if status := poll.status if poll.after == attempt.acknowledged else None:
        status = masking.masked(rows.session, vault, job.spec, status)
        records.store(rows, job, attempt, status.records)
        job.ran_s = status.ran_s
        if status.training:
            job.training = to_stored.training(status.training, job.training)
        attempt.storage_error, attempt.concluding = status.storage_error, _is_concluding(status)
        reported = {block.block: block for block in status.blocks}
        for assignment in rows.assignments(job):
            if assignment.name in reported:
                _record_block_status(rows, job, assignment, reported[assignment.name])
            elif attempt.concluding:
                rows.kill(assignment, "the job is ending")
    for assignment in rows.assignments(job):
        _enforce_deadlines(rows, assignment, poll)
    return status


def _is_concluding(status: Status) -> bool:
    # In a job that trains, a block may have finished although the code after the loop has to run again.
    finished = any(block.ending == "finished" for block in status.blocks)
    ending = status.error or (status.training.finishing if status.training else finished)
    # With no block left and no outcome, the code after the loop was lost and has to run again.
    return bool(status.outcome or (ending and any(block.state != "ended" for block in status.blocks)))


def _record_block_status(
    rows: ActiveRows, job: tables.Job, assignment: tables.Assignment, status: BlockStatus
) -> None:
    if assignment.phase == "retiring" and (assignment.reported_state, status.state) == ("training", "ending"):
        assignment.phase_at = rows.now  # However long it took to save, it now has its outputs to store.
    assignment.reported_state, assignment.pids = status.state, status.pids
    assignment.working = status.working and assignment.phase != "dead"
    if assignment.working and assignment.working_at is None:
        assignment.working_at, assignment.samples_at_start = rows.now, job.samples
        if job.spec.saves_on_sigterm and job.started_at is not None:
            rows.add_event(job, "resumed", f"Resumed on block {assignment.name}, with its stored outputs.")
    _measure_costs(rows, job, assignment, status)
    if status.ending == "lost":
        if status.fault and assignment.phase != "dead":
            hardware_faults.record(rows, job, assignment, status.fault)
        if not rows.is_concluding(job):
            backoff.count_block_loss(rows, assignment, status.reason, against_node=not status.fault)
        rows.kill(assignment, status.reason)
    if status.state == "ended":
        rows.end_assignment(assignment, keep_block=assignment.phase != "dead")
    elif status.notice:
        rows.retire(assignment, status.notice)


def _measure_costs(
    rows: ActiveRows, job: tables.Job, assignment: tables.Assignment, status: BlockStatus
) -> None:
    resumable = job.spec.saves_on_sigterm
    if assignment.launched_at and (status.state == "training" or (resumable and status.working)):
        took_s, assignment.launched_at = rows.now - assignment.launched_at, None
        job.start_cost_s = (min(took_s, START_DEADLINE_S) + (job.start_cost_s or took_s)) / 2
    if resumable and (assignment.phase, status.state, status.ending) == ("retiring", "ended", "retired"):
        took_s = min(rows.now - assignment.phase_at, RETIRE_DEADLINE_S)
        job.stop_cost_s = (took_s + (job.stop_cost_s or took_s)) / 2


def _enforce_deadlines(rows: ActiveRows, assignment: tables.Assignment, poll: PollResult) -> None:
    if assignment.block_id is None:
        return
    block, in_phase_s = rows.block_of(assignment), rows.now - assignment.phase_at
    # Time in which the coordinator could not be reached is not the block's fault.
    waited_s = min(in_phase_s, poll.answering_s)
    if assignment.phase == "dead":
        if block and in_phase_s > _KILL_DEADLINE_S:
            rows.stop_block(block)
        elif not block and waited_s > _KILL_DEADLINE_S:
            rows.end_assignment(assignment, keep_block=False)
    elif assignment.phase == "retiring":
        _enforce_retirement(rows, assignment, waited_s)
    elif len(assignment.pids) < len(assignment.nodes) and waited_s > START_DEADLINE_S:
        _declare_lost(rows, assignment, f"it did not start within {START_DEADLINE_S} s")


def _enforce_retirement(rows: ActiveRows, assignment: tables.Assignment, waited_s: float) -> None:
    """A job's last blocks hold the only copy of its newest weights, so they may wait for storage."""
    job = rows.jobs[assignment.job_id]
    staying = [one.reported_state for one in rows.assignments(job, "wanted", "superseded")]
    is_last = assignment.reported_state == "training" and "training" not in staying
    if is_last and rows.attempts[job.id].storage_error:
        assignment.phase_at = rows.now  # Its time starts when storage is back.
        return
    saving = is_last and job.training is not None and job.training.holding is not None
    has_loop = job.training is not None and job.unit == "samples"
    # Its script is killed when its grace period ends, so a long wait is for its outputs to be stored.
    storing = assignment.reported_state == "ending" and job.spec.saves_on_sigterm and not has_loop
    deadline_s = SAVE_DEADLINE_S if saving or storing else RETIRE_DEADLINE_S
    if waited_s > deadline_s:
        rows.kill(assignment, f"it did not retire within {deadline_s} s")


def _update_job(rows: ActiveRows, job: tables.Job, view: ClusterView, polls: PollResults) -> None:
    if job.spec.workers.gpus is None:
        job.spec = scheduler_inputs.with_default_gpus(job.spec, rows.cluster, rows.nodes.values())
    attempt = rows.attempts.get(job.id)
    if attempt and attempt.address is None:
        attempt.address = view.coordinators.get(attempt.coordinator)
    for assignment in rows.assignments(job):
        _update_assignment(rows, assignment, view, polls.of(attempt))


def _update_assignment(
    rows: ActiveRows, assignment: tables.Assignment, view: ClusterView, poll: PollResult
) -> None:
    gone = next((node for node in assignment.nodes if node not in rows.nodes), None)
    if assignment.block_id is None:
        if gone or not rows.closed_nodes().keys().isdisjoint(assignment.nodes):
            rows.kill(assignment, "its node takes nothing new")
        return
    if assignment.phase == "dead":
        return
    block = rows.block_of(assignment)
    seen = view.blocks.get(block.name) if block else None
    if gone:
        _declare_lost(rows, assignment, f"{_named(assignment, gone)} is gone")
    elif other := [node for node in assignment.nodes if rows.nodes[node].offer.mismatch]:
        rows.kill(assignment, f"{_named(assignment, other[0])} runs another release of Shoal")
    elif block is None or (seen is None and block.seen):
        _declare_lost(rows, assignment, "it has vanished from the cluster")
    elif seen and seen.state == "dead":
        _declare_lost(rows, assignment, seen.error or "it died")
    elif (
        seen == BlockView("idle", assignment.name) and poll.status and poll.fresh and not assignment.called_in
    ):
        _declare_lost(rows, assignment, "it could not reach the job's coordinator")
    elif draining := [node for node in assignment.nodes if rows.nodes[node].offer.draining]:
        rows.retire(assignment, f"{_named(assignment, draining[0])} is draining")


def _named(assignment: tables.Assignment, node: str) -> str:
    return f"node {node_name(node, assignment.hosts.get(node))}"


def _update_block(rows: ActiveRows, block: tables.Block, seen: BlockView | None, idle_block_s: float) -> None:
    if seen is None and (block.seen or block.stopping_since):
        rows.remove_block(block)
        return
    block.seen = seen is not None
    nodes = [rows.nodes.get(node) for node in set(block.nodes)]
    if block.stopping_since and rows.now - block.stopping_since > _STOP_DEADLINE_S:
        # The node may be frozen, and whatever was planned for it would wait as long.
        for node in filter(None, nodes):
            backoff.avoid_node(node, rows.now + 5, "A block on it does not stop.")
    elif block.idle_since is not None and seen:
        idle_s = rows.now - block.idle_since
        broken = seen.state == "dead" or (seen.state == "busy" and idle_s > _KILL_DEADLINE_S)
        closed = any(
            not one or one.offer.why_closed or one.closes_to(block.tenant, rows.now) for one in nodes
        )
        if broken or closed or idle_s >= idle_block_s:
            rows.stop_block(block)


def _declare_lost(rows: ActiveRows, assignment: tables.Assignment, reason: str) -> None:
    """Gives up a block whose loss the coordinator may not have noticed."""
    if not assignment.called_in:
        rows.add_event(rows.jobs[assignment.job_id], "lost", f"Block {assignment.name} was lost: {reason}")
    backoff.count_block_loss(rows, assignment, reason)
    if block := rows.block_of(assignment):
        rows.stop_block(block)
    rows.kill(assignment, reason)
