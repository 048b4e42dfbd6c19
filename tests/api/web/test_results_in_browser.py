"""The pages of models and searches, and the form, in one browser against one server.

There is a test or more for each kind of fault that a page can have. Tests change only what they made.
"""

import io
import re
from itertools import combinations

import httpx
import pytest
from playwright.sync_api import expect

from shoal.api.web.pages.sign_in import link
from shoal.model_wire import NewModel
from shoal.service.artifacts import registry
from shoal.service.db import tables
from shoal.service.deletion import marking
from shoal.service.jobs import jobs
from shoal.service.searches import searches
from shoal.upload import archive
from tests.support.browser import plotted, watched_page
from tests.support.cluster import ADMIN, FakeCluster, scripted_service, settle, submit
from tests.support.people import add_tenants, add_user
from tests.support.results import (
    FOLDER,
    LONG,
    LONG_METRIC,
    MANY_METRICS,
    close_models,
    close_search,
    register_files,
    register_weights,
)
from tests.support.searches import search_spec
from tests.support.served import served, start_job, store_checkpoint

pytestmark = pytest.mark.slow

OTHER_TENANT = "speech-recognition-and-synthesis-team"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with scripted_service(tmp_path_factory.mktemp("results"), FakeCluster(nodes=4, slots=8)) as service:
        add_tenants(service, OTHER_TENANT)
        yield service


@pytest.fixture(scope="module")
def origin(service):
    with served(service) as url:
        yield url


@pytest.fixture(scope="module")
def shared_page(origin, browser):
    with watched_page(browser) as (page, complaints):
        yield page, complaints


@pytest.fixture
def page(shared_page, service, origin):
    """An admin's page at desktop width. The server may refuse a request, but no script may fail."""
    page, complaints = shared_page
    page.set_viewport_size({"width": 1280, "height": 1400})
    sign_in_as(page, service, origin, service.admin_token)
    yield page
    page.goto("about:blank")
    faults = [text for text in complaints if not re.search("responded with a status of 4", text)]
    complaints.clear()
    assert faults == []


@pytest.fixture
def site(origin):
    return f"{origin}/ui"


@pytest.fixture(scope="module")
def models(service):
    return close_models(service)


@pytest.fixture(scope="module")
def search_id(service):
    return close_search(service)


@pytest.fixture(scope="module")
def code(service, origin, tmp_path_factory):
    folder = tmp_path_factory.mktemp("code")
    (folder / "train.py").write_text("pass")
    archive.pack(folder, packed := io.BytesIO())
    headers = {"Authorization": f"Bearer {service.admin_token}"}
    reply = httpx.post(f"{origin}/v1/uploads", content=packed.getvalue(), headers=headers, trust_env=False)
    return reply.json()["digest"]


def sign_in_as(page, service, origin, token):
    page.request.get(origin + link(service, token, "/jobs"), max_redirects=0)


def cut_short(cells):
    """The texts that do not fit their boxes."""
    return cells.evaluate_all(
        "all => all.filter(one => one.scrollWidth > one.clientWidth + 1).map(one => one.innerText)"
    )


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def submitted(page, kind):
    """Sends the form, and returns the id of the job or search that the browser is led to."""
    press(page, "Submit")
    page.wait_for_url(re.compile(f"/ui/{kind}/"))
    return page.url.rpartition("/")[2]


def column(page, number):
    return page.locator(f"#leaderboard tbody td:nth-child({number})")


def test_close_values_and_long_names_of_models_look_different(page, site, models):
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(f"{site}/models?metric=val_accuracy")
        expect(page.locator(".named > a")).to_have_text([f"{LONG}-{letter}:1" for letter in "bac"])
        expect(page.locator(".sorted b")).to_have_text(["0.99999", "0.99995", "0.5"])
        assert cut_short(page.locator(".named, .named > a")) == []


def test_close_values_and_settings_of_trials_look_different(page, site, search_id):
    page.goto(f"{site}/searches/{search_id}")
    expect(column(page, 4).locator("b")).to_have_text(["0.99999", "0.99995", "0.4", "–", "–"])
    expect(page.locator(".callout")).to_contain_text(f"trial 2, with {LONG_METRIC} 0.99999.")
    best, second = (page.locator("#leaderboard tbody tr").nth(row).locator(".setting") for row in (0, 1))
    for cells, texts in [
        (best, {"0.99995", f"{FOLDER}/fold-b/train.tar", "0.05"}),
        (second, {"0.99999", f"{FOLDER}/fold-a/train.tar", '"0.05"'}),
    ]:
        assert texts <= set(cells.all_inner_texts())
        assert cut_short(cells) == []

    best, second = (plotted(page, "Settings", trace)["y"] for trace in (2, 1))
    assert all(one != other for one, other in zip(best, second, strict=True))
    labels = page.locator(".annotation-text").all_text_contents()
    assert {"0.99995", "0.99999", '"0.05"'} <= set(labels)
    assert [label.count("fold-a") - label.count("fold-b") for label in labels if "fold" in label] == [1, -1]


