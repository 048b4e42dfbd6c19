"""The pages for tokens, members, secrets, the audit trail and renaming, in a real browser."""

import pytest
from playwright.sync_api import expect

from shoal.api.web.paging import PAGE_SIZE
from shoal.errors import Unauthorized
from shoal.service.db import tables
from shoal.service.identity import auth, members
from shoal.service.jobs import jobs
from tests.support.browser import sign_in, watched_page
from tests.support.cluster import ADMIN, submit
from tests.support.people import add_user, issue
from tests.support.served import served

pytestmark = pytest.mark.slow

LONG_NAME = "someone.with.a.long.name+training@a-department.a-university.example"


@pytest.fixture
def visit(app, browser, service, monkeypatch):
    """Opens a page as the default tenant's admin."""
    app.state.service = service
    monkeypatch.setattr("shoal.api.server.create_app", lambda _: app)
    token = add_user(service, LONG_NAME, default="admin")
    with served(service) as url, watched_page(browser) as (page, complaints):
        sign_in(page, f"{url}/ui/jobs", token.secret)

        def visit(path):
            page.goto(f"{url}/ui{path}")
            return page

        yield visit
    assert [one for one in complaints if "status of 4" not in one] == []


def confirm(page, verb, what):
    page.get_by_role("button", name=f"{verb} {what}").click()
    page.get_by_role("button", name=f"{verb} the ").click()


def test_a_token_is_shown_once_works_and_can_be_revoked(visit, service):
    page = visit("/jobs")
    page.get_by_role("link", name=LONG_NAME).click()
    page.get_by_label("Name").fill("My laptop")
    page.get_by_label("Lifetime").select_option("30 days")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Name")).to_have_attribute("aria-invalid", "true")
    expect(page.get_by_label("Lifetime")).to_have_value(str(30 * 86400))

    page.get_by_label("Name").fill("laptop")
    page.keyboard.press("Enter")
    secret = page.locator(".new-secret").inner_text()
    assert auth.authenticate(service, secret).name == LONG_NAME
    page.reload()
    expect(page.get_by_text("The token laptop was made already")).to_be_visible()
    expect(page.get_by_role("row").filter(has_text="laptop")).to_have_count(1)
    assert secret not in page.content()

    confirm(page, "Revoke", "laptop")
    expect(page.get_by_role("row").filter(has_text="laptop")).to_have_count(0)
    with pytest.raises(Unauthorized):
        auth.authenticate(service, secret)


def test_an_admin_makes_a_token_for_a_service(visit, service):
    page = visit("/tokens")
    expect(page.get_by_label("With the role")).to_be_hidden()
    page.get_by_label("Acts as").select_option("A service of default")
    page.get_by_label("With the role").select_option("viewer")
    page.get_by_label("Name").fill("dashboard")
    page.keyboard.press("Enter")
    caller = auth.authenticate(service, page.locator(".new-secret").inner_text())
    assert (caller.name, caller.roles) == ("default/dashboard", {"default": "viewer"})


def test_others_tokens_come_a_page_at_a_time_below_all_of_ones_own(visit, service):
    for _ in range(PAGE_SIZE + 1):
        issue(service, name="pipeline", tenant="default", role="member")
    page = visit("/tokens")
    expect(page.get_by_role("row").filter(has_text="pipeline")).to_have_count(PAGE_SIZE)
    page.get_by_role("link", name="Next").click()
    expect(page.get_by_role("row").filter(has_text="pipeline")).to_have_count(1)
    expect(page.get_by_text("this sign-in")).to_be_visible()


def test_members_are_added_and_removed_and_the_audit_trail_says_so(visit, service):
    add_user(service, "newcomer")
    page = visit("/tenants/default/members")
    page.get_by_label("User").fill("newcomre")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert").filter(has_text="There is no user 'newcomre'")).to_be_visible()
    page.get_by_label("User").fill("newcomer ")
    page.keyboard.press("Enter")
    expect(page.get_by_role("row").filter(has_text="newcomer")).to_contain_text("member")

    confirm(page, "Remove", "newcomer")
    expect(page.get_by_role("row").filter(has_text="newcomer")).to_have_count(0)
    assert [one.user for one in members.list_members(service, ADMIN, "default").items] == [LONG_NAME]

    page.get_by_role("link", name="Audit trail").click()
    page.get_by_role("link", name="newcomer").first.click()
    expect(page.locator("tbody td:nth-child(3)")).to_have_text(["member.remove", "member.set"])


@pytest.mark.parametrize(
    ("typed", "stored"),
    [(" one-line+&=é\n", "one-line+&=é"), ("first line\nsecond line\n", "first line\nsecond line\n")],
)
def test_a_secret_is_stored_as_the_command_would_store_it_and_is_not_shown(visit, service, typed, stored):
    page = visit("/tenants/default/secrets")
    page.get_by_label("Name").fill("KEY")
    page.get_by_label("Value").fill(typed)
    page.get_by_role("button", name="Set the secret").click()
    expect(page.get_by_label("Value")).to_have_value("")
    with service.database.read() as session:
        assert service.vault.open(session.get(tables.Secret, ("default", "KEY")).sealed) == stored

    confirm(page, "Remove", "KEY")
    expect(page.get_by_text("No secrets")).to_be_visible()


def test_a_job_is_renamed_and_relabelled_and_a_mistake_loses_nothing(visit, service):
    job_id = submit(service, labels={"kept": "1e3", "removed": "x"})
    page = visit(f"/jobs/{job_id}/rename")
    page.get_by_label("Name").fill("<b>new</b>")
    labels = page.get_by_label("Labels")
    kept = labels.input_value().splitlines()[0]
    labels.fill("study=rates")
    page.get_by_role("button", name="Save").click()
    expect(labels).to_have_attribute("aria-invalid", "true")
    expect(labels).to_have_value("study=rates")

    labels.fill(f"{kept}\nrate: 0.10")
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("<b>new</b>")
    assert jobs.get(service, ADMIN, job_id).spec.labels == {"kept": "1e3", "rate": "0.10"}
