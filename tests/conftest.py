"""Fixtures that many tests share, and the rule that CI skips nothing but what needs a GPU."""

import gc
import os
import signal

import pytest

from tests.support import postgres


@pytest.fixture(scope="session")
def postgres_server():
    with postgres.running() as server:
        yield server


@pytest.fixture(scope="session")
def idp():
    """A real identity provider. A test begins with its `reset`."""
    from tests.support import oidc

    with oidc.running() as provider:
        yield provider


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def database_url(request, tmp_path):
    """An empty database of each kind."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'shoal.db'}"
    return request.getfixturevalue("postgres_server").new_database()


@pytest.fixture
def service(request, database_url, tmp_path):
    """A service on a scripted cluster of 2 nodes with 2 CPUs each. The test takes its turns."""
    from tests.support.cluster import scripted_service

    if database_url.startswith("postgresql"):
        database_url = request.getfixturevalue("postgres_server").recycled_database()
    with scripted_service(tmp_path, database=database_url) as service:
        yield service


@pytest.fixture
def admin(service):
    from shoal.service.identity.auth import authenticate

    return authenticate(service, service.admin_token)


def pytest_configure():
    # Started with `&`, pytest ignores SIGINT. Its children would too, and a test of Ctrl-C would hang.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would look through all that the tests import.


def pytest_runtest_logfinish():
    # Each `Loop` searches the heap for schedulers, which would get slower with all that earlier tests left.
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.freeze()  # Collecting on the way out takes up to a minute.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if not item.get_closest_marker("gpu") and not hasattr(report, "wasxfail"):
        _refuse_skip_in_ci(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    _refuse_skip_in_ci(report)
    return report


def _refuse_skip_in_ci(report):
    if report.skipped and os.environ.get("CI", "").lower() == "true":
        report.outcome = "failed"
        report.longrepr = f"In CI only a test marked `gpu` may be skipped. {report.longrepr[2]}"
