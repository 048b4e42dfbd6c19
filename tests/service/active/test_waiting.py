"""Jobs and searches that follow other jobs, on the scripted cluster."""

from itertools import pairwise

import pytest
from sqlalchemy import event

from shoal.errors import Conflict, Invalid, NotFound
from shoal.service import cluster, dry_run
from shoal.service.artifacts import files, retention
from shoal.service.jobs import jobs
from shoal.service.reconciler import snapshot
from shoal.service.searches import searches
from shoal.spec import JobSpec
from shoal.wire import ClusterPatch, Pool
from tests.support.cluster import (
    ADMIN,
    FakeCluster,
    events,
    scripted_service,
    settle,
    skip_ahead,
    states,
    submit,
)
from tests.support.people import add_tenants
from tests.support.searches import look, search_spec, start_search
from tests.support.served import start_job, store_checkpoint, store_output


def finish(service, job_id, error=None):
    service.runtime.coordinator(job_id).finish(error)
    settle(service)


def forecast(service, **fields):
    return dry_run.forecast(service, ADMIN, JobSpec(command="python train.py", **fields))


@pytest.fixture
def scheduled(monkeypatch):
    """The jobs of the latest snapshot, by id."""
    latest, take = {}, snapshot.take

    def noting(*arguments):
        situation = take(*arguments)
        latest.clear()
        latest.update({job.id: job for job in situation.jobs})
        return situation

    monkeypatch.setattr(snapshot, "take", noting)
    return latest


def test_a_job_starts_when_all_its_parents_have_succeeded_and_ages_from_then(service, scheduled):
    first, second = start_job(service)[0], start_job(service)[0]
    child = submit(service, after=[first], inputs={"a": {"job": second}, "b": {"job": first}})
    both = f"Waiting for jobs {first}, {second} to succeed."
    assert jobs.get(service, ADMIN, child).reason == settle(service, child).reason == both
    finish(service, first)
    waiting = settle(service, child)
    assert (waiting.state, waiting.reason) == ("queued", f"Waiting for job {second} to succeed.")
    assert (waiting.attempts, list(scheduled)) == (0, [second])

    skip_ahead(service, 100)
    finish(service, second)
    assert settle(service, child).state == "running"
    assert scheduled[child].submitted_at_s >= waiting.submitted_at.timestamp() + 100
    assert len(events(service, child, "ready")) == 1


def test_a_waiting_job_holds_up_no_other_and_asks_for_no_nodes(service):
    cluster.patch(service, ADMIN, ClusterPatch(policy="shoal", pools=[Pool(name="big", cpus=8, max_nodes=2)]))
    parent, _ = start_job(service)
    child = submit(service, after=parent, workers=8, elastic=False)
    assert settle(service, submit(service, workers=3)).state == "running"
    assert (service.runtime.wanted, settle(service, child).estimated_start_at) == ([], None)
    finish(service, parent)
    assert service.runtime.wanted


@pytest.mark.parametrize("ending", ["failed", "cancelled"])
def test_a_parent_s_ending_goes_down_the_whole_chain_in_one_turn(service, ending):
    root, coordinator = start_job(service, name="prepare")
    chain = [root]
    for _ in range(4):
        chain.append(submit(service, after=[chain[-1]]))
    jobs.pause(service, ADMIN, chain[2])
    if ending == "failed":
        coordinator.finish("KeyError: 'label'. Really")
    else:
        jobs.cancel(service, ADMIN, root)
    while not jobs.get(service, ADMIN, root).state.final:
        service.reconciler.turn()
    cause = {
        "failed": "failed: The script failed: KeyError: 'label'. Really",
        "cancelled": "was cancelled: Cancelled on request.",
    }[ending]
    for parent, child in pairwise(chain):
        job = jobs.get(service, ADMIN, child)
        assert (job.state, job.attempts) == (ending, 0)
        assert job.reason == f"It needed job {parent} to succeed. Job {root} (prepare) {cause}"


