import time
import weakref

import pytest
from sqlalchemy import func, select, update

from shoal.errors import Conflict, Forbidden, NotFound
from shoal.inside_wire import NewExec, NewStacks
from shoal.service.coordinator.control import WorkerAnswer, WorkerUse
from shoal.service.coordinator.supervision import Answered, Stack, Thread, Used
from shoal.service.db import stored, tables
from shoal.service.identity import audit, auth
from shoal.service.jobs import inspections, jobs
from shoal.service.reconciler.polling import read_requests
from shoal.spec import JobSpec
from tests.support.cluster import ADMIN, settle, submit
from tests.support.people import add_user
from tests.support.served import start_job


def start(service, job_id, caller=ADMIN, **fields):
    return inspections.start_exec(service, caller, job_id, NewExec(**{"command": ["ls"]} | fields)).id


def answer(service, coordinator, *answers, rank=0):
    for answered in answers:
        coordinator.spool.add(WorkerAnswer(time.time(), "b1", rank, answered))
    settle(service)


def to_be_sent(service, later_s=0):
    with service.database.read() as session:
        requests = read_requests(session, {}, time.time() + later_s).values()
    return [(one.order.id, one.stop) for _, poll in requests for one in poll.inspections]


def count(service, table):
    with service.database.read() as session:
        return session.scalar(select(func.count()).select_from(table))


def test_the_owner_may_run_a_command_and_another_member_may_not_even_read_it(service):
    owner, other = (auth.authenticate(service, add_user(service, n, default="member").secret) for n in "ab")
    job_id = jobs.submit(service, owner, JobSpec(command="true")).id
    settle(service)
    exec_id = start(service, job_id, owner, command=["sh", "-c", "ls; id"])
    with pytest.raises(Forbidden, match="Only the job's owner and the admins of tenant default"):
        inspections.read_exec(service, other, job_id, exec_id)
    with pytest.raises(NotFound):
        inspections.stacks(service, other, job_id, exec_id)
    (entry,) = audit.list_entries(service, ADMIN, action="job.exec").items
    assert (entry.actor, entry.target, entry.detail) == ("a", job_id, "on b1/0: sh -c 'ls; id'")


def test_all_output_comes_before_the_end_and_old_requests_are_pruned(service):
    job_id, coordinator = start_job(service)
    exec_id = start(service, job_id)
    printed = [Answered(exec_id, stdout=f"{number}\n") for number in range(45)]
    answer(service, coordinator, *printed, Answered(exec_id, last=True, exit_status=3))
    parts = [inspections.read_exec(service, ADMIN, job_id, exec_id)]
    while not parts[-1].done:
        parts.append(inspections.read_exec(service, ADMIN, job_id, exec_id, parts[-1].cursor))
    assert [piece.text for part in parts for piece in part.output] == [one.stdout for one in printed]
    assert ([part.exit_status for part in parts], to_be_sent(service)) == ([None, None, 3], [])

    running = start(service, job_id)
    inspections.prune(service, time.time() + inspections.KEPT_S + 1)
    assert (count(service, tables.InspectionAnswer), to_be_sent(service)) == (0, [(running, False)])
    assert count(service, tables.Inspection) == 1


def test_use_and_answers_that_cannot_be_stored_do_not_hold_the_job_up(service):
    job_id, coordinator = start_job(service)
    exec_id = start(service, job_id)
    coordinator.spool.add(WorkerUse(time.time(), "b1", 0, Used(10, 1, 2**70, [])))
    coordinator.spool.add(WorkerAnswer(time.time(), "b1", 0, Answered(exec_id, stacks=[Stack([], [None])])))
    answer(service, coordinator, Answered(exec_id, last=True, exit_status=0))
    ended = inspections.read_exec(service, ADMIN, job_id, exec_id)
    assert (ended.done, ended.exit_status, "could not be stored" in ended.problem) == (True, None, True)
    coordinator.finish()
    assert settle(service, job_id).state == "succeeded"


def test_a_request_must_start_soon_and_then_has_its_time_limit(service):
    job_id, coordinator = start_job(service)
    exec_id = start(service, job_id, time_limit_s=600)
    assert (to_be_sent(service), to_be_sent(service, 61)) == ([(exec_id, False)], [(exec_id, True)])
    answer(service, coordinator, Answered(exec_id))
    assert (to_be_sent(service, 660), to_be_sent(service, 721)) == ([(exec_id, False)], [(exec_id, True)])
    with service.database.write() as session:
        session.execute(update(tables.Inspection).values(deadline=time.time()))
    ended = inspections.read_exec(service, ADMIN, job_id, exec_id)
    assert (ended.done, ended.exit_status) == (True, None)
    assert ended.problem.startswith("The worker did not answer in time.")


def test_the_next_attempt_is_not_sent_a_request_and_whoever_asked_is_told(service):
    job_id, coordinator = start_job(service, workers={"min": 2, "per_block": 2})
    stacks_id = inspections.request_stacks(service, ADMIN, job_id, NewStacks()).id
    stack = Stack(["<module> (train.py:1)"], [Thread(1, "python", "MainThread", False)])
    answer(service, coordinator, Answered(stacks_id, stacks=[stack], last=True))
    assert not inspections.stacks(service, ADMIN, job_id, stacks_id).done
    for change in (jobs.pause, jobs.resume):
        change(service, ADMIN, job_id)
        job = settle(service, job_id)
    assert (job.attempts, job.state, to_be_sent(service)) == (2, "running", [])
    found = inspections.stacks(service, ADMIN, job_id, stacks_id)
    assert [thread.worker for stack in found.stacks for thread in stack.threads] == ["b1/0"]
    assert found.problems == {"The worker has ended.": ["b1/1"]}


def test_a_request_needs_a_worker_and_room(service, monkeypatch):
    job_id, coordinator = start_job(service)
    with pytest.raises(Conflict, match="no workers to look inside: it is in state queued"):
        start(service, submit(service))
    with pytest.raises(NotFound, match=r"no worker b1/1 now\. It has b1/0\."):
        start(service, job_id, worker="b1/1")
    started = [start(service, job_id) for _ in range(inspections.MOST_OPEN)]
    with pytest.raises(Conflict, match="already has 16 commands"):
        start(service, job_id)
    answer(service, coordinator, *(Answered(one, last=True) for one in started))
    monkeypatch.setattr(inspections, "MOST_KEPT", 3)
    start(service, job_id)
    assert (count(service, tables.Inspection), count(service, tables.InspectionAnswer)) == (4, 3)


def test_the_server_keeps_no_answer_in_memory():
    column = tables.InspectionAnswer.answer.type
    text = column.process_bind_param(stored.Answer(stdout="much"), None)
    answer = weakref.ref(column.process_result_value(text, None))
    assert answer() is None
