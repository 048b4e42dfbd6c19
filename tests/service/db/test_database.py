import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import event, select, text

from shoal.errors import Conflict, Invalid, Unauthorized, Unavailable
from shoal.service import cluster
from shoal.service.artifacts import retention
from shoal.service.db import tables
from shoal.service.db.database import Database
from shoal.service.identity import auth
from shoal.service.jobs import jobs
from shoal.service.settings import Settings
from tests.support.cluster import ADMIN, FakeCluster, scripted_service, settle, submit
from tests.support.processes import wait_until
from tests.support.served import start_job, store_checkpoint


def test_the_migrations_build_the_tables_that_the_models_describe(service):
    with service.database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.Base.metadata) == []


def test_a_database_of_a_later_release_is_refused(database_url):
    with closing(Database(database_url)) as database:
        database.migrate()
        with database.write() as session:
            session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
        with pytest.raises(Invalid, match="later release"):
            database.migrate()


@pytest.mark.parametrize(
    "url", ["shoal.db", "mysql://user:hunter2@host/db", "sqlite://", "postgresql://h:port/d"]
)
def test_an_unusable_url_is_refused_without_repeating_it(url):
    with pytest.raises(Invalid, match="must be a URL") as error:
        Database(url)
    assert "hunter2" not in str(error.value)


def test_a_database_that_is_away_is_unavailable(tmp_path):
    with pytest.raises(Unavailable, match="database cannot be used"):
        Database(f"postgresql://shoal@/shoal?host={tmp_path}").migrate()


def test_a_turn_scans_no_table_that_grows_with_finished_jobs(tmp_path):
    statements = []
    with scripted_service(tmp_path) as service:

        @event.listens_for(service.database.engine, "before_cursor_execute")
        def note(_connection, _cursor, statement, parameters, _context, many):
            if not many:
                statements.append((statement, parameters))

        job = submit(service)
        settle(service)
        coordinator = service.runtime.coordinator(job)
        coordinator.report(10, loss=1.0)
        coordinator.tell("restored", 0)
        coordinator.report(10, loss=2.0)
        settle(service)
        coordinator.finish()
        assert settle(service, job).state == "succeeded"

        with service.database.engine.connect() as connection:
            plans = [
                row.detail
                for statement, parameters in list(statements)
                for row in connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {statement}", parameters)
            ]
    scanned = {plan.split()[1] for plan in plans if plan.startswith("SCAN")}
    assert scanned == {"blocks", "cluster", "nodes", "tenants"}


def test_the_admin_token_is_made_once_kept_private_and_stored_hashed(tmp_path):
    with scripted_service(tmp_path) as service:
        token = service.admin_token
        assert service.token_file.read_text().strip() == token
        assert service.token_file.stat().st_mode & 0o777 == 0o600
    with scripted_service(tmp_path) as service:
        assert auth.authenticate(service, token) == ADMIN
        with service.database.read() as session:
            assert token not in str(session.execute(select(*tables.Token.__table__.c)).all())


def test_a_given_admin_token_replaces_the_one_before(tmp_path):
    with scripted_service(tmp_path) as service:
        earlier = service.admin_token
    with scripted_service(tmp_path, admin_token="given\n") as service:
        assert auth.authenticate(service, "given") == ADMIN
        with pytest.raises(Unauthorized):
            auth.authenticate(service, earlier)


def test_two_services_cannot_share_a_home(tmp_path):
    with scripted_service(tmp_path), pytest.raises(Conflict, match="Another"), scripted_service(tmp_path):
        pass


def test_the_policy_is_remembered_unless_another_is_given(tmp_path):
    for given, in_force in [(None, "shoal"), ("drf", "drf"), (None, "drf")]:
        with scripted_service(tmp_path, policy=given) as service:
            assert cluster.view(service, ADMIN).policy == in_force


def test_the_pools_are_remembered_unless_others_are_given(tmp_path, monkeypatch):
    pool = {"name": "spot", "cpus": 8, "max_nodes": 2}
    for given, in_force in [(json.dumps([pool]), ["spot"]), ("", ["spot"]), ("[]", [])]:
        monkeypatch.setenv("SHOAL_POOLS", given)
        with scripted_service(tmp_path) as service:
            assert [one.name for one in cluster.view(service, ADMIN).pools] == in_force
    with pytest.raises(ValueError, match="same name"):
        Settings(pools=[pool, pool])


def test_a_backup_of_sqlite_that_was_taken_under_a_running_job_restores_elsewhere(tmp_path):
    home = tmp_path / "new/home"
    with scripted_service(tmp_path) as service:
        job, _ = start_job(service)
        store_checkpoint(service, job, "00001-000001", b"weights")
        shutil.copytree(tmp_path / "home/storage", home / "storage")
        with (
            closing(sqlite3.connect(tmp_path / "home/shoal.db")) as live,
            closing(sqlite3.connect(home / "shoal.db")) as copy,
        ):
            live.backup(copy)
    with scripted_service(tmp_path / "new") as service:
        restored = settle(service, job)
        assert (restored.state, restored.attempts) == ("running", 2)
        with service.database.read() as session:
            assert [one.name for one in retention.list_kept(session, job)] == ["00001-000001"]


def test_a_started_service_is_ready_once_its_cluster_answers_and_acts_by_itself(tmp_path):
    fake = FakeCluster()
    fake.reachable = False
    with scripted_service(tmp_path, fake) as service:
        service.start()
        assert "cut it off" in service.not_ready()
        job = submit(service)
        fake.reachable = True
        wait_until(lambda: jobs.get(service, ADMIN, job).state == "running")
        assert service.not_ready() is None