def test_cancelling_a_waiting_job_ends_its_children_and_spares_its_parent(service):
    parent, _ = start_job(service)
    middle = submit(service, after=parent)
    last = submit(service, after=[parent, middle])
    jobs.cancel(service, ADMIN, middle)
    assert settle(service, last).reason.endswith(f"Job {middle} was cancelled: Cancelled on request.")
    assert settle(service, parent).state == "running"


def test_a_job_waits_through_its_parent_s_retry_and_pause_and_keeps_its_own_pause(service):
    parent, _ = start_job(service, retries=1)
    child = submit(service, after=parent)
    finish(service, parent, "ValueError")
    jobs.pause(service, ADMIN, parent)
    waiting = f"Waiting for job {parent} to succeed."
    assert settle(service, child).reason == f"{waiting} Job {parent} is paused."
    jobs.resume(service, ADMIN, parent)
    jobs.pause(service, ADMIN, child)
    assert jobs.resume(service, ADMIN, child).reason == waiting
    assert settle(service, child).attempts == 0

    jobs.pause(service, ADMIN, child)
    finish(service, parent)
    assert settle(service, child).reason == "Paused on request."
    jobs.resume(service, ADMIN, child)
    settle(service)
    assert states(service, child) == ["queued", "paused", "queued", "paused", "queued", "starting", "running"]


def test_another_tenant_s_job_is_refused_just_as_one_that_does_not_exist(service):
    add_tenants(service, "other")
    theirs, _ = start_job(service, tenant="other")
    finish(service, theirs)

    def search(service, **fields):
        searches.submit(service, ADMIN, search_spec(fields))

    for attempt in (submit, forecast, search):
        for name, spec in (("after", lambda job: [job]), ("inputs", lambda job: {"data": {"job": job}})):
            messages = set()
            for job_id in (theirs, "j0123456789"):
                with pytest.raises(NotFound, match=f"^{name}.*There is no job") as refusal:
                    attempt(service, **{name: spec(job_id)})
                messages.add(str(refusal.value).replace(job_id, "JOB"))
            assert len(messages) == 1


def test_a_parent_that_has_failed_or_left_no_outputs_is_refused_but_a_repeated_submit_is_not(service):
    failed, bare, full = (start_job(service)[0] for _ in range(3))
    spec = JobSpec(command="python train.py", after=[failed])
    first = jobs.submit(service, ADMIN, spec, "key")
    store_output(service, full, "model.pt", b"weights")
    for job_id, error in ((failed, "ValueError: no data"), (bare, None), (full, None)):
        finish(service, job_id, error)
    assert jobs.submit(service, ADMIN, spec, "key").id == first.id
    for attempt in (submit, forecast):
        with pytest.raises(Conflict, match=f"after: job {failed} is over.*ValueError: no data"):
            attempt(service, after=failed)
        with pytest.raises(Conflict, match=f"inputs.data: job {bare} has no outputs"):
            attempt(service, inputs={"data": bare})
    child = submit(service, after=bare, inputs={"data": full})
    assert settle(service, child).state == "running"


def test_a_waiting_job_starts_from_the_weights_that_its_parent_ends_with(service):
    parent, _ = start_job(service, checkpoints={"keep": 1, "best": {"metric": "loss"}})

    def starting(**checkpoint):
        return {"after": parent, "start_from": {"job": parent} | checkpoint}

    def save(name, loss):
        store_checkpoint(service, parent, name, b"weights", loss=loss)
        retention.clean_up(service)

    assert forecast(service, **starting()).workers == 0
    best = submit(service, **starting(checkpoint="best"))
    save("00001-000001", 0.9)
    latest, named = submit(service, **starting()), submit(service, **starting(checkpoint="00001-000001"))
    search_id = start_search(service, {"command": "train"} | starting())
    save("00001-000002", 0.1)
    save("00001-000003", 0.5)
    finish(service, parent)

    given = {work.job_id: work.start_from for work in service.runtime.work.values()}
    assert [given[job] for job in (named, best, latest)] == [(parent, f"00001-00000{n}") for n in (1, 2, 3)]
    assert look(service, search_id).trials[0].spec.start_from.checkpoint == "00001-000003"
    assert [one.held for one in files.checkpoints(service, ADMIN, parent).items] == [True] * 3