def test_no_metric_is_hidden_without_a_hint_and_each_can_be_sorted_by(page, site, models):
    page.goto(f"{site}/models?name={LONG}-a")
    expect(page.locator(".metrics li").first).to_have_text("val_accuracy 0.99995")
    page.get_by_role("link", name="and 22 more").click()
    assert set(page.locator("#metrics dt").all_inner_texts()) == {*MANY_METRICS, "val_accuracy", "error"}

    page.goto(f"{site}/models")
    last = list(MANY_METRICS)[-1]
    page.get_by_label("Sort by").select_option(last)
    expect(page.locator("#sorted")).to_have_text(last)
    expect(page.locator(".sorted b")).to_have_text(["3.286"] * 3)


def test_figures_say_what_they_cover(page, site, models, search_id):
    page.goto(f"{site}/models?metric=error")
    expect(page.locator("#scope")).to_contain_text("Models without a finite value of it are left out.")
    page.get_by_role("link", name=f"{LONG}-a:1").click()
    expect(page.locator("#metrics header")).to_contain_text("reported for exactly these weights")

    page.goto(f"{site}/searches")
    expect(page.locator(f"#{search_id}")).to_contain_text(
        re.compile(rf"by admin.*{LONG_METRIC} 0\.99999", re.S)
    )
    page.get_by_role("link", name=f"{LONG}-search").click()
    expect(page.locator(".heading")).to_contain_text("by admin")
    expect(page.locator(".stats .note").first).to_have_text("by trial 2, the highest")
    expect(page.locator(".stats dt + dd")).to_contain_text(["0.99999", "5", "1", "1", "0"])
    expect(page.locator("figcaption").last).to_contain_text("each trial that has a value")


def test_the_least_error_comes_first_and_an_arrow_shows_the_order(page, site, models):
    page.goto(f"{site}/models?metric=val_accuracy")
    page.get_by_role("link", name="error", exact=True).first.click()
    heading = page.locator("#sorted a")
    for values, arrow in [(["0.1", "0.2", "0.3"], "↑"), (["0.3", "0.2", "0.1"], "↓")]:
        expect(page.locator(".sorted b")).to_have_text(values)
        assert arrow in heading.evaluate("link => getComputedStyle(link, '::after').content")
        heading.click()


def test_a_trial_without_a_result_does_not_look_like_a_success(page, site, search_id):
    page.goto(f"{site}/searches/{search_id}")
    badges = page.locator("#leaderboard .badge")
    expect(badges).to_have_text(["succeeded", "succeeded", "stopped early", "diverged", "no value"])
    good, _, *others = badges.evaluate_all("all => all.map(one => getComputedStyle(one).color)")
    assert good not in others
    expect(column(page, 4).nth(3)).to_contain_text("latest NaN")
    expect(column(page, 5).nth(3)).to_contain_text(f"It diverged: its last {LONG_METRIC} is NaN")
    expect(column(page, 5).nth(4)).to_contain_text("It never reported")
    page.get_by_role("link", name="trial 3").click()
    expect(page.locator("main")).to_contain_text("It diverged")


def test_a_copy_of_a_recipe_job_keeps_its_folder_and_all_else(page, site, service, code):
    spec = {"command": None, "recipe": "image-classification", "code": code, "params": {"epochs": 2}}
    original = submit(service, **spec, labels={"study": "a b"}, sync={}, workers={"min": 1, "max": 3})
    page.goto(f"{site}/jobs/{original}")
    page.get_by_role("link", name="Submit a copy").click()
    expect(page.get_by_label("Code")).to_be_visible()
    copy = submitted(page, "jobs")
    assert jobs.get(service, ADMIN, copy).spec == jobs.get(service, ADMIN, original).spec
    for job_id in (original, copy):
        jobs.cancel(service, ADMIN, job_id)


def sign_in_again(page, service):
    with page.expect_popup() as popup:
        page.get_by_role("link", name="Sign in in a new tab").click()
    popup.value.get_by_label("Token").fill(service.admin_token)
    popup.value.keyboard.press("Enter")
    expect(popup.value.get_by_role("button", name="Sign out")).to_be_visible()
    popup.value.close()


