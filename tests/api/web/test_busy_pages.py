"""The jobs, a job, a comparison and the cluster, in a browser, when there is much to show.

The tests share one server and one browser. Each leaves the cluster as the others expect to find it.
"""

import re
import time
from contextlib import contextmanager
from itertools import combinations, pairwise

import pytest
from playwright.sync_api import expect

from shoal.api.web.pages.sign_in import link
from shoal.service.db import tables
from shoal.service.db.database import insert_many
from shoal.service.jobs import jobs
from shoal.service.tenants import tenants
from shoal.storage.stores import output_prefix
from shoal.wire import TenantPatch
from tests.support.browser import plotted, watched_page
from tests.support.busy_cluster import LONG_HOST, MEMBER, METRIC, NAME, TENANT, busy_cluster
from tests.support.cluster import ADMIN, settle, submit
from tests.support.served import served, start_job, store_output

pytestmark = pytest.mark.slow

NO_GPU = {"gpus": 0}


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    with busy_cluster(tmp_path_factory.mktemp("busy")) as busy:
        yield busy


@pytest.fixture(scope="module")
def visit(busy, browser):
    """Opens a page with an empty cache, signed in by a token, and checks that it complains of nothing."""
    with served(busy.service) as url:

        @contextmanager
        def visit(token):
            with watched_page(browser) as (page, complaints):
                page.goto(url + link(busy.service, token, "/jobs"))
                yield page, complaints
            assert complaints == []

        yield visit


@pytest.fixture(scope="module")
def admins_visit(busy, visit):
    with visit(busy.service.admin_token) as opened:
        yield opened


@pytest.fixture
def page(admins_visit):
    """The list of jobs, as an admin first sees it. Its cache is kept, since plotly takes long to compile."""
    page, complaints = admins_visit
    page.set_viewport_size({"width": 1280, "height": 1400})
    page.evaluate("sessionStorage.removeItem('ticks:/ui/jobs')")
    go(page, "/jobs")
    yield page
    found, complaints[:] = list(complaints), []
    assert found == []


@pytest.fixture
def own_job(busy):
    """Starts a job that needs no GPU, and ends it after the test."""
    started = []
    jobs.pause(busy.service, ADMIN, busy.waiting)  # Nothing may pass it in the queue.

    def start(**fields):
        started.append(start_job(busy.service, **{"workers": NO_GPU} | fields))
        return started[-1]

    yield start
    for job_id, _ in started:
        jobs.cancel(busy.service, ADMIN, job_id)
    jobs.resume(busy.service, ADMIN, busy.waiting)
    settle(busy.service)


def go(page, path):
    page.goto(f"{page.url.partition('/ui/')[0]}/ui{path}")


def follow(link):
    """Waits for the next page's scripts too, which a test could otherwise outrun."""
    with link.page.expect_navigation():
        link.click()


def cells(page, heading):
    """Those in the row that has this heading."""
    return page.locator("tr", has=page.get_by_role("rowheader", name=heading, exact=True)).locator("td")


def stat(page, label):
    return page.locator(".stats div", has=page.get_by_text(label, exact=True)).locator("dd")


def cut_off(page, selector):
    """The texts of these elements that are not shown in full."""
    elements = page.locator(selector)
    assert elements.count()
    return elements.evaluate_all(
        """(all) => all.filter((one) => {
          const box = one.getBoundingClientRect(), card = one.closest(".card").getBoundingClientRect();
          return one.scrollWidth > one.clientWidth + 1 || !box.width || box.right > card.right;
        }).map((one) => one.textContent)"""
    )


# Two different values must not look the same.


def test_a_comparison_shows_what_tells_two_jobs_apart(page, busy):
    first, second = busy.twins
    go(page, f"/compare?job={first}&job={second}")
    expect(cells(page, "params.lr")).to_have_text(["0.05", '"0.05"'])
    expect(cells(page, "command")).to_contain_text(["--seed 0", "--seed 1"])
    expect(cells(page, "command").locator("mark")).to_have_text(["0", "1"])
    expect(cells(page, "accuracy")).to_have_text(["0.99995", "0.99999"])
    expect(page.locator(".legend li")).to_contain_text([first, second])
    names = [plotted(page, "loss", trace)["name"] for trace in (0, 1)]
    assert (first in names[0], second in names[1]) == (True, True)


def test_the_list_tells_apart_like_names_and_close_values(page, busy):
    for job_id, accuracy in zip(busy.twins, ("0.99995", "0.99999"), strict=True):
        expect(page.locator(f"#{job_id}")).to_contain_text(re.compile(rf"{job_id}.*{accuracy}", re.DOTALL))
    assert cut_off(page, "td.lead a") == []


