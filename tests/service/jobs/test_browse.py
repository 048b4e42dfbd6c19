from shoal.service.jobs import browse, jobs
from tests.support.cluster import submit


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
