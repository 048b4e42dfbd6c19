"""Brings the rows of nodes, blocks and assignments up to what the cluster and the coordinators show."""

from shoal.service.active.rows import Live
from shoal.service.coordinator.control import BlockStatus, Status
from shoal.service.db import scheduler_inputs, tables
from shoal.service.reconciler import backoff, records, to_stored
from shoal.service.reconciler.polling import Contact
from shoal.service.runtime.interface import BlockView, ClusterView
from shoal.service.telemetry import prometheus

START_DEADLINE_S = 600
RETIRE_DEADLINE_S = 300
SAVE_DEADLINE_S = 3600
"""For a job's last blocks, while they write the checkpoint without which their work is lost."""
_KILL_DEADLINE_S = 10
_STOP_DEADLINE_S = 20


def hear(live: Live, contacts: dict[str, Contact]) -> None:
    """Takes in what the coordinators said. It goes first, since they know best why a block has ended."""
    for attempt in live.attempts.values():
        contact, job = contacts.get(attempt.coordinator, Contact()), live.jobs[attempt.job_id]
        if (status := contact.status) and contact.after == attempt.acknowledged:
            records.store(live, job, attempt, status.records)
            prometheus.records.labels("metric_point").inc(len(status.records.metrics))
            prometheus.records.labels("log_line").inc(len(status.records.logs))
            if status.training:
                job.training = to_stored.training(status.training, job.training)
            attempt.storage_error, attempt.concluding = status.storage_error, _concluding(status)
            told = {block.block: block for block in status.blocks}
            for assignment in live.assignments(job):
                if assignment.name in told:
                    _hear_of(live, job, assignment, told[assignment.name])
                elif attempt.concluding:
                    live.kill(assignment, "the job is ending")
        for assignment in live.assignments(job):
            _enforce_deadlines(live, assignment, contact)


def see(live: Live, view: ClusterView, contacts: dict[str, Contact], idle_block_s: float) -> None:
    """Takes in what the cluster shows."""
    _see_nodes(live, view)
    for attempt in live.attempts.values():
        if attempt.address is None and (address := view.coordinators.get(attempt.coordinator)):
            attempt.address = address
    for assignment in live.all_assignments():
        contact = contacts.get(live.attempts[assignment.job_id].coordinator, Contact())
        _see_assignment(live, assignment, view, contact)
    for block in list(live.blocks.values()):
        _see_block(live, block, view.blocks.get(block.name), idle_block_s)
    for job in live.jobs.values():
        job.spec = scheduler_inputs.with_default_gpus(job.spec, live.cluster, live.nodes.values())


def _concluding(status: Status) -> bool:
    # In a job that trains, a block may have finished although the code after the loop has to run again.
    finished = any(block.ending == "finished" for block in status.blocks)
    ending = status.error or (status.training.finishing if status.training else finished)
    # With no block left and no outcome, the code after the loop was lost and has to run again.
    return bool(status.outcome or (ending and any(block.state != "ended" for block in status.blocks)))


def _hear_of(live: Live, job: tables.Job, assignment: tables.Assignment, told: BlockStatus) -> None:
    if assignment.phase == "retiring" and (assignment.standing, told.state) == ("training", "ending"):
        assignment.phase_at = live.now  # However long it saved, it now has its outputs to store.
    assignment.standing, assignment.pids = told.state, told.pids
    assignment.working = told.working and assignment.phase != "dead"
    if assignment.working and assignment.working_at is None:
        assignment.working_at, assignment.samples_at_start = live.now, job.samples
    if told.state == "training" and assignment.launched_at:
        took_s, assignment.launched_at = live.now - assignment.launched_at, None
        job.start_cost_s = (min(took_s, START_DEADLINE_S) + (job.start_cost_s or took_s)) / 2
    if told.ending == "lost":
        if not live.attempts[job.id].concluding:
            backoff.block_lost(live, assignment, told.reason)
        live.kill(assignment, told.reason)
    if told.state == "ended":
        live.end_assignment(assignment, sound=assignment.phase != "dead")
    elif told.notice:
        live.retire(assignment, told.notice)


