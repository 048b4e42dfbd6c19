from shoal.model_wire import NewModel
from shoal.service.artifacts import files, registry
from tests.support.cluster import ADMIN, settle, submit
from tests.support.leftovers import CHECKPOINT, clean_up, fill, finished_job
from tests.support.searches import finish, start_search, trial
from tests.support.served import start_job
from tests.support.webhooks import NOWHERE, add_webhook


def test_a_job_is_deleted_from_the_page_of_storage_after_a_warning(service, pages):
    job, (running, _) = finished_job(service, name="<b>old</b>"), start_job(service)
    fill(service, running)
    files.pin(service, ADMIN, job, CHECKPOINT, True)
    assert "1 pinned checkpoint." in pages.get(f"/jobs/{job}/delete").text
    registry.register(service, ADMIN, NewModel(name="net", job=job))
    clean_up(service)
    listed = pages.get("/storage").text
    assert [f"/jobs/{one}/delete" in listed for one in (job, running)] == [True, False]
    assert pages.get(f"/jobs/{running}/delete").status_code == 409

    asking = pages.get(f"/jobs/{job}/delete").text
    for said in ("&lt;b&gt;old", "up to 177 B", "default/net:1"):
        assert said in asking
    assert "pinned" not in asking, "the model keeps it"
    assert pages.get(f"/jobs/{job}").status_code == 200
    assert job not in pages.post(f"/jobs/{job}/delete").raise_for_status().text
    assert job not in pages.get("/storage").text
    assert pages.get(f"/jobs/{job}").status_code == 404


def test_a_trial_leads_to_the_deletion_of_its_search(service, pages):
    search = start_search(service, trials=1)
    fill(service, job := trial(service, search, 1).id)
    finish(service, search, 1, accuracy=0.5)
    assert f"/searches/{search}/delete" in pages.get("/storage").text
    assert "Its 1 trial is deleted" in pages.get(f"/searches/{search}/delete").text
    assert search not in pages.post(f"/searches/{search}/delete").raise_for_status().text
    assert pages.get(f"/jobs/{job}").status_code == 404


def test_what_names_a_deleted_job_says_so_and_does_not_link_to_it(service, pages):
    add_webhook(service, NOWHERE)
    parent = finished_job(service)
    child = submit(service, after=[parent])
    search = start_search(service, {"after": [parent]}, trials=1)
    paths = [f"/jobs/{child}", f"/searches/{search}", "/tenants/default/webhooks"]
    assert all(f'/jobs/{parent}"' in pages.get(path).text for path in paths)
    for path in paths[:2]:
        pages.post(f"{path}/cancel").raise_for_status()
    settle(service)
    pages.post(f"/jobs/{parent}/delete").raise_for_status()
    for path in paths:
        page = pages.get(path).text
        assert f"{parent}</code> (deleted)" in page
        assert f"/jobs/{parent}" not in page
