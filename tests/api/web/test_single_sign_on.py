"""Signing in through a real provider, in a real browser and with the real `shoal login`."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from shoal.api.server import answering, listen
from tests.support.browser import sign_in, watched_page
from tests.support.cluster import scripted_service, submit
from tests.support.people import add_tenants
from tests.support.processes import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def page(browser):
    with watched_page(browser) as (page, complaints):
        yield page
    assert [one for one in complaints if not re.search("status of (401|403|404|503)", one)] == []


@pytest.fixture
def service(idp, tmp_path):
    """A service that rechecks groups by itself, each second."""
    with listen("127.0.0.1", 0) as listener:
        settings = idp.reset(f"http://127.0.0.1:{listener.getsockname()[1]}")
        with scripted_service(tmp_path, **settings, oidc_recheck_s=1) as service:
            add_tenants(service, "vision")
            idp.set_person("one", "vision", "staff")
            service.start()
            with answering(service, listener):
                yield service


@pytest.fixture
def url(service):
    return service.settings.public_url


def go_to_provider(page, address):
    page.goto(address)
    page.get_by_role("link", name="Use single sign-on").click()
    expect(page.get_by_label("Subject")).to_be_visible()


def allow(page, subject="one"):
    page.get_by_label("Subject").fill(subject)
    page.get_by_role("button", name="Allow").click()


def expect_refusal(page, url, cause):
    expect(page.get_by_role("alert").filter(has_text=cause)).to_be_visible()
    assert "/ui/sign-in" in page.request.get(f"{url}/ui/jobs").url


def test_a_sign_in_returns_to_the_wanted_page_and_lasts_as_long_as_the_groups(idp, service, url, page):
    wanted = f"{url}/ui/jobs/{submit(service, tenant='vision', name='of-vision')}?x=a%26b"
    go_to_provider(page, wanted)
    allow(page)
    expect(page.get_by_role("heading", name="of-vision")).to_be_visible()
    expect(page.get_by_text("one@example.org")).to_be_visible()
    assert page.url == wanted
    page.goto("about:blank")

    idp.set_person("one", "staff")
    wait_until(lambda: page.request.get(wanted).status == 404)
    assert page.request.get(f"{url}/ui/jobs", max_redirects=0).status == 200
    idp.set_person("one")
    wait_until(lambda: page.request.get(f"{url}/ui/jobs", max_redirects=0).status == 303)
    go_to_provider(page, wanted)
    allow(page)
    expect_refusal(page, url, "named no groups of yours")


def test_an_answer_with_a_wrong_state_or_in_another_browser_signs_nobody_in(idp, url, page):
    begun = page.request.get(f"{url}/ui/sign-in/sso", max_redirects=0)
    answer = idp.allow(begun.headers["location"], "one")
    for wrong in (answer.copy_set_param("state", "wrong"), answer.copy_remove_param("state")):
        page.goto(str(wrong))
        expect_refusal(page, url, "was not started here")
    cookies = page.context.cookies()
    page.context.clear_cookies()
    page.goto(str(answer))
    expect_refusal(page, url, "was not started here")

    page.context.add_cookies(cookies)
    page.goto(str(answer))
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    page.context.add_cookies(cookies)
    page.goto(str(answer))
    expect_refusal(page, url, "invalid_grant")


def test_an_expired_token_a_denial_and_an_outage_are_explained_and_tokens_still_work(idp, service, url, page):
    idp.control(idTokenS=-3600)
    go_to_provider(page, url)
    allow(page)
    expect_refusal(page, url, "ID token is not valid: The token is expired")

    go_to_provider(page, url)
    page.get_by_role("button", name="Deny").click()
    expect_refusal(page, url, "access_denied")

    idp.control(outage="error")
    service.provider._documents.clear()
    page.get_by_role("link", name="Use single sign-on").click()
    expect_refusal(page, url, "gave no usable answer")
    sign_in(page, url, service.admin_token)


def test_a_form_that_was_typed_before_a_sign_in_ended_is_sent_after_another(idp, url, page):
    go_to_provider(page, f"{url}/ui/tokens")
    allow(page)
    expect(page.get_by_text("at the latest")).to_contain_text(re.compile("in (89|90)d"))
    page.get_by_label("Name").fill("typed-before")
    idp.disable("one")
    wait_until(lambda: page.request.get(f"{url}/ui/jobs", max_redirects=0).status == 303)
    page.get_by_role("button", name="Make the token").click()

    idp.set_person("one", "staff")
    with page.context.expect_page() as opened:
        page.get_by_role("link", name="Sign in in a new tab").click()
    opened.value.get_by_role("link", name="Use single sign-on").click()
    allow(opened.value)
    expect(opened.value.get_by_role("button", name="Sign out")).to_be_visible()
    page.get_by_role("button", name="Make the token").click()
    expect(page.get_by_role("heading", name="Copy the token typed-before")).to_be_visible()


def test_a_sign_in_from_another_address_says_where_it_leads(url, page):
    notice = page.get_by_text(f"That signs you in at {url},")
    page.goto(f"{url}/ui/tokens")
    expect(notice).to_have_count(0)
    page.goto(f"{url.replace('127.0.0.1', 'localhost')}/ui/tokens")
    expect(notice).to_be_visible()
    go_to_provider(page, page.url)
    allow(page)
    expect(page).to_have_url(f"{url}/ui/tokens")


@contextmanager
def command(home, *arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SHOAL_")}
    with subprocess.Popen(
        [sys.executable, "-m", "shoal", *arguments],
        env=environment | {"SHOAL_HOME": str(home)} | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def test_shoal_login_by_the_device_flow_as_a_linked_user(idp, service, url, page, tmp_path):
    def shoal(*arguments, **variables):
        with command(tmp_path / "laptop", *arguments, **variables) as process:
            return process.stdout.read()

    as_admin = {"SHOAL_URL": url, "SHOAL_TOKEN": service.admin_token}
    shoal("users", "create", "local", **as_admin)
    assert shoal("users", "link", "local", "one", **as_admin).split()[-1] == "one"
    with command(tmp_path / "laptop", "login", url, "--sso") as login:
        address, code = re.fullmatch(r"Open (\S+) .* code (\S+)\n", login.stdout.readline()).groups()
        page.goto(address)
        expect(page.locator("[name=user_code]")).to_have_value(code)
        page.get_by_role("button", name="Confirm").click()
        allow(page)
        assert (login.stdout.read(), login.wait()) == ("Logged in as local\n", 0)
    assert shoal("members", "list", "vision").split()[-4:] == ["local", "member", "-", "member"]

    idp.set_person("one")
    wait_until(lambda: "None of your groups" in shoal("whoami"))
