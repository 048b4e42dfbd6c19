"""The pages in a real browser, against a real server."""

import shlex
import sys
import tarfile

import pytest
from playwright.sync_api import expect

from shoal.api.web.pages.sign_in import link
from shoal.service.app import Service
from shoal.service.jobs import jobs
from shoal.service.runtime.interface import Node
from shoal.service.settings import Settings
from tests.support.browser import plotted, sign_in
from tests.support.cluster import ADMIN, FakeCluster, scripted_service, settle, submit
from tests.support.journey import SCRIPTS
from tests.support.process_runtime import ProcessRuntime
from tests.support.searches import report, start_search, stop_early
from tests.support.served import served, start_job, store_checkpoint, store_output

pytestmark = pytest.mark.slow

MARKUP = '<a href="/x">%{x}</a><img src=x onerror=alert(1)>&amp;'


@pytest.fixture
def service(tmp_path):
    cluster = FakeCluster()
    cluster.nodes["node-0"] = Node("node-0", 2, 0, 16, labels={MARKUP: MARKUP})
    with scripted_service(tmp_path, cluster) as service:
        yield service


@pytest.fixture
def site(service, page):
    """The pages' root, with the page signed in."""
    with served(service) as url:
        page.goto(url + link(service, service.admin_token, "/jobs"))
        yield f"{url}/ui"
        page.close()


def test_a_job_is_submitted_watched_scaled_and_cancelled(page, tmp_path):
    settings = Settings(home=tmp_path, policy="fifo")
    with Service(settings, ProcessRuntime(nodes=2, slots=1)) as service, served(service) as url:
        service.start()
        sign_in(page, url, service.admin_token)
        expect(page.get_by_text("No jobs yet")).to_be_visible()

        page.get_by_role("link", name="Submit a job").click()
        page.get_by_label("Recipe").select_option("")
        page.get_by_label("Command").fill(shlex.join([sys.executable, str(SCRIPTS / "paced.py")]))
        page.get_by_label("Parameters").fill("epochs: 100000\nsamples: 400\nstep_s: 0.05")
        page.get_by_role("button", name="Submit").click()
        expect(page.locator("h1 .badge")).to_have_text("running")
        page.evaluate("window.neverReloaded = true")
        plotted(page, "loss", more_than=len(plotted(page, "loss")["x"]))
        expect(page.get_by_role("log")).to_contain_text("epoch 1 is done")

        page.get_by_role("button", name="Scale").click()
        page.get_by_label("Most workers").fill("2")
        page.keyboard.press("Enter")
        expect(page.locator(".timeline")).to_contain_text("Workers set to between 1 and 2 by admin.")
        expect(page.locator(".timeline .joined")).to_have_count(1)
        assert plotted(page, "loss", trace=1)["marker"]["symbol"] == ["triangle-up"]
        assert {plotted(page, "By block and node", trace)["text"][0] for trace in (1, 0)} == {"b1", "b2"}

        page.get_by_role("button", name="Cancel", exact=True).click()
        page.get_by_role("button", name="Cancel the job").click()
        expect(page.locator("h1 .badge")).to_have_text("cancelled")
        assert page.evaluate("window.neverReloaded")
        page.close()


def test_markup_stays_text(page, service, site):
    job_id, coordinator = start_job(service, name=MARKUP, params={MARKUP: MARKUP})
    other_id = submit(service)
    coordinator.progress(100)
    coordinator.report(100, **{MARKUP: 0.5})
    coordinator.say(MARKUP)
    store_output(service, job_id, MARKUP, b"weights")
    settle(service)

    def hovered():
        plotted(page, MARKUP)
        page.locator("shoal-chart .point").first.hover(force=True)
        return page.locator(".hovertext .name").first.text_content()

    for path in ("/jobs", "/cluster", f"/compare?job={job_id}&job={other_id}", f"/jobs/{job_id}"):
        page.goto(site + path)
        expect(page.locator("main")).to_contain_text(MARKUP)
        if job_id in path:
            assert hovered().startswith('<a href="/x"')
        assert page.locator("[href='/x'], main img, svg a").count() == 0
    expect(page.get_by_role("log").locator("samp")).to_have_text(MARKUP)
    with page.expect_download() as download:
        page.get_by_role("link", name=MARKUP).click()
    assert download.value.path().read_bytes() == b"weights"


def test_a_search_is_drawn_and_its_markup_stays_text(page, service, site):
    search_id = start_search(service, metric=MARKUP, trials=2, space={"params.x": {"grid": [MARKUP, "b"]}})
    for number in (1, 2):
        report(service, search_id, number, 1, **{MARKUP: number})
    stop_early(service, search_id, 1)
    page.goto(f"{site}/searches/{search_id}")
    assert plotted(page, MARKUP)["line"]["dash"] == "dot"
    assert plotted(page, "Settings", trace=1)["y"] == [0.75, 1]
    expect(page.locator(".annotation-text").first).to_have_text(f"{MARKUP[:15]}…")
    expect(page.locator("#leaderboard .badge")).to_have_text(["running", "stopped early"])
    assert page.locator("[href='/x'], main img, svg a").count() == 0


