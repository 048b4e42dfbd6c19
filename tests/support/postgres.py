"""A throwaway PostgreSQL server, reached through a socket in its own folder."""

import itertools
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.support.processes import wait_until

# Of the rows that the migrations make, the version stays, and the lease is put back as it began.
_RECYCLE = """
CREATE SCHEMA IF NOT EXISTS recycled;
SET search_path = recycled;
SET session_replication_role = replica;  -- Foreign keys are not checked, so any order of tables will do.
DO $$ DECLARE one record; BEGIN
    FOR one IN SELECT relname, relkind FROM pg_class WHERE relnamespace = 'recycled'::regnamespace LOOP
        IF one.relkind = 'S' THEN PERFORM setval(one.relname::text, 1, false);
        ELSIF one.relname = 'lease' THEN UPDATE lease SET epoch = 0, holder = '', expires_at = 0;
        ELSIF one.relkind = 'r' AND one.relname <> 'alembic_version' THEN
            EXECUTE format('DELETE FROM %I', one.relname);
        END IF;
    END LOOP;
END $$
"""


class Server:
    def __init__(self, folder):
        self._folder = folder
        self._numbers = itertools.count()
        self._process = None

    def start(self):
        postgres = [program("postgres"), "-D", f"{self._folder}/data", "-k", self._folder, "-h", "", "-F"]
        self._process = subprocess.Popen(postgres, stderr=subprocess.DEVNULL, **_options(self._folder))
        wait_until(self.answers)

    def crash(self):
        """Ends it without a word to its clients' transactions. `start` recovers what was committed."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()

    def url(self, database):
        return f"postgresql://shoal@/{database}?host={self._folder}"

    def execute(self, statement):
        import psycopg

        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(statement)

    def answers(self):
        import psycopg

        with suppress(psycopg.OperationalError):
            self.execute("SELECT 1")
            return True
        return False

    def new_database(self):
        """A schema stands in for a database, which would take ten times as long to make."""
        name = f"test_{next(self._numbers)}"
        self.execute(f"CREATE SCHEMA {name}")
        return f"{self.url('postgres')}&options=-csearch_path%3D{name}"

    def recycled_database(self):
        """The same database at each call, without its rows. It keeps its tables, which are slow to make."""
        self.execute(_RECYCLE)
        return f"{self.url('postgres')}&options=-csearch_path%3Drecycled"


@contextmanager
def running():
    initdb = [
        program("initdb"),
        "-D",
        "data",
        "-U",
        "shoal",
        "-A",
        "trust",
        "-E",
        "UTF8",
        "--no-locale",
        "-N",
    ]
    with tempfile.TemporaryDirectory(prefix="shoal-pg-", dir=_memory_folder()) as folder:
        if account := _account():
            os.chown(folder, account["user"], account["group"])
        subprocess.run(initdb, check=True, **_options(folder))
        server = Server(folder)
        try:
            server.start()
            yield server
        finally:
            server.crash()


def program(name):
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if found is None:
        pytest.skip("PostgreSQL is not installed")
    return Path(found).resolve().with_name(name)


def _options(folder):
    return {"cwd": folder, "stdout": subprocess.DEVNULL, **_account()}


def _memory_folder():
    """Making and deleting its thousands of files can take a disk a minute."""
    return "/dev/shm" if os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 1 << 30 else None


def _account():
    """PostgreSQL refuses to run as root."""
    if os.geteuid() != 0:
        return {}
    try:
        user = pwd.getpwnam("postgres")
    except KeyError:
        user = pwd.getpwnam("nobody")
    return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
