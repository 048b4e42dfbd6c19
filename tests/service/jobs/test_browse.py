from shoal.service.identity.auth import Caller
from shoal.service.jobs import browse, jobs
from shoal.spec import JobSpec
from tests.support.cluster import submit
from tests.support.searches import start_search, trial


def names(service, caller, **asked):
    return [job.name for job in browse.browse(service, caller, **asked).jobs]


def test_a_search_takes_words_in_any_order_and_no_wildcards(service, admin):
    ids = [submit(service, name=name) for name in ("ResNet small", "resnet_large", "100% done")]
    assert names(service, admin, text="resnet") == ["resnet_large", "ResNet small"]
    assert names(service, admin, text=" SMALL  res") == ["ResNet small"]
    assert names(service, admin, text="t_") == ["resnet_large"]
    assert names(service, admin, text="%") == names(service, admin, text=ids[2][:8]) == ["100% done"]
    assert names(service, admin, tenant="other") == []


def test_pages_are_sorted_and_counted(service, admin):
    ids = [submit(service, name=name) for name in "cAbed"]
    jobs.cancel(service, admin, ids[0])
    by_name = {"sort": "name", "descending": False, "page_size": 2}
    shown = [names(service, admin, page=page, **by_name) for page in (-1, 2, 10**30)]
    assert shown == [["A", "b"], ["c", "d"], ["e"]]

    queued = browse.browse(service, admin, state="queued", **by_name)
    assert (queued.counts, queued.total, queued.pages) == ({"queued": 4, "cancelled": 1}, 4, 2)


def test_jobs_are_found_by_owner_and_by_a_label_with_spaces(service, admin):
    submit(service, name="labelled", labels={"a note": "two  words"})
    jobs.submit(service, Caller("ann"), JobSpec(name="hers", command="true"))
    assert names(service, admin, owner="ann") == ["hers"]
    assert names(service, admin, sort="owner") == ["hers", "labelled"]
    assert names(service, admin, label="a note=two  words") == ["labelled"]
    assert names(service, admin, text=" a note=two  words ") == ["labelled"]
    assert names(service, admin, label="a note=two") == []


def test_states_sort_in_the_order_of_a_jobs_life(service, admin):
    ids = {name: submit(service, name=name) for name in ("cancelled", "queued", "paused")}
    jobs.cancel(service, admin, ids["cancelled"])
    jobs.pause(service, admin, ids["paused"])
    assert names(service, admin, sort="state", descending=False) == ["queued", "paused", "cancelled"]


def test_a_trial_knows_its_search(service, admin):
    search_id = start_search(service, {"name": "sweep"})
    found = browse.trial_of(service, admin, trial(service, search_id, 2).id)
    assert found == browse.TrialOf(search_id, "sweep", 2)
    assert browse.trial_of(service, admin, submit(service)) is None
