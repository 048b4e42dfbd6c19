import pytest
from fastapi.testclient import TestClient

from tests.support.browser import chromium, watched_page


@pytest.fixture
def database_url(tmp_path):
    """The pages run no SQL of their own. The queries behind them are tested on both databases."""
    return f"sqlite:///{tmp_path / 'shoal.db'}"


@pytest.fixture(autouse=True)
def _serve_the_shared_app(app, monkeypatch):
    """A server that a test starts need not prepare the routes again."""

    def with_service(service):
        app.state.service = service
        return app

    monkeypatch.setattr("shoal.api.server.create_app", with_service)


@pytest.fixture
def visitor(app, service):
    """Sends what a browser would from one of the pages. It has not signed in."""
    app.state.service = service
    headers = {"Origin": "http://testserver"}
    with TestClient(app, "http://testserver/ui", headers=headers, raise_server_exceptions=False) as client:
        yield client


@pytest.fixture
def pages(visitor, service):
    """An admin who has signed in."""
    visitor.post("/sign-in", data={"token": service.admin_token}, follow_redirects=False)
    return visitor


@pytest.fixture(scope="module")
def browser():
    """Not for the whole session: while it lives, Playwright runs an event loop in the main thread."""
    with chromium() as browser:
        yield browser


@pytest.fixture
def complaints_and_page(browser):
    with watched_page(browser) as (page, complaints):
        yield complaints, page
    assert complaints == []


@pytest.fixture
def page(complaints_and_page):
    return complaints_and_page[1]


@pytest.fixture
def complaints(complaints_and_page):
    """A test that expects some takes them out."""
    return complaints_and_page[0]
