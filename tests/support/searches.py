"""Searches on the scripted cluster, where the test says what each trial reports and which are stopped."""

from shoal.search_spec import SearchSpec
from shoal.service.searches import searches
from tests.support.cluster import ADMIN, settle

SEARCH = {
    "metric": "accuracy",
    "mode": "max",
    "trials": 3,
    "space": {"params.lr": {"choice": [0.1, 0.2, 0.3]}},
}


def search_spec(job=None, **search):
    return SearchSpec(**{"command": "python train.py", "search": SEARCH | search} | (job or {}))


def start_search(service, job=None, **search):
    """The id of a search whose first trials are running. `job` has the fields that its trials share."""
    search_id = searches.submit(service, ADMIN, search_spec(job, **search)).id
    settle(service)
    return search_id


def look(service, search_id):
    settle(service)
    return searches.get(service, ADMIN, search_id)


def trial(service, search_id, number):
    return look(service, search_id).trials[number - 1]


def coordinator(service, search_id, number):
    return service.runtime.coordinator(trial(service, search_id, number).id)


def report(service, search_id, number, epoch, **values):
    """A trial has ten epochs of 100 samples."""
    scripted = coordinator(service, search_id, number)
    scripted.progress(100 * epoch)
    scripted.report(100 * epoch, **values)
    settle(service)


def report_step(service, search_id, number, step, **values):
    """As a script without a Loop does."""
    scripted = coordinator(service, search_id, number)
    scripted.progress(step, unit="steps", total_samples=0, dataset_size=0, epoch=0, epochs=0)
    scripted.report(step, **values)
    settle(service)


def finish(service, search_id, number, error=None, **values):
    if values:
        report(service, search_id, number, 10, **values)
    coordinator(service, search_id, number).finish(error)
    settle(service)


def stop_early(service, search_id, number):
    """Has the driver stop a trial for what it last reported, and the trial obey."""
    driver = service.runtime.drivers[search_id]
    driver.stops[number] = driver.trials[number].results[-1]
    finish(service, search_id, number)