# Nothing is hidden without a hint.


def test_no_mark_lies_under_another(page, busy):
    page.set_viewport_size({"width": 390, "height": 1400})
    go(page, f"/jobs/{busy.twins[0]}")
    marks = page.get_by_label("Chart of loss").locator(".xy2 .point")
    expect(marks).to_have_count(4)  # The two losses are one mark.
    for one, other in combinations([mark.bounding_box() for mark in marks.all()], 2):
        apart = [
            one[at] + one[size] <= other[at] or other[at] + other[size] <= one[at]
            for at, size in [("x", "width"), ("y", "height")]
        ]
        assert any(apart), (one, other)
    assert any("2 times" in text for text in plotted(page, "loss", trace=1)["hovertext"])


def test_routine_checkpoints_are_counted_and_leave_room_for_other_events(page, busy):
    go(page, f"/jobs/{busy.twins[0]}")
    timeline = page.locator(".timeline")
    expect(timeline).to_contain_text("Of 250 routine checkpoints")
    expect(timeline.locator(".checkpoint")).to_contain_text(["Saved checkpoint 249", "is damaged"])
    expect(timeline.locator(".joined")).to_have_count(1)
    page.get_by_role("link", name="List them").click()
    expect(timeline).to_contain_text("Saved checkpoint 248")


@pytest.mark.parametrize("width", [390, 1280])
def test_long_names_are_shown_in_full(page, busy, width):
    page.set_viewport_size({"width": width, "height": 900})
    go(page, "/cluster")
    expect(page.locator(".holders a", has_text=NAME.format(0))).to_have_count(2)
    expect(page.locator(".node .badge")).to_have_text(["spot", "spot", "draining"])
    expect(page.locator(".node h3").first).to_contain_text(LONG_HOST)
    assert cut_off(page, ".holders a, .holders small, .node h3, .node .tag, figcaption h3") == []
    go(page, f"/jobs/{busy.twins[0]}")
    expect(page.locator("figcaption h3", has_text=METRIC.format(""))).to_have_count(8)
    assert cut_off(page, "figcaption h3") == []


# Each figure says what it covers.


def test_the_cluster_page_keeps_a_members_figures_apart_from_the_clusters(visit, busy):
    with visit(busy.member_token) as (page, _):
        go(page, "/cluster")
        expect(page.locator("#whole")).to_contain_text(
            re.compile(r"The whole cluster.*GPUs in use\s*6", re.S)
        )
        expect(page.locator("#own")).to_contain_text(re.compile(r"Your tenants' jobs.*Running\s*2", re.S))
        expect(page.locator("#nodes")).to_contain_text("Other tenants' blocks count as in use")


def test_starting_jobs_are_counted(page, busy, own_job):
    busy.service.runtime.slow = True
    own_job(workers=NO_GPU | {"cpus": 3})  # No idle block has this shape.
    go(page, "/cluster")
    busy.service.runtime.slow = False
    expect(stat(page, "Starting").first).to_have_text("1")


