"""`shoal delete`, `shoal storage`, a tenant's terms for storage, and usage by owner."""

from tests.support.cluster import settle, skip_ahead
from tests.support.leftovers import cancelled_job_and_search, clean_up, finished_job
from tests.support.served import start_job


def test_delete_goes_on_past_a_refusal_and_says_so(service, shoal):
    job, search = cancelled_job_and_search(service, {"command": "train"}).values()
    running, _ = start_job(service)
    outcome = shoal("delete", running, "", job, search, job)
    assert (outcome.status, outcome.out) == (1, f"{job} is deleted\n{search} is deleted\n")
    assert outcome.err.startswith(f"shoal: Job {running} is running")
    assert f"There is no job '{job}'" in shoal("show", job).err

    job, search = cancelled_job_and_search(service, {"command": "train"}).values()
    assert "That is the id of a job" in shoal("searches", "delete", job).err
    outcome = shoal("searches", "delete", search, "--json")
    assert (outcome.status, outcome.json) == (0, {"deleted": [search]})


def test_storage_is_shown_and_its_terms_are_set_and_lifted(service, shoal, spec, tmp_path):
    small, large = finished_job(service), finished_job(service, bytes(5000))
    clean_up(service)
    terms = shoal("tenants", "set", "default", "--storage-quota-gb", "1e-6", "--delete-after-days", 30)
    assert terms.out.split()[-4:] == ["1e-06", "GB", "30", "days"]
    assert shoal("storage").out.split()[-6:] == ["5.37", "kB", "1", "kB", "30", "days"]
    listed = shoal("storage", "default", "-n", 1).out
    assert (large in listed, small in listed) == (True, False)
    assert [job["job"] for job in shoal("storage", "default", "--json").json["items"]] == [large, small]
    assert "storage quota of 1 kB" in shoal("submit", spec).err

    assert shoal("tenants", "set", "default", "--delete-after-days", 0).status == 1
    lifted = shoal("tenants", "set", "default", "--storage-quota-gb", "null", "--json").json
    assert (lifted["storage_quota_gb"], lifted["delete_after_days"]) == (None, 30)
    (file := tmp_path / "tenants.yaml").write_text("tenants: [{name: default, storage_quota_gb: 5}]")
    (change,) = shoal("tenants", "apply", file, "--json").json["changes"]
    assert change["detail"] == '{"storage_quota_gb":5.0,"delete_after_days":null}'


def test_usage_is_shown_by_owner(service, shoal):
    job, _ = start_job(service)
    skip_ahead(service, 3600)
    settle(service)
    assert shoal("usage", "--by-owner").out.splitlines()[1].split()[:2] == ["default", "admin"]
    for owner, is_listed in {"admin": True, "olga": False}.items():
        for form in ([], ["--csv"]):
            assert (job in shoal("usage", "default", "--owner", owner, *form).out) == is_listed
