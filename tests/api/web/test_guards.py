"""How a browser gets in, and what other sites cannot make it do."""

from collections import defaultdict

import pytest

from shoal.api.web.app import ROUTERS
from shoal.api.web.pages.sign_in import link
from tests.support.cluster import settle
from tests.support.served import start_job

CHECKPOINT = "00001-000001"
QUERY = {"metric": "loss", "tenant": "default", "resource": "cpus", "period": "hour"}


def every_route(job_id, search_id="s0"):
    """Each route's method and address. A part that is not named here is refused before it is looked up."""
    parts = defaultdict(lambda: "x")
    parts |= {"job_id": job_id, "name": CHECKPOINT, "file": "model.safetensors", "path": "model.pt"}
    parts |= {"action": "cancel", "search_id": search_id, "model": "net:1"}
    return [
        (method, route.path_format.format_map(parts))
        for router in ROUTERS
        for route in router.routes
        for method in route.methods
        if not route.path.startswith("/sign-")
    ]


def is_signed_in(client):
    return client.get("/jobs", follow_redirects=False).status_code == 200


def test_every_route_asks_for_a_sign_in(visitor):
    for method, path in every_route("j0"):
        reply = visitor.request(method, path, params=QUERY, follow_redirects=False)
        assert reply.headers["location"].startswith("/ui/sign-in"), path
        assert "script-src 'self';" in reply.headers["content-security-policy"]


def test_a_sign_in_returns_to_the_page_that_was_wanted(visitor, service):
    form = visitor.get("/jobs?state=failed")
    assert "not valid" in visitor.post(form.url, data={"token": "wrong"}).text
    reply = visitor.post(form.url, data={"token": f" {service.admin_token}\r\n"})
    assert reply.url == "http://testserver/ui/jobs?state=failed"

    cookie = reply.history[0].headers["set-cookie"]
    assert {"HttpOnly", "SameSite=lax", "Path=/ui"} <= set(cookie.split("; "))
    assert service.admin_token not in cookie
    assert visitor.get("http://testserver/v1/jobs").status_code == 401


@pytest.mark.parametrize("elsewhere", ["https://example.org", "//example.org", "/../v1", "/a\\b"])
def test_a_sign_in_leads_only_to_a_page(visitor, service, elsewhere):
    reply = visitor.post("/sign-in", params={"next": elsewhere}, data={"token": service.admin_token})
    assert reply.status_code == 422


def test_the_cookie_is_secure_behind_tls(visitor, service):
    form, proxied = {"token": service.admin_token}, {"X-Forwarded-Proto": "https"}
    reply = visitor.post("/sign-in", data=form, headers=proxied, follow_redirects=False)
    assert "Secure" in reply.headers["set-cookie"].split("; ")


def test_signing_out_ends_a_copied_cookie_too(pages):
    copied = dict(pages.cookies)
    pages.post("/sign-out")
    pages.cookies = copied
    assert not is_signed_in(pages)


def test_a_link_signs_in_once(visitor, service):
    address = "http://testserver" + link(service, service.admin_token, "/cluster")
    assert service.admin_token not in address
    assert visitor.get(address).url == visitor.get(address).url == "http://testserver/ui/cluster"
    visitor.cookies.clear()
    assert "used already" in visitor.get(address).text
    assert not is_signed_in(visitor)


@pytest.mark.parametrize(
    "headers",
    [{"Origin": "http://testserver:81"}, {"Origin": "null"}, {"Origin": ""}, {"Sec-Fetch-Site": "same-site"}],
)
def test_a_form_from_another_site_does_nothing(pages, service, admin, headers):
    job_id, _ = start_job(service)
    for method, path in [*every_route(job_id), ("POST", "/sign-in"), ("POST", "/sign-out")]:
        if method == "POST":
            assert pages.post(path, headers=headers).status_code == 403, path
    assert settle(service, job_id).state == "running"
