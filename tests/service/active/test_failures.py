"""A fault that the database itself raises for one job or search, in each step of the reconciler's turn."""

import re
from contextlib import contextmanager

import pytest
from sqlalchemy import event, text

from shoal.errors import Unavailable
from shoal.service.history import history
from shoal.service.jobs import jobs
from shoal.service.reconciler import attempts
from shoal.service.searches import searches
from shoal.service.telemetry import prometheus
from tests.support.cluster import ADMIN, FakeCluster, scripted_service, settle, skip_ahead, submit
from tests.support.searches import coordinator, finish, look, report, start_search


def execute(service, *statements):
    with service.database.write() as session:
        for statement in statements:
            session.execute(text(statement))


@contextmanager
def refusing(service, change, condition):
    """A trigger refuses a change, such as `INSERT ON events`, for the rows that meet the condition."""
    trigger = f"CREATE TRIGGER refuse BEFORE {change} FOR EACH ROW WHEN ({condition})"
    if service.database.is_shared:
        function = "CREATE FUNCTION refuse() RETURNS trigger AS 'BEGIN RAISE $$no$$; END' LANGUAGE plpgsql"
        execute(service, function, f"{trigger} EXECUTE FUNCTION refuse()")
    else:
        execute(service, f"{trigger} BEGIN SELECT RAISE(ABORT, 'no'); END")
    try:
        yield
    finally:
        execute(
            service, "DROP FUNCTION refuse CASCADE" if service.database.is_shared else "DROP TRIGGER refuse"
        )


@contextmanager
def unreadable(service, table, job):
    """No trigger fires on a read, so the job's queries of the table are sent with an unknown column."""

    def spoil(_connection, _cursor, statement, parameters, _context, _many):
        spoilt = re.match(rf"SELECT .* FROM {table}\b", " ".join(statement.split())) and job in str(
            parameters
        )
        return statement.replace("SELECT", "SELECT missing,", 1) if spoilt else statement, parameters

    event.listen(service.database.engine, "before_cursor_execute", spoil, retval=True)
    yield
    event.remove(service.database.engine, "before_cursor_execute", spoil)


def write_fault(change, condition="true"):
    return lambda service, job: refusing(service, change, f"NEW.job_id = '{job}' AND {condition}")


FAULTS = {
    "record its plan": write_fault("INSERT ON assignments"),
    "give it blocks": write_fault("UPDATE ON assignments", "NEW.block_id IS NOT NULL"),
    "start its processes": lambda service, job: unreadable(service, "checkpoints", job),
    "record its blocks' states": write_fault("UPDATE ON attempts", "NEW.address IS NOT NULL"),
    "update its state": write_fault("INSERT ON events", "NEW.kind = 'running'"),
    "record what it reported": write_fault("INSERT ON metric_points"),
    "read its metrics": lambda service, job: unreadable(service, "metric_points", job),
    "record its usage": write_fault("INSERT ON usage"),
    "end its attempt": write_fault("UPDATE ON attempts", "NEW.ended_at IS NOT NULL"),
}


def logged(caplog):
    """Shoal's own messages. psycopg adds one at times, when an error aborts a batch of statements."""
    return [record.getMessage() for record in caplog.records if record.name.startswith("shoal")]


def failures(kind):
    return prometheus.failures.labels(kind)._value.get()


def lines(service, job):
    return [line.text for line in history.logs(service, ADMIN, job).items]


def train(service, *job_ids):
    """Has those of the jobs that have a working coordinator print a line and report a value."""
    for one in service.runtime.coordinators.values():
        if one.settings.job_id in job_ids and one.blocks and not one.training:
            one.progress(10)
            one.say("trained")
            one.report(10, loss=1)
    skip_ahead(service, 3)
    settle(service)


@pytest.mark.slow
@pytest.mark.parametrize("purpose", FAULTS)
def test_a_failure_in_any_step_costs_its_job_alone_and_loses_nothing(service, purpose, caplog):
    first, faulty, last = everyone = [submit(service) for _ in range(3)]
    counted = failures("job")
    with FAULTS[purpose](service, faulty):
        settle(service)
        train(service, *everyone)
        for job in (first, last, *[faulty] * (purpose == "end its attempt")):
            service.runtime.coordinator(job).finish()
        assert settle(service, faulty).reason.startswith(f"Shoal could not {purpose} (")
        for job in (first, last):
            assert (jobs.get(service, ADMIN, job).state, lines(service, job)) == ("succeeded", ["trained"])
    assert failures("job") > counted
    assert logged(caplog) == [f"Could not {purpose}, for job {faulty}."]

    assert "could not" not in settle(service, faulty).reason
    train(service, faulty)
    for one in service.runtime.coordinators.values():
        one.finish()
    done = settle(service, faulty)
    assert (done.state, done.attempts, done.metrics) == ("succeeded", 1, {"loss": 1})
    assert (lines(service, faulty), done.worker_hours > 0) == (["trained"], True)
    assert len(service.runtime.started) <= 3, "no block was started twice"


