"""`shoal doctor` without a cluster. `tests/helm/test_pods.py` runs it on one."""

import json
import socket
import sys
from contextlib import closing

import pytest
from sqlalchemy import text

from shoal.api.cli.commands import run
from shoal.service.db.database import Database
from shoal.service.doctor.checks import examine
from shoal.service.doctor.nodes import NodeReport, _inspect_node
from shoal.service.settings import Settings


@pytest.fixture
def finding(tmp_path):
    """Stops at the check that is asked for."""

    def find(check, **settings):
        with closing(examine(Settings(home=tmp_path / "home", **settings))) as findings:
            return next(each for each in findings if each.check == check)

    return find


@pytest.fixture
def closed_port():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def test_the_database_through_its_life(finding, database_url):
    def verdict():
        found = finding("database", database=database_url)
        return found.ok, found.detail

    def stamp(revision):
        with database.write() as session:
            session.execute(text("UPDATE alembic_version SET version_num = :new"), {"new": revision})

    assert "The service will make" in verdict()[1]
    with closing(Database(database_url)) as database:
        database.migrate()
        assert verdict()[1].endswith("with this release's tables.")
        stamp("0001")
        assert verdict()[1].endswith("The service will migrate its tables.")
        stamp("9999")
        assert verdict() == (False, "The database was written by a later release of Shoal.")


@pytest.mark.slow
def test_a_database_that_cannot_be_written(finding, postgres_server):
    url = postgres_server.new_database() + "%20-cdefault_transaction_read_only%3Don"
    found = finding("database", database=url)
    assert not found.ok
    assert "read-only" in found.detail


def test_a_database_that_is_away_or_is_none(finding, closed_port, tmp_path):
    away = finding("database", database=f"postgresql://shoal:hush@127.0.0.1:{closed_port}/shoal")
    assert not away.ok
    assert "refused" in away.detail
    assert "hush" not in away.detail
    (tmp_path / "notes").write_text("not a database " * 100)
    assert not finding("database", database=f"sqlite:///{tmp_path / 'notes'}").ok
    assert not finding("database", database="mysql://host/name").ok


def test_the_round_trip_leaves_nothing_behind(finding, tmp_path):
    assert finding("storage").ok
    assert list((tmp_path / "home").rglob("*")) == [tmp_path / "home" / "storage"]
    assert (tmp_path / "home").stat().st_mode & 0o077 == 0


def test_storage_that_cannot_be_used(finding, tmp_path):
    (tmp_path / "file").touch()
    assert "Not a directory" in finding("storage", storage=str(tmp_path / "file" / "storage")).detail
    assert not finding("storage", storage="gs://bucket").ok


@pytest.mark.parametrize("address", ["ray://head:10001", "head"])
def test_an_address_that_is_not_a_head_s(finding, address):
    assert "give the head's own address" in finding("ray", ray=address).detail


def test_a_node_whose_shoal_lacks_a_dependency_says_so(monkeypatch, tmp_path):
    monkeypatch.delitem(sys.modules, "shoal.storage.stores")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    report = _inspect_node(NodeReport("node", takes_workers=True, gpus=0), str(tmp_path), None)
    assert report.error.startswith("cannot import Shoal: import of pyarrow")


def test_the_command_goes_on_after_a_failure_and_exits_with_1(tmp_path, closed_port, capsys):
    options = ["--home", str(tmp_path), "--database", "nonsense", "--ray", f"127.0.0.1:{closed_port}"]
    with pytest.raises(SystemExit, match="1"):
        run(["doctor", *options, "--json"])
    findings = json.loads(capsys.readouterr().out)
    assert {each["check"]: each["ok"] for each in findings} == {
        "database": False,
        "storage": True,
        "ray": False,
    }
    assert findings[-1]["detail"].startswith("Nothing answers at 127.0.0.1")


@pytest.mark.slow
def test_a_machine_without_gpus_is_well(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(SystemExit, match="0"):
        run(["doctor", "--home", str(tmp_path)])
    rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    assert rows == [[check, "ok"] for check in ("database", "storage", "ray", "gpus")]