def test_the_form_survives_the_end_of_the_sign_in(page, site, service):
    page.goto(f"{site}/submit")
    page.get_by_label("Name").fill("typed with care")
    page.context.clear_cookies()
    press(page, "Submit")
    expect(page.locator(".toast")).to_contain_text("This was not sent, because your sign-in has ended.")
    sign_in_again(page, service)
    job_id = submitted(page, "jobs")
    assert jobs.cancel(service, ADMIN, job_id).name == "typed with care"


def test_a_dialog_on_a_live_page_survives_the_end_of_the_sign_in_and_a_refusal(page, site, service):
    job_id, _ = start_job(service)
    store_checkpoint(service, job_id, "00001-000001", b"weights")
    page.goto(f"{site}/jobs/{job_id}")
    press(page, "Register as a model")
    page.get_by_label("Name", exact=True).fill("patient")
    page.get_by_label("Description").fill("Typed with care.")
    page.get_by_label("An output folder").fill("out")
    page.context.clear_cookies()
    expect(page.locator("#offline")).to_contain_text(
        "Your sign-in has ended."
    )  # The page has tried to refresh.
    press(page, "Register")
    sign_in_again(page, service)
    press(page, "Register")
    expect(page.locator(".toast")).to_contain_text("once it has ended")
    page.get_by_label("An output folder").fill("")
    press(page, "Register")
    expect(page.locator("h1")).to_have_text("patient:1")
    expect(page.locator("#description")).to_have_text("Typed with care.")


def test_a_live_page_with_nothing_typed_asks_for_a_new_sign_in(page, site):
    page.goto(f"{site}/searches")
    page.context.clear_cookies()
    expect(page.get_by_label("Token")).to_be_visible()


def test_lists_lead_back_as_well_as_on(page, site, service, monkeypatch):
    job_id, _ = start_job(service)
    store_checkpoint(service, job_id, "00001-000001", b"weights")
    for number in range(5):
        registry.register(service, ADMIN, NewModel(name=f"paged-{number}", job=job_id))
        searches.cancel(
            service, ADMIN, searches.submit(service, ADMIN, search_spec({"name": f"paged-{number}"})).id
        )
    for kind in ("models", "searches"):
        monkeypatch.setattr(f"shoal.api.web.pages.{kind}.PAGE_SIZE", 2)
        page.goto(f"{site}/{kind}")
        for step, first in [("Next", 2), ("Next", 0), ("Previous", 2), ("Next", 0), ("First", 4)]:
            page.get_by_role("link", name=step, exact=True).click()
            expect(page.locator(".named > a").first).to_contain_text(f"paged-{first}")


def test_a_model_says_that_its_job_is_deleted_and_does_not_link_to_it(page, site, service):
    model = register_weights(service, "orphan", {"loss": 0.5})
    marking.delete(service, ADMIN, tables.Job, model.job)
    for path in ("/models?name=orphan", "/models/orphan"):
        page.goto(site + path)
        expect(page.locator("main")).to_contain_text(f"{model.job} has been deleted")
        expect(page.locator(f"[href*='{model.job}'], [value='{model.job}']")).to_have_count(0)
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the weights").click()
    assert download.value.path().read_bytes() == b"weights"


def test_nine_settings_fit_and_numbers_ascend(page, site, search_id):
    page.goto(f"{site}/searches/{search_id}")
    plotted(page, "Settings")
    chart = page.get_by_role("img", name="Chart of Settings")
    labels = chart.locator(".annotation-text, .xtick text")
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 1400})
        page.wait_for_function(
            "chart => chart.firstChild.layout.width === chart.clientWidth", arg=chart.element_handle()
        )
        expect(chart.locator(".xtick")).to_have_count(10)
        boxes = labels.evaluate_all(
            "all => all.map(one => ({ ...one.getBoundingClientRect().toJSON(), text: one.textContent }))"
        )
        overlapping = [
            (one["text"], other["text"])
            for one, other in combinations(boxes, 2)
            if max(one["left"], other["left"]) < min(one["right"], other["right"])
            and max(one["top"], other["top"]) < min(one["bottom"], other["bottom"])
        ]
        assert overlapping == []
    upwards = [box["text"] for box in sorted(boxes, key=lambda box: -box["top"])]
    assert [text for text in upwards if text in ("128", "16", "512", "64")] == ["16", "64", "128", "512"]


def test_no_page_is_wider_than_a_phone(page, site, models, search_id):
    page.set_viewport_size({"width": 360, "height": 700})
    paths = [
        "/models",
        f"/models/{LONG}-a",
        "/searches",
        f"/searches/{search_id}",
        f"/submit?like_search={search_id}",
    ]
    for path in paths:
        page.goto(site + path)
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path