@pytest.mark.parametrize("cancel", [False, True])
def test_a_job_does_not_end_while_its_records_cannot_be_stored_unless_it_is_cancelled(service, cancel):
    job = settle(service, submit(service)).id
    with FAULTS["record what it reported"](service, job):
        train(service, job)
        service.runtime.coordinator(job).finish()
        if cancel:
            jobs.cancel(service, ADMIN, job)
        skip_ahead(service, attempts.CANCEL_DEADLINE_S + 1)
        assert settle(service, job).state == ("cancelled" if cancel else "running")
    if not cancel:
        assert (settle(service, job).state, lines(service, job)) == ("succeeded", ["trained"])


def test_a_block_that_vanished_while_that_could_not_be_recorded_is_replaced_afterwards(service):
    job = settle(service, submit(service)).id
    with refusing(service, "UPDATE ON assignments", "NEW.phase = 'dead'"):
        (node,) = service.runtime.started[0].nodes
        del service.runtime.nodes[node]
        service.runtime.blocks.clear()
        assert settle(service, submit(service)).state == "running"
    assert [worker.node != node for worker in settle(service, job).workers] == [True]


@pytest.mark.slow
@pytest.mark.parametrize("change", ["INSERT ON trials", "UPDATE ON trials"])
def test_a_failure_in_one_search_costs_that_search_alone(service, change, caplog):
    faulty, other = (start_search(service, trials=2, parallel=1) for _ in range(2))
    driver, counted = service.runtime.drivers[faulty], failures("search")
    with refusing(service, change, f"NEW.search_id = '{faulty}'"):
        report(service, faulty, 1, 10, accuracy=0.5)
        coordinator(service, faulty, 1).finish()
        finish(service, other, 1, accuracy=0.1)
        finish(service, other, 2, accuracy=0.2)
        assert (look(service, other).state, look(service, other).best.number) == ("succeeded", 2)
        assert look(service, faulty).reason.startswith("Shoal could not advance the search (")
        assert len(jobs.list_jobs(service, ADMIN).items) == 3
    assert (failures("search") > counted, len(logged(caplog)), driver.dead) == (True, 1, False)

    finish(service, faulty, 2, accuracy=0.4)
    search = look(service, faulty)
    assert (search.state, search.trials_ended, search.best.value) == ("succeeded", 2, 0.5)


def test_a_search_that_cannot_be_advanced_still_cancels_its_trials(service):
    search_id = start_search(service, parallel=2)
    with refusing(service, "UPDATE ON trials", "true"):
        report(service, search_id, 1, 1, accuracy=0.5)
        searches.cancel(service, ADMIN, search_id)
        assert [trial.state for trial in look(service, search_id).trials] == ["cancelled"] * 2
        assert look(service, search_id).reason.startswith("Shoal could not advance the search (")
    assert look(service, search_id).state == "cancelled"


@pytest.mark.slow
def test_an_outage_of_the_database_is_blamed_on_no_job(postgres_server, tmp_path):
    with scripted_service(tmp_path, database=postgres_server.new_database()) as service:
        job, counted = settle(service, submit(service)).id, failures("job")
        disk_full = "BEGIN RAISE disk_full; END"
        with refusing(service, "INSERT ON log_lines", "true"):
            execute(
                service,
                f"CREATE OR REPLACE FUNCTION refuse() RETURNS trigger AS '{disk_full}' LANGUAGE plpgsql",
            )
            with pytest.raises(Unavailable, match="disk_full"):
                train(service, job)
        assert (settle(service, job).state, lines(service, job)) == ("running", ["trained"])
        assert failures("job") == counted


def test_the_statements_of_a_turn_do_not_grow_with_jobs_that_are_quiet_even_beside_a_faulty_one(tmp_path):
    def count_statements(service):
        settle(service)
        statements = []
        note = lambda *arguments: statements.append(arguments[2])  # noqa: E731
        event.listen(service.database.engine, "before_cursor_execute", note)
        service.reconciler.turn()
        event.remove(service.database.engine, "before_cursor_execute", note)
        return len(statements)

    with scripted_service(tmp_path, FakeCluster(nodes=1, slots=10)) as service:
        service.reconciler.clock = lambda: 2e9
        with FAULTS["record its plan"](service, submit(service)):
            submit(service)
            few = count_statements(service)
            for _ in range(20):
                submit(service)
            assert count_statements(service) == few
