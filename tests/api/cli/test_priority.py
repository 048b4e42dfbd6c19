import pytest

from shoal.client import Client
from shoal.schedulers.explanations import NO_ESTIMATE
from tests.support.cluster import settle, submit
from tests.support.searches import finish, look, start_search

pytestmark = pytest.mark.slow


def test_a_priority_decides_which_job_has_the_workers(shoal, service):
    shoal("cluster", "set", "--policy", "shoal")
    first, second = (settle(service, submit(service, workers=4)).id for _ in range(2))
    assert shoal("priority", first, -5).out == f"{first} now has priority -5\n"
    assert settle(service, second).state == "running"
    assert "its tenant's jobs of a priority above -5 hold 4 workers" in Client().job(first).reason
    assert shoal("priority", first, 0, "--json").json["spec"]["priority"] == 0
    assert shoal("priority", "--json", first, "-1").json["spec"]["priority"] == -1


@pytest.mark.parametrize("words", [["high"], ["-1000001"], ["1.5"], [], ["1", "--jsno"]])
def test_what_is_no_priority_changes_nothing(shoal, service, words):
    job_id = submit(service)
    assert shoal("priority", job_id, *words).status == 2
    assert Client().job(job_id).spec.priority == 0


def test_a_searchs_priority_reaches_its_open_trials_and_those_to_come(shoal, service):
    search_id = start_search(service, parallel=1)
    finish(service, search_id, 1, accuracy=0.5)
    assert shoal("priority", search_id, -2).out == f"{search_id} now has priority -2\n"
    finish(service, search_id, 2, accuracy=0.6)
    assert [trial.spec.priority for trial in look(service, search_id).trials] == [0, -2, -2]

    finish(service, search_id, 3, accuracy=0.7)
    assert "is in state succeeded" in shoal("priority", search_id, 1).err


def test_a_trial_that_makes_way_is_not_told_of_a_priority_that_nobody_set(shoal, service):
    shoal("cluster", "set", "--policy", "shoal")
    search_id = start_search(service, trials=20)

    def reasons():
        return {trial.reason for trial in look(service, search_id).trials if not trial.workers}

    submit(service, workers=4)
    assert reasons() == {
        "Waiting for 1 worker: its search counts as one job, "
        "and lets its tenant's other jobs have their turn. " + NO_ESTIMATE
    }
    submit(service, workers=2, priority=3)
    assert reasons() == {
        f"Waiting for 1 worker: its tenant's jobs of a priority above 0 hold 2 workers. {NO_ESTIMATE}"
    }


def test_a_tenants_limits_for_users_are_set_shown_and_lifted(shoal):
    header, row = shoal(
        "tenants", "create", "lab", "--user-ceiling", "gpus=2", "--max-priority", 0
    ).out.splitlines()
    assert header.split()[-4:] == ["USER", "CEILING", "MAX", "PRIORITY"]
    assert row.split()[-2:] == ["gpus=2", "0"]
    for bad in ("-1", "high", "1.5", ""):
        assert "priority" in shoal("tenants", "set", "lab", "--max-priority", bad).err
    assert shoal("tenants", "set", "lab", "--weight", 2, "--json").json["max_priority"] == 0
    lifted = shoal("tenants", "set", "lab", "--user-ceiling", "gpus=null", "--max-priority", "null")
    assert "MAX PRIORITY" not in lifted.out
