"""From page to page by clicks alone, in a real browser: each button leads where it says."""

import re

import pytest
from playwright.sync_api import expect

from shoal.api.web.pages.sign_in import link
from shoal.service.jobs import jobs
from tests.support.cluster import ADMIN, settle
from tests.support.continuing import end, failed_job, inherit
from tests.support.searches import finish, trial
from tests.support.served import served, store_checkpoint

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def signed_in(service, page):
    with served(service) as url:
        page.goto(url + link(service, service.admin_token, "/tenants"))
        yield
        page.close()


def click(page, name, leads_to, role="link"):
    """Returns what the pattern of the next page's path has in brackets."""
    with page.expect_navigation():
        page.get_by_role(role, name=name, exact=True).first.click()
    found = re.fullmatch(leads_to, page.url.partition("/ui")[2])
    assert found, page.url
    return found[found.lastindex or 0]


def press(page, name, leads_to):
    return click(page, name, leads_to, "button")


def test_a_failed_job_is_continued_renamed_and_deleted(page, service):
    failed = failed_job(service, name="first try", params={"epochs": 5})
    click(page, "Jobs", "/jobs")
    click(page, "first try", f"/jobs/{failed}")
    click(page, "Continue", f"/jobs/{failed}/continue")
    click(page, "Back", f"/jobs/{failed}")
    click(page, "Continue", f"/jobs/{failed}/continue")
    page.get_by_label("Parameters").fill("epochs: 9")
    second = press(page, "Continue", r"/jobs/(\w+)")
    assert inherit(service, second).spec.params == {"epochs": 9}
    end(service, second, error=None)

    click(page, "Storage", "/storage")
    expect(page.locator("td.lead code")).to_have_count(2)  # The two have one name.
    click(page, "Jobs", "/jobs")
    click(page, "first try", f"/jobs/{second}")
    click(page, "Rename", f"/jobs/{second}/rename")
    page.get_by_label("Name").fill("second try")
    press(page, "Save", f"/jobs/{second}")
    click(page, failed, f"/jobs/{failed}")
    click(page, "Delete", f"/jobs/{failed}/delete")
    click(page, "Keep it", f"/jobs/{failed}")
    click(page, "Delete", f"/jobs/{failed}/delete")
    press(page, "Delete the job", "/jobs")

    click(page, "second try", f"/jobs/{second}")
    expect(page.locator(".heading")).to_contain_text(f"continues {failed} (deleted)")
    click(page, "Storage", "/storage")
    click(page, "Delete", rf"/jobs/{second}/delete\?.*")
    click(page, "Keep it", r"/storage\?tenant=default")
    click(page, "Delete", rf"/jobs/{second}/delete\?.*")
    press(page, "Delete the job", r"/storage\?tenant=default")
    assert jobs.list_jobs(service, ADMIN).items == []


def test_a_search_goes_from_the_form_to_a_model_that_outlives_it(page, service):
    click(page, "Searches", "/searches")
    click(page, "Submit a search", r"/submit\?kind=search")
    page.get_by_label("Recipe").select_option("")
    page.get_by_label("Better is").select_option("Higher")
    typed = {"Name": "rates", "Command": "python train.py", "Metric": "accuracy", "Settings to try": "1"}
    for label, text in (typed | {"Field": "params.lr", "Values or bounds": "0.1, 0.2"}).items():
        page.get_by_label(label, exact=True).fill(text)
    search = press(page, "Submit", r"/searches/(\w+)")
    settle(service)
    best = trial(service, search, 1).id
    store_checkpoint(service, best, "00001-000001", b"weights", accuracy=0.9)
    finish(service, search, 1, accuracy=0.9)

    click(page, "Rename", f"/searches/{search}/rename")
    page.get_by_label("Labels").fill("study: rates")
    press(page, "Save", f"/searches/{search}")
    expect(page.locator(".heading")).to_contain_text("study=rates")
    page.get_by_role("button", name="Register as a model").click()
    page.get_by_label("Name", exact=True).fill("net")
    model = r"/models/net:1\?tenant=default"
    press(page, "Register", model)
    click(page, search, f"/searches/{search}")
    click(page, "Delete", f"/searches/{search}/delete")
    press(page, "Delete the search", "/searches")

    for name, path in [("Models", "/models"), ("net:1", model)]:
        click(page, name, path)
        expect(page.locator("main")).to_contain_text(f"{best} has been deleted")
        expect(page.locator(f"[href*='{search}'], [href*='{best}']")).to_have_count(0)
