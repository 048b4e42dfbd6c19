"""Single sign-on over several replicas, and what callers without a token can make a replica do."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from fastapi.testclient import TestClient
from sqlalchemy import func, select

from shoal.api.cli.remote.access import logout
from shoal.api.rest import strangers
from shoal.api.rest.throttle import BURST_S, Throttle
from shoal.client import Client, credentials, device_login
from shoal.errors import NotFound, Unauthorized
from shoal.service.db import tables
from shoal.service.identity.sso import flows
from shoal.service.identity.sso.provider import Refusal
from tests.support.cluster import scripted_service
from tests.support.processes import wait_until
from tests.support.served import served

pytestmark = pytest.mark.slow

URL = "https://shoal.example.org"


@pytest.fixture
def settings(idp):
    settings = idp.reset(URL)
    idp.set_person("one", "staff")
    return settings


@pytest.fixture
def service(settings, tmp_path):
    with scripted_service(tmp_path, **settings) as service:
        yield service


@pytest.fixture
def stranger(app, service):
    """No time passes for the limits on its rate."""
    app.state.service, app.state.throttle = service, Throttle(clock=lambda: 0)
    with TestClient(app, URL, headers={"Origin": URL}, follow_redirects=False) as client:
        yield client
    app.state.throttle = Throttle()


def count_rows(service):
    with service.database.read() as session:
        return [
            session.scalar(select(func.count()).select_from(one))
            for one in tables.Base.metadata.sorted_tables
        ]


def poll(stranger, handle):
    return stranger.post("/v1/logins/poll", json={"handle": handle})


def test_one_replica_finishes_what_another_began(idp, app, stranger, settings, postgres_server, tmp_path):
    shared = settings | {"database": postgres_server.recycled_database(), "secrets_key": "shared"}
    with (
        scripted_service(tmp_path / "a", **shared) as first,
        scripted_service(tmp_path / "b", **shared) as second,
    ):
        app.state.service = first
        tabs = [stranger.get("/ui/sign-in/sso", params={"next": path}) for path in ("/models", "/cluster")]
        login = stranger.post("/v1/logins").json()
        app.state.service = second
        answers = [stranger.get(str(idp.allow(tab.headers["location"], "one"))) for tab in tabs]
        assert [answer.headers["location"] for answer in answers] == ["/ui/models", "/ui/cluster"]
        assert list(stranger.cookies) == ["shoal"]
        idp.allow(login["url"], "one")
        secret = poll(stranger, login["handle"]).json()["secret"]

        app.state.service = first
        assert poll(stranger, login["handle"]).status_code == 401
        assert stranger.get("/ui/models").status_code == 200
        stranger.post("/ui/sign-out")
        left = stranger.get("/v1/tokens", headers={"Authorization": f"Bearer {secret}"}).json()["items"]
        assert sorted(token["name"] for token in left) == ["browser", "command-line"]


def test_a_flow_stores_nothing_and_its_handle_cannot_be_made_up(stranger, service, monkeypatch):
    before = count_rows(service)
    handle, begun = stranger.post("/v1/logins").json()["handle"], stranger.get("/ui/sign-in/sso")
    assert {"HttpOnly", "Secure", "SameSite=lax"} <= set(begun.headers["set-cookie"].split("; "))
    assert poll(stranger, handle).json() == {"secret": None, "slow_down": False}
    for wrong in ("", "é", handle[:-8], *stranger.cookies.values(), service.vault.seal("a tenant's secret")):
        assert "not started here" in poll(stranger, wrong).json()["detail"]
    assert count_rows(service) == before

    later = time.time() + 3600
    monkeypatch.setattr(flows.time, "time", lambda: later)
    assert "expired" in poll(stranger, handle).json()["detail"]


def test_a_code_from_another_flow_is_refused(idp, stranger):
    own, other = (idp.allow(stranger.get("/ui/sign-in/sso").headers["location"], "one") for _ in range(2))
    reply = stranger.get(str(own.copy_set_param("code", other.params["code"])))
    assert (reply.status_code, "invalid_grant" in reply.text) == (401, True)


def test_the_page_to_return_to_is_one_of_shoals_and_fits_a_cookie(stranger):
    assert stranger.get("/ui/sign-in/sso", params={"next": "//example.org"}).status_code == 422
    for path in ("/a" + "a" * 1995, "/a" + '"' * 1490, "/a" + "\x01" * 1490, "/a" + "é" * 7000):
        assert len(stranger.get("/ui/sign-in/sso", params={"next": path}).headers["set-cookie"]) < 4096


def test_strangers_may_begin_only_so_many_logins(stranger):
    allowed = strangers.PER_S["begin a login"] * BURST_S
    statuses = [stranger.post("/v1/logins").status_code for _ in range(allowed + 1)]
    assert statuses == [201] * allowed + [429]


def test_a_provider_that_hangs_holds_only_a_few_threads(idp, stranger, service):
    handle = stranger.post("/v1/logins").json()["handle"]
    idp.control(outage="hang")
    with ThreadPoolExecutor(strangers.AT_ONCE) as pool:
        polls = [pool.submit(poll, stranger, handle) for _ in range(strangers.AT_ONCE)]
        wait_until(lambda: idp.control() == strangers.AT_ONCE)
        assert poll(stranger, handle).status_code == 429
        assert stranger.get("/v1/jobs", headers={"Authorization": f"Bearer {service.admin_token}"}).is_success
        idp.control(outage=None)
        assert {one.result().status_code for one in polls} == {503}
    assert poll(stranger, handle).status_code == 200


def test_logging_out_revokes_the_token_or_says_why_not(idp, app, service, monkeypatch, tmp_path, capsys):
    def log_in(url):
        client = Client.from_sso(url, lambda login: idp.allow(login.url, "one"))
        client.login()
        return client

    app.state.service = service
    monkeypatch.setenv("SHOAL_HOME", str(tmp_path / "laptop"))
    monkeypatch.setattr(device_login, "time", SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: None))
    monkeypatch.setattr("shoal.api.server.create_app", lambda _: app)
    with served(service) as url:
        client = log_in(url)
        logout()
        assert "Its token is revoked" in capsys.readouterr().err
        with pytest.raises(Unauthorized, match="not valid"):
            client.whoami()
        log_in(url)
    logout()
    assert "could not be revoked" in capsys.readouterr().err
    assert credentials.last_login() is None


def test_the_client_waits_through_an_outage_and_slows_down_when_told(
    idp, app, stranger, service, monkeypatch
):
    def slow_down(_):
        del service.provider.redeem_device_code
        raise Refusal("slow_down")

    shown, waits = [], []
    before_each_poll = [
        lambda: idp.control(outage="error"),
        lambda: idp.control(outage=None),
        lambda: setattr(service.provider, "redeem_device_code", slow_down),
        lambda: idp.allow(shown[0].url, "one"),
        lambda: idp.allow(shown[1].url, "one") or idp.control(idTokenS=-3600),
    ]

    class Clock:
        monotonic = time.monotonic

        def sleep(seconds):
            waits.append(seconds)
            before_each_poll.pop(0)()

    monkeypatch.setattr(device_login, "time", Clock)
    monkeypatch.setattr("shoal.api.server.create_app", lambda _: app)
    with served(service) as url:
        assert Client.from_sso(url, shown.append).whoami().name == "one@example.org"
        assert waits == [5, 5, 5, 10]
        with pytest.raises(Unauthorized, match="expired"):
            Client.from_sso(url, shown.append)
        service.provider = None
        with pytest.raises(NotFound, match="has no single sign-on"):
            Client.from_sso(url, shown.append)
