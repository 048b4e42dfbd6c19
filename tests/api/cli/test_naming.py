"""Finding work by its owner, and changing what it is called."""

import pytest

from shoal.client import Client
from shoal.errors import Conflict, Invalid
from shoal.service.identity import auth
from shoal.service.jobs import jobs
from shoal.spec import JobSpec
from shoal.wire import JobPatch
from tests.support.cluster import settle, submit
from tests.support.people import add_user
from tests.support.searches import finish, look, start_search

pytestmark = pytest.mark.slow


def ids(result):
    return [one["id"] for one in result.json]


def test_a_list_can_be_cut_to_one_owner(shoal, service):
    other = auth.authenticate(service, add_user(service, "other@lab", default="member").secret)
    own, theirs = submit(service), jobs.submit(service, other, JobSpec(command="true")).id
    assert ids(shoal("ps", "--mine", "--json")) == [own]
    assert ids(shoal("ps", "--owner", "other@lab", "--json")) == [theirs]
    search_id = start_search(service)
    assert ids(shoal("searches", "list", "--mine", "--json")) == [search_id]
    assert ids(shoal("searches", "list", "--owner", "other@lab", "--json")) == []
    assert "either --mine or --owner" in shoal("ps", "--mine", "--owner", "other@lab").err


def test_a_job_that_is_over_takes_a_name_and_labels_and_is_found_by_them(shoal, service):
    job_id = submit(service, name="old", labels={"kept": "1", "changed": "a", "removed": "x"})
    shoal("cancel", job_id)
    assert shoal("rename", job_id, "the best run").out == f"{job_id} is now named the best run\n"
    labelled = shoal("label", job_id, "changed=b=c", "new one=0.10", "--remove", "removed")
    assert labelled.out == f"{job_id} now has kept=1, changed=b=c, new one=0.10\n"

    for found in (["--name", "the best run"], ["--label", "changed=b=c"], ["--label", "kept"]):
        assert ids(shoal("ps", *found, "--json")) == [job_id]
    for gone in (["--name", "old"], ["--label", "changed=a"], ["--label", "removed"]):
        assert ids(shoal("ps", *gone, "--json")) == []
    assert Client().clone(job_id).name == "the best run"
    assert [entry.detail for entry in Client().audit(action="job.update")] == [
        "Label removed removed. Label changed set to 'b=c'. Label new one set to '0.10'.",
        "Renamed from 'old' to 'the best run'.",
    ]


def test_a_running_job_keeps_its_workers_through_a_new_name(shoal, service):
    before = settle(service, submit(service))
    shoal("rename", before.id, "new")
    after = settle(service, before.id)
    assert (after.name, after.state, after.attempts, after.workers) == ("new", "running", 1, before.workers)


def test_a_script_is_given_the_same_name_after_every_rename(shoal, service):
    job_id = submit(service, name="old")
    for name in ("new", "newer"):
        shoal("rename", job_id, name)
    assert settle(service, job_id).name == "newer"
    assert [work.job_name for work in service.runtime.work.values()] == ["old"]


def test_a_change_that_is_refused_in_part_is_not_made_at_all(shoal, service):
    job_id = submit(service, name="old", labels={str(number): "" for number in range(50)})
    with pytest.raises(Invalid, match="would have 51, and the most is 50"):
        Client().update_job(job_id, JobPatch(name="new", labels={"more": ""}))
    shoal("cancel", job_id)
    with pytest.raises(Conflict, match="cannot be changed"):
        Client().update_job(job_id, JobPatch(name="new", priority=1))
    assert Client().job(job_id).name == "old"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["label"], "give a label"),
        (["label", "best"], "has no value"),
        (["label", "a=1", "--remove", "a"], "given twice"),
        (["label", "a=" + "x" * 201], "200"),
        (["rename", ""], "name"),
    ],
)
def test_a_bad_name_or_label_is_explained(shoal, service, words, cause):
    result = shoal(words[0], submit(service), *words[1:])
    assert (result.status, cause in result.err) == (1, True), result.err


def test_a_searchs_labels_reach_all_its_trials_and_do_not_reopen_it(shoal, service):
    search_id = start_search(service, parallel=1)
    finish(service, search_id, 1, accuracy=0.5)
    shoal("label", search_id, "study=rates")
    finish(service, search_id, 2, accuracy=0.6)
    finish(service, search_id, 3, accuracy=0.7)
    assert len(ids(shoal("ps", "--label", "study=rates", "--json"))) == 3

    shoal("rename", search_id, "rates")
    search = look(service, search_id)
    assert (search.name, search.state) == ("rates", "succeeded")