def test_the_list_keeps_its_filters_in_the_address_and_its_ticks_through_updates(page, service, site):
    for name in ("beta run", "alpha run", "other"):
        submit(service, name=name)
    page.get_by_label("Search", exact=True).press_sequentially("RUN")
    expect(page.locator("td.lead a")).to_have_text(["alpha run", "beta run"])
    page.get_by_role("link", name="Job", exact=True).click()
    expect(page).to_have_url(f"{site}/jobs?q=RUN&sort=name&order=asc")

    page.get_by_label("Compare beta run").check()
    submit(service, name="a new run")
    expect(page.locator("td.lead a")).to_have_text(["a new run", "alpha run", "beta run"])
    expect(page.get_by_label("Compare beta run")).to_be_focused()
    page.get_by_role("button", name="Compare selected").click()
    expect(page.locator(".legend")).to_have_text("beta run")


def test_the_log_follows_one_worker_and_a_zoom_brings_every_point(page, service, site):
    job_id, coordinator = start_job(service, workers={"min": 2, "per_block": 2})
    for samples in range(4000):
        coordinator.report(samples, loss=samples % 7)
    coordinator.say("from the first", rank=0)
    settle(service)
    page.goto(f"{site}/jobs/{job_id}")
    expect(page.get_by_role("log")).to_contain_text("from the first")
    page.get_by_label("Worker", exact=True).select_option("b1/1")
    for rank in (0, 1):
        coordinator.say(f"later from {rank}", rank=rank)
    settle(service)
    expect(page.get_by_role("log").locator("samp")).to_have_text(["later from 1"])

    assert len(plotted(page, "loss")["x"]) <= 1002
    box = page.locator("shoal-chart").first.bounding_box()
    page.mouse.move(box["x"] + 300, box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 400, box["y"] + 100, steps=4)
    page.mouse.up()
    page.wait_for_function("() => document.querySelector('shoal-chart').firstChild.data[0].x[0] > 0")
    shown = plotted(page, "loss")["x"]
    assert shown == list(range(shown[0], shown[-1] + 1))


def test_a_refusal_and_an_absent_server_are_both_told(page, complaints, service):
    job_id, _ = start_job(service)
    with served(service) as url:
        sign_in(page, f"{url}/ui/jobs/{job_id}", service.admin_token)
        page.get_by_role("button", name="Scale").click()
        page.get_by_label("Fewest workers").fill("3")
        page.keyboard.press("Enter")
        expect(page.locator(".toast")).to_contain_text("min (3) is above max (1)")
    expect(page.locator("#offline")).to_contain_text("The server cannot be reached.")

    jobs.pause(service, ADMIN, job_id)
    settle(service)
    with served(service, int(url.rpartition(":")[2])):
        expect(page.locator("h1 .badge")).to_have_text("paused")
        expect(page.locator("#offline")).to_be_hidden()
        page.close()
    complaints[:] = [text for text in complaints if not text.startswith("Failed to load resource")]


def test_no_page_is_wider_than_a_phone(page, service, site):
    job_id, coordinator = start_job(service, name="long" * 50)
    coordinator.progress(100)
    coordinator.report(100, **{"metric" * 30: 1})
    coordinator.say("line" * 200)
    settle(service)
    page.set_viewport_size({"width": 360, "height": 700})
    for path in ("/jobs", f"/jobs/{job_id}", f"/compare?job={job_id}", "/cluster", "/submit"):
        page.goto(site + path)
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path


def test_a_jobs_output_folder_is_registered_and_downloaded(page, service, site):
    job_id, coordinator = start_job(service)
    store_checkpoint(service, job_id, "00001-000001", b"weights")
    for path in ("log", "out/config.json", "out/model.pt"):
        store_output(service, job_id, path, b"saved")
    page.goto(f"{site}/jobs/{job_id}")
    page.get_by_role("button", name="Register as a model").click()
    page.get_by_label("Name").fill("tagger")
    page.get_by_label("An output folder").fill("out")
    coordinator.finish()
    settle(service)
    expect(page.locator("h1 .badge")).to_have_text("succeeded")  # The form must outlast this update.
    page.get_by_role("button", name="Register", exact=True).click()
    with page.expect_download() as download:
        page.get_by_role("link", name="2 files").click()
    with tarfile.open(download.value.path()) as archive:
        assert archive.getnames() == ["tagger-1/config.json", "tagger-1/model.pt"]