def test_a_job_fails_if_its_parent_leaves_no_checkpoint_to_start_from(service):
    parent, _ = start_job(service)
    with pytest.raises(NotFound, match="no checkpoint 'best'"):  # It keeps none.
        submit(service, after=parent, start_from={"job": parent, "checkpoint": "best"})
    child = submit(service, after=parent, start_from={"job": parent})
    last = submit(service, after=child)
    finish(service, parent)
    cause = f"It has no weights for `start_from`. Job {parent} has no checkpoint 'latest'."
    assert (settle(service, child).state, settle(service, child).reason) == ("failed", cause)
    assert settle(service, last).reason.endswith(f"Job {child} failed: {cause}")


def test_a_chain_goes_on_with_a_new_server_at_every_turn(tmp_path):
    nodes = FakeCluster()
    with scripted_service(tmp_path, nodes) as service:
        first, coordinator = start_job(service)
        second = submit(service, after=first)
        third = submit(service, after=second)
    coordinator.finish()
    for _ in range(12):
        with scripted_service(tmp_path, nodes) as service:  # This takes one turn.
            if jobs.get(service, ADMIN, second).state == "running":
                nodes.coordinator(second).finish("ValueError: no data")
            history = [states(service, job_id) for job_id in (second, third)]
            readied = len(events(service, second, "ready"))
    assert (history, readied) == ([["queued", "starting", "running", "failed"], ["queued", "failed"]], 1)


def test_a_dry_run_gives_no_start_until_the_parents_have_succeeded(service):
    parent, _ = start_job(service)
    early = forecast(service, after=parent)
    assert (early.workers, early.estimated_start_at) == (0, None)
    assert early.reason == f"Waiting for job {parent} to succeed."
    finish(service, parent)
    assert forecast(service, after=parent).workers == 1


def test_a_search_waits_as_a_whole_and_its_trials_get_the_inputs(service):
    parent, _ = start_job(service)
    search_id = start_search(service, {"inputs": {"data": parent}})
    searches.pause(service, ADMIN, search_id)
    assert look(service, search_id).state == "paused"
    searches.resume(service, ADMIN, search_id)
    search = look(service, search_id)
    assert (search.state, search.reason) == ("queued", f"Waiting for job {parent} to succeed.")
    assert (search.trials, service.runtime.drivers) == ([], {})

    finish(service, parent)
    trials = look(service, search_id).trials
    assert [(trial.state, trial.spec.inputs["data"].job) for trial in trials] == [("running", parent)] * 3


def test_a_waiting_search_can_be_cancelled_ends_with_its_parent_and_cannot_vary_its_parents(service):
    parent, _ = start_job(service)
    cancelled, doomed = (start_search(service, {"after": parent}) for _ in range(2))
    for field, values in (("inputs.data.job", [parent]), ("after", [[parent]])):
        with pytest.raises(Invalid, match="cannot vary"):
            start_search(service, space={field: {"choice": values}})
    searches.cancel(service, ADMIN, cancelled)
    assert look(service, cancelled).state == "cancelled"
    finish(service, parent, "ValueError: no data")
    search = look(service, doomed)
    assert (search.state, search.trials, bool(search.finished_at)) == ("failed", [], True)
    assert search.reason.endswith("ValueError: no data")


def test_the_statements_of_a_turn_do_not_grow_with_the_jobs_that_wait(tmp_path):
    with scripted_service(tmp_path) as service:
        service.reconciler.clock = lambda: 2e9
        running, _ = start_job(service)
        statements, counts = [], []
        event.listen(service.database.engine, "before_cursor_execute", lambda *call: statements.append(call))
        for more in (1, 8):
            for _ in range(more):
                done, _ = start_job(service)
                submit(service, after=[done, running])
                finish(service, done)
            statements.clear()
            service.reconciler.turn()
            counts.append(len(statements))
        assert counts[0] == counts[1]