def test_a_model_is_downloaded_shared_and_removed_on_its_page(page, site, origin, service):
    old = register_files(service, "tagger", {"odd #1?.json": b"{}", "final/model.pt": b"weights"})
    register_weights(service, "tagger", {"loss": 0.25}, "The second try.", env={"SECRET_SAUCE": "1"})
    page.goto(f"{site}/models")
    page.get_by_role("link", name="tagger:1").click()
    expect(page.locator("#origin")).to_contain_text(old.job)
    expect(page.locator("#use")).to_contain_text("shoal models download default/tagger:1")
    with page.expect_download() as download:
        page.get_by_role("link", name="odd #1?.json").click()
    assert download.value.path().read_bytes() == b"{}"

    page.get_by_role("link", name="version 2 is newer").click()
    expect(page.locator("#spec")).to_contain_text("SECRET_SAUCE")
    page.get_by_label("Tenant to share with").fill("speech")
    press(page, "Share")
    expect(page.locator(".toast")).to_contain_text("There is no other tenant 'speech'.")
    page.get_by_label("Tenant to share with").fill(OTHER_TENANT)
    press(page, "Share")
    expect(page.locator("#shares li").first).to_contain_text(OTHER_TENANT)

    sign_in_as(page, service, origin, add_user(service, "outsider", **{OTHER_TENANT: "admin"}).secret)
    page.reload()
    expect(page.locator("#origin")).to_contain_text("Only default is shown its job and its spec.")
    expect(page.locator("#versions tbody tr")).to_have_count(1)
    expect(page.locator("main button, #spec")).to_have_count(0)
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the weights").click()
    assert download.value.path().read_bytes() == b"weights"

    sign_in_as(page, service, origin, service.admin_token)
    page.reload()
    press(page, f"Stop sharing with {OTHER_TENANT}")
    expect(page.locator("#unshared")).to_be_visible()
    press(page, "Remove")
    press(page, "Remove the version")
    expect(page.get_by_role("link", name="tagger:")).to_have_text(["tagger:1"])


def test_a_search_is_submitted_mended_and_copied(page, site, service, code):
    page.goto(f"{site}/searches")
    page.get_by_role("link", name="Submit a search").click()
    page.get_by_label("Recipe").select_option("")
    page.get_by_label("Command").fill("python train.py --lr ${params.lr:-0}")
    page.get_by_label("Code").fill(code)
    variables = [
        ("params.mistake", "choice", "1", ""),
        ("params.opt", "choice", "sgd, adam", ""),
        ("params.lr", "loguniform", "0.1, 1e-4", "params.opt: sgd"),
    ]
    for index, (name, kind, values, when) in enumerate(variables):
        if index:
            press(page, "Add a variable")
        row = page.locator(".variable").nth(index)
        row.get_by_label("Takes").select_option(kind)
        for label, text in {"Field": name, "Values or bounds": values, "Only when": when}.items():
            row.get_by_label(label).fill(text)
    page.get_by_label("Remove this variable").first.click()
    for label, text in {"Metric": "accuracy", "Settings to try": "many", "Worker-hours": "2.5"}.items():
        page.get_by_label(label, exact=True).fill(text)
    page.get_by_label("Better is").select_option("Higher")
    page.get_by_label("Early stopping").select_option("median")
    press(page, "Submit")

    bounds, trials = page.get_by_label("Values or bounds").last, page.get_by_label("Settings to try")
    expect(bounds).to_have_accessible_description(re.compile("the lower first"))
    expect(trials).to_have_accessible_description(re.compile("whole number"))
    bounds.fill("1e-4, 0.1")
    trials.fill("4")
    original = searches.get(service, ADMIN, submitted(page, "searches"))
    assert original.spec.code == code
    assert original.spec.search.model_dump(exclude_defaults=True) == {
        "metric": "accuracy",
        "mode": "max",
        "trials": 4,
        "worker_hours": 2.5,
        "early_stopping": "median",
        "space": {
            "params.opt": {"choice": ["sgd", "adam"]},
            "params.lr": {"loguniform": [1e-4, 0.1], "when": {"params.opt": "sgd"}},
        },
    }
    settle(service)
    expect(page.locator("#leaderboard tbody tr")).to_have_count(4)

    page.get_by_role("link", name="Submit a copy").click()
    copy = searches.get(service, ADMIN, submitted(page, "searches"))
    assert (copy.id != original.id, copy.spec) == (True, original.spec)
    for search in (original, copy):
        searches.cancel(service, ADMIN, search.id)