def _enforce_deadlines(live: Live, assignment: tables.Assignment, contact: Contact) -> None:
    if assignment.block_id is None:
        return
    block, in_phase_s = live.block_of(assignment), live.now - assignment.phase_at
    # Time in which the coordinator could not be told or heard is not the block's fault.
    waited_s = min(in_phase_s, contact.heard_s)
    if assignment.phase == "dead":
        if block and in_phase_s > _KILL_DEADLINE_S:
            live.stop(block)
        elif not block and waited_s > _KILL_DEADLINE_S:
            live.end_assignment(assignment, sound=False)
    elif assignment.phase == "retiring":
        _enforce_retirement(live, assignment, waited_s)
    elif len(assignment.pids) < len(assignment.nodes) and waited_s > START_DEADLINE_S:
        _lose(live, assignment, f"it did not start within {START_DEADLINE_S} s")


def _enforce_retirement(live: Live, assignment: tables.Assignment, waited_s: float) -> None:
    """A job's last blocks hold the only copy of its newest weights, so they may wait for storage."""
    job = live.jobs[assignment.job_id]
    staying = live.assignments(job, "wanted", "superseded")
    is_last = assignment.standing == "training" and not any(one.standing == "training" for one in staying)
    if is_last and live.attempts[job.id].storage_error:
        assignment.phase_at = live.now  # Its time starts when storage is back.
        return
    saving = is_last and job.training is not None and job.training.holding is not None
    deadline_s = SAVE_DEADLINE_S if saving else RETIRE_DEADLINE_S
    if waited_s > deadline_s:
        live.kill(assignment, f"it did not retire within {deadline_s} s")


def _see_nodes(live: Live, view: ClusterView) -> None:
    offers = {offer.id: offer for offer in view.nodes}
    for gone in live.nodes.keys() - offers.keys():
        live.session.delete(live.nodes.pop(gone))
    for offer in offers.values():
        if offer.id not in live.nodes:
            live.nodes[offer.id] = tables.Node(id=offer.id, losses=[], shunned_until=0)
            live.session.add(live.nodes[offer.id])
        live.nodes[offer.id].offer = to_stored.node(offer)


def _see_assignment(live: Live, assignment: tables.Assignment, view: ClusterView, contact: Contact) -> None:
    gone = next((node for node in assignment.nodes if node not in live.nodes), None)
    if assignment.block_id is None:
        if gone or not scheduler_inputs.closed_nodes(live.nodes.values(), live.now).keys().isdisjoint(
            assignment.nodes
        ):
            live.kill(assignment, "its node takes nothing new")
        return
    block = live.block_of(assignment)
    if block is None or assignment.phase == "dead":
        return
    seen = view.blocks.get(block.name)
    if gone:
        _lose(live, assignment, f"node {gone} is gone")
    elif seen is None and block.seen:
        _lose(live, assignment, "it has vanished from the cluster")
    elif seen and seen.state == "dead":
        _lose(live, assignment, seen.error or "it died")
    elif (
        seen == BlockView("idle", assignment.name)
        and contact.status
        and contact.fresh
        and not assignment.standing
    ):
        _lose(live, assignment, "it could not reach the job's coordinator")
    elif draining := [node for node in assignment.nodes if live.nodes[node].offer.draining]:
        live.retire(assignment, f"node {draining[0]} is draining")


def _see_block(live: Live, block: tables.Block, seen: BlockView | None, idle_block_s: float) -> None:
    if seen is None and (block.seen or block.stopping_since):
        live.session.delete(live.blocks.pop(block.id))
        return
    block.seen = seen is not None
    nodes = [live.nodes.get(node) for node in set(block.nodes)]
    if block.stopping_since and live.now - block.stopping_since > _STOP_DEADLINE_S:
        # The node may be frozen, and whatever was planned for it would wait as long.
        for node in filter(None, nodes):
            backoff.shun(live, node, 5, "A block on it does not stop.")
    elif block.idle_since is not None and seen:
        idle_s = live.now - block.idle_since
        unsound = seen.state == "dead" or (seen.state == "busy" and idle_s > _KILL_DEADLINE_S)
        if unsound or idle_s >= idle_block_s or any(not node or node.offer.draining for node in nodes):
            live.stop(block)


def _lose(live: Live, assignment: tables.Assignment, reason: str) -> None:
    """A loss that the coordinator may not have noticed."""
    if assignment.standing is None:
        live.record(live.jobs[assignment.job_id], "lost", f"Block {assignment.name} was lost: {reason}")
    backoff.block_lost(live, assignment, reason)
    if block := live.block_of(assignment):
        live.stop(block)
    live.kill(assignment, reason)