def test_the_cost_follows_the_period_and_the_chart_follows_the_ceiling(page, busy):
    three_days_ago = int(time.time() // 3600 - 72) * 3600
    with busy.service.database.write() as session:
        used = {"worker_s": 0, "gpu_s": 0, "cost": 700}
        session.add(tables.Usage(job_id=busy.twins[0], tenant=TENANT, hour_at=three_days_ago, **used))
    cost = cells(page, "Together").nth(1)
    go(page, "/cluster?period=day")
    assert float(cost.inner_text()) < 700
    tenants.patch(busy.service, ADMIN, "default", TenantPatch(ceiling={"gpus": 30}))
    follow(page.get_by_role("link", name="Week"))
    expect(cost).to_have_text(re.compile(r"70\d\.\d\d"))
    page.get_by_label("Chart of default").scroll_into_view_if_needed()
    assert plotted(page, "default", trace=1)["y"] == [30, 30]
    tenants.patch(busy.service, ADMIN, "default", TenantPatch(ceiling={"gpus": 40}))
    page.wait_for_function(
        """() => document.querySelector("[aria-label='Chart of default']").firstChild.data[1].y[0] === 40"""
    )


def test_the_time_left_is_the_one_in_the_reason(page, busy, own_job):
    job_id, coordinator = own_job()
    coordinator.progress(0, total_samples=100_000, samples_per_s=2.0)
    coordinator.timing(1.0)  # The scheduler goes by this, which is five times as fast.
    settle(busy.service)
    go(page, f"/jobs/{job_id}")
    expect(page.locator("#reason")).to_contain_text("About 3 h to go")
    expect(stat(page, "Time left")).to_contain_text(["2h 4", "13h 53m for its whole budget"])
    go(page, "/jobs")
    expect(page.locator(f"#{job_id}")).to_contain_text("2h 4")


# No state misleads.


def test_a_missing_estimate_and_a_success_that_diverged_are_explained(page, busy):
    expect(page.locator(f"#{busy.diverged} .badge")).to_have_text(["succeeded", "not finite"])
    for path in (f"/jobs/{busy.waiting}", "/cluster"):
        go(page, path)
        expect(page.locator("main")).to_contain_text("Its start cannot be estimated: a job ahead of it")


def test_the_arrow_says_how_the_list_is_sorted(page):
    def arrows():
        return page.locator("th a").evaluate_all(
            """(links) => links.map((a) => a.textContent + getComputedStyle(a, "::after").content[2])
                               .filter((text) => !text.endsWith("↕"))"""
        )

    assert arrows() == ["Submitted↓"]
    go(page, "/jobs?sort=owner")
    assert arrows() == ["Owner↑"]
    expect(page.locator(".who a").first).to_have_text(MEMBER)
    follow(page.get_by_role("link", name="Owner", exact=True))
    expect(page.locator(".who a").first).to_have_text("admin")
    assert arrows() == ["Owner↓"]
    go(page, "/jobs?state=queued&sort=start")
    assert arrows() == ["Should start↑"]


# What the user has entered is kept, and what they have abandoned is not.


def test_ticks_outlast_a_search_and_another_tab(page, busy):
    page.locator(f"#{busy.diverged} input").check()
    page.get_by_label("Search", exact=True).fill("seed-1")
    expect(page.locator("td.lead a")).to_have_text([NAME.format(1)])
    expect(page.locator("shoal-ticks")).to_have_text("1 ticked, 1 not listed here")
    follow(page.get_by_role("link", name="Queued"))
    page.locator(f"#{busy.waiting} input").check()
    page.get_by_role("button", name="Compare selected").click()
    expect(page.locator(".comparison thead small")).to_have_text([busy.diverged, busy.waiting])

    page.go_back()
    expect(page.locator(f"#{busy.waiting} input")).to_be_checked()
    page.get_by_role("button", name="Clear").click()
    expect(page.locator("#compare")).to_be_hidden()
    go(page, "/jobs")
    expect(page.locator("td.pick :checked")).to_have_count(0)


def test_a_dialog_opens_with_the_values_in_force(page, busy):
    go(page, f"/jobs/{busy.twins[0]}")
    page.get_by_role("button", name="Scale").click()
    page.get_by_label("Most workers").fill("7")
    page.keyboard.press("Escape")
    page.get_by_role("button", name="Scale").click()
    assert page.get_by_label("Most workers").input_value() == "1"


def test_the_owner_is_a_filter_that_the_address_keeps(page, busy):
    owners, mine = page.locator(".who a"), page.get_by_role("switch", name="Mine")
    page.get_by_role("link", name=MEMBER).first.click()
    expect(page).to_have_url(re.compile(rf"\?owner={MEMBER}$"))
    expect(owners).to_have_text([MEMBER] * 3)
    follow(mine)
    expect(mine).to_be_checked()
    page.get_by_label("Search", exact=True).fill("rigid")
    expect(owners).to_have_text(["admin"])
    expect(page).to_have_url(re.compile(r"\?owner=admin&q=rigid$"))
    mine.click()
    expect(page).to_have_url(re.compile(r"\?q=rigid$"))


# No link is a dead end.


def test_a_label_leads_to_its_jobs_and_a_trial_to_its_search(page, busy):
    go(page, f"/jobs/{busy.twins[0]}")
    page.get_by_role("link", name="purpose of it").click()
    expect(page.locator("#jobs tbody tr")).to_have_id(busy.twins[0])
    page.get_by_role("link", name="Label: purpose of it").click()
    page.locator(f"#{busy.diverged} .lead a").click()
    page.get_by_role("link", name="sweep", exact=True).click()
    expect(page).to_have_url(re.compile(f"/searches/{busy.search}$"))


def test_a_ninth_job_waits_for_a_place_in_the_comparison(page, busy):
    ids = [submit(busy.service, name=f"ninefold {number}") for number in range(9)]
    for job_id in ids:
        jobs.cancel(busy.service, ADMIN, job_id)
    go(page, "/jobs?q=ninefold&order=asc")
    for box in page.locator("td.pick input").all():
        box.check()
    page.get_by_role("button", name="Compare selected").click()
    expect(page.locator("#left-out")).to_contain_text(ids[8])
    page.get_by_label("Leave out ninefold 0").click()
    expect(page.locator(".comparison thead small")).to_have_text(ids[1:])
    expect(page.locator("#left-out")).to_have_count(0)


def test_a_download_that_fails_saves_nothing_and_says_why(visit, busy):
    job_id = busy.twins[1]
    store_output(busy.service, job_id, "gone.txt", b"soon gone")
    with visit(busy.member_token) as (page, complaints):
        saved = []
        page.on("download", lambda download: saved.append(download.suggested_filename))
        # The page's updates are held back, or they would take the link away, and notice the sign-out first.
        updates = re.compile(rf"{job_id}($|/log\?|/charts/)")
        page.route(updates, lambda route: route.request.is_navigation_request() and route.continue_())
        go(page, f"/jobs/{job_id}")
        busy.service.storage.delete(output_prefix(job_id))
        page.get_by_role("link", name="gone.txt").click()
        expect(page.locator(".toast")).to_contain_text(f"Job {job_id} has no file 'gone.txt'.")
        with page.expect_download():
            page.get_by_role("link", name="Download").click()

        page.context.clear_cookies()
        page.get_by_role("link", name="Download").click()
        expect(page.get_by_label("Token")).to_be_visible()
        assert saved == [f"{job_id}.log"]
        complaints[:] = [text for text in complaints if "404" not in text]


# A page keeps up, and fits.


def test_the_log_skips_to_the_end_of_a_burst_and_says_so(page, busy, own_job):
    job_id, coordinator = own_job()
    coordinator.say("before the burst")
    settle(busy.service)
    go(page, f"/jobs/{job_id}")
    log = page.get_by_role("log")
    expect(log).to_contain_text("before the burst")
    line = {"job_id": job_id, "at": time.time(), "attempt": 1, "block": "b1", "rank": 0}
    with busy.service.database.write() as session:  # At once, so that the page cannot see a part of it.
        insert_many(session, tables.LogLine, [line | {"text": f"line {number}"} for number in range(20_000)])
    expect(log.locator("samp").last).to_have_text("line 19999")
    assert log.locator("> *").all_text_contents()[:3] == [
        "b1/0before the burst",
        "Lines are left out here. The whole log has them.",
        "b1/0line 19000",
    ]


def test_a_first_curve_does_not_wait_for_plotly(visit, busy):
    with visit(busy.member_token) as (page, _):
        page.wait_for_function("() => Object.keys(sessionStorage).some((key) => key.includes('plotly'))")
        held = []
        page.route("**/plotly-*.js", lambda route: held.append(route))
        page.goto(f"{page.url}/{busy.twins[1]}", wait_until="commit")
        sketch = page.get_by_label("Chart of loss").locator(".sketch path")
        expect(sketch).to_have_attribute("d", re.compile(r"M0 0(L[^L]+){48}L1000 1000"))
        held.pop().continue_()
        plotted(page, "loss")
        expect(sketch).to_have_count(0)


def test_a_long_user_name_adds_no_line_to_the_header(visit, busy):
    with visit(busy.member_token) as (page, _):
        for width, lines in [(360, 2), (700, 2), (1000, 1)]:
            page.set_viewport_size({"width": width, "height": 700})
            boxes = [one.bounding_box() for one in page.locator(".top a, .top button").all()]
            middles = sorted(box["y"] + box["height"] / 2 for box in boxes)
            assert 1 + sum(below - above > 5 for above, below in pairwise(middles)) == lines, width
            assert all(box["width"] > 20 and box["x"] + box["width"] <= width for box in boxes), width


@pytest.mark.parametrize("width", [360, 700, 1280])
def test_each_page_fits_the_window(page, busy, width):
    page.set_viewport_size({"width": width, "height": 700})
    first, second = busy.twins
    of_job = [f"/jobs/{first}{part}" for part in ("", "/workers", "/rename")]
    of_tenant = [f"/tenants/{TENANT}/{part}" for part in ("members", "secrets", "webhooks")]
    others = [
        "/jobs",
        f"/compare?job={first}&job={second}",
        "/cluster",
        "/storage",
        "/tenants",
        "/tokens",
        "/audit",
    ]
    for path in (*of_job, *of_tenant, *others):
        go(page, path)
        assert page.evaluate("document.documentElement.scrollWidth") == width, path
