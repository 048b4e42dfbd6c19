"""Models that are copies of a job's outputs, and models from searches."""

import io
import tarfile

import pytest
from fastapi.testclient import TestClient

from shoal.api.app import create_app
from shoal.client import Client
from shoal.errors import Conflict, Forbidden, Invalid, NotFound, TooLarge, Unavailable
from shoal.model_wire import NewModel
from shoal.service.artifacts import model_files, output_copies, registry, retention
from shoal.service.identity import sign_ins
from shoal.service.identity.auth import authenticate
from shoal.service.searches import best_model
from shoal.storage.stores import output_prefix
from tests.support.cluster import ADMIN, settle, submit
from tests.support.people import add_tenants, add_user
from tests.support.searches import finish, start_search, trial
from tests.support.served import served, start_job, store_checkpoint, store_output

FILES = {"log": b"1", "out/best/config": b"22", "out/best/a/w": b"333", "out/best-2": b""}
on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


def run(service, files=FILES, error=None, **spec):
    job, coordinator = start_job(service, **spec)
    coordinator.progress(100)
    coordinator.report(100, top1=0.9)
    for path, content in files.items():
        store_output(service, job, path, content)
    coordinator.finish(error)
    settle(service)
    return job


def register(service, job, caller=ADMIN, name="net", **fields):
    return best_model.register(service, caller, NewModel(name=name, job=job, **fields))


def unpacked(content, folder):
    with tarfile.open(fileobj=io.BytesIO(content)) as tar:
        return {one.name.removeprefix(f"{folder}/"): tar.extractfile(one).read() for one in tar}


def contents(service, model="net", caller=ADMIN):
    download, name = model_files.archive(service, caller, "default", model)
    content = b"".join(download.chunks)
    assert len(content) == download.size_bytes
    return unpacked(content, name.removesuffix(".tar"))


def copies(service):
    return len({key.split("/")[1] for key in service.storage.listing("tenants/default/models")})


def test_outputs_become_a_model_with_the_jobs_lineage_that_outlives_the_jobs_files(service):
    job = run(service, params={"lr": 0.1})
    model = register(service, job)
    assert (model.job, model.spec.params, model.checkpoint, model.output) == (job, {"lr": 0.1}, None, ".")
    assert (model.samples, model.metrics, model.file_count, model.size_bytes) == (100, {"top1": 0.9}, 4, 6)
    assert register(service, job, output="./") == model
    assert registry.list_models(service, ADMIN, metric="top1", least=0.8).items == [model]

    service.storage.delete(f"jobs/{job}")
    retention.clean_up(service)
    assert contents(service) == FILES
    registry.remove(service, ADMIN, None, "net:1")
    retention.clean_up(service)
    assert copies(service) == 0


@on_sqlite
def test_a_part_is_a_folder_or_a_file_whose_names_start_there(service):
    job = run(service)
    for output, expected in {
        "out/best/": {"config": b"22", "a/w": b"333"},
        "./out/best/a/w": {"w": b"333"},
        "output/log": {"log": b"1"},
        "output": FILES,
    }.items():
        register(service, job, output=output)
        assert contents(service) == expected
    for output in ("ou", "/log", "../output/log", "\0"):
        with pytest.raises(NotFound, match=r"It has log, out/\."):
            register(service, job, output=output)
    for output in ("out/be", "out/..", "out/last/config"):
        with pytest.raises(NotFound, match=r"It has out/best-2, out/best/\."):
            register(service, job, output=output)


@on_sqlite
def test_a_checkpoint_comes_first_and_unfinished_outputs_are_never_taken_unasked(service):
    job, coordinator = start_job(service)
    with pytest.raises(NotFound, match="no checkpoint and no outputs"):
        register(service, job)
    store_output(service, job, "half", b"")
    for fields in ({}, {"output": "half"}):
        with pytest.raises(Conflict, match="is running"):
            register(service, job, **fields)
    store_checkpoint(service, job, "00001-000001", b"weights")
    coordinator.finish()
    settle(service)
    assert register(service, job).checkpoint == "00001-000001"
    assert contents(service) == {"model.safetensors": b"weights"}
    assert register(service, job, output=".").version == 2

    failed = run(service, error="It crashed.")
    with pytest.raises(Conflict, match="may be unfinished"):
        register(service, failed)
    with pytest.raises(NotFound, match="no checkpoint 'latest'"):
        register(service, failed, checkpoint="latest")
    assert register(service, failed, output=".").file_count == 4


@on_sqlite
@pytest.mark.parametrize("trouble", ["outage", "change", "twin", "crash"])
def test_a_copy_that_is_disturbed_leaves_no_half_model_and_no_litter(service, monkeypatch, trouble):
    job, put = run(service), service.storage.put

    def disturbed(key, source):
        put(key, source)
        monkeypatch.undo()
        if trouble == "change":
            store_output(service, job, "log", b"longer")
        elif trouble == "twin":
            register(service, job)
        else:
            raise {"outage": OSError, "crash": SystemExit}[trouble]

    monkeypatch.setattr(service.storage, "put", disturbed)
    if trouble != "twin":
        with pytest.raises({"outage": Unavailable, "change": Conflict, "crash": SystemExit}[trouble]):
            register(service, job)
        assert registry.list_models(service, ADMIN).items == []
    assert register(service, job).version == 1
    retention.clean_up(service)
    assert copies(service) == (2 if trouble == "crash" else 1)
    tomorrow = retention.time.time() + output_copies.ABANDONED_S + 1
    monkeypatch.setattr("time.time", lambda: tomorrow)
    retention.clean_up(service)
    assert (copies(service), contents(service).keys()) == (1, FILES.keys())


@on_sqlite
def test_too_many_files_are_refused_and_a_lost_file_is_not_passed_over(service, monkeypatch):
    job = run(service)
    monkeypatch.setattr(output_copies, "MOST_FILES", 2)
    with pytest.raises(TooLarge, match="at most 2 files"):
        register(service, job)
    register(service, job, output="out/best")
    service.storage.delete_file(f"tenants/{min(service.storage.listing('tenants'))}")
    with pytest.raises(NotFound, match="is damaged"):
        model_files.list_files(service, ADMIN, None, "net")


@on_sqlite
def test_a_shared_model_gives_its_files_but_not_its_job_and_starts_no_job(service):
    add_tenants(service, "speech")
    guest = authenticate(service, add_user(service, "guest", speech="member").secret)
    job = run(service)
    register(service, job, output="out/best")
    for attempt in (lambda: register(service, job, guest), lambda: contents(service, caller=guest)):
        with pytest.raises(NotFound):
            attempt()
    registry.share(service, ADMIN, None, "net:1", "speech", shared=True)
    assert job not in registry.get(service, guest, "default", "net").model_dump_json()
    assert contents(service, caller=guest).keys() == {"config", "a/w"}
    outside = f"../../../../../{output_prefix(job)}/log"
    for path in (outside, "log", "a\0", "a", "config/x", "", "x" * 300, "x/" * 3000 + "x"):
        with pytest.raises(NotFound, match="has no file"):
            model_files.file(service, guest, "default", "net", path)
    with pytest.raises(Invalid, match="holds output files"):
        submit(service, tenant="speech", start_from={"model": "default/net"})


def test_a_search_stands_for_its_best_trial_once_it_is_over(service):
    search = start_search(service)
    viewer = authenticate(service, add_user(service, "viewer", default="viewer").secret)
    for number, accuracy in enumerate([0.5, 0.9, 0.7], 1):
        with pytest.raises(Conflict, match="may still change"):
            register(service, search)
        store_output(service, trial(service, search, number).id, "model", b"%d" % number)
        finish(service, search, number, accuracy=accuracy)
    with pytest.raises(Forbidden):
        register(service, search, viewer)
    model = register(service, search)
    assert (model.search, model.job, model.metrics) == (
        search,
        trial(service, search, 2).id,
        {"accuracy": 0.9},
    )
    assert contents(service) == {"model": b"2"}


@on_sqlite
def test_a_search_gives_the_checkpoint_that_earned_its_value(service):
    search = start_search(service, {"checkpoints": {"best": {"metric": "accuracy", "mode": "max"}}}, trials=1)
    for number, accuracy in enumerate([0.9, 0.6], 1):
        store_checkpoint(
            service, trial(service, search, 1).id, f"00001-00000{number}", b"", accuracy=accuracy
        )
    finish(service, search, 1, accuracy=0.6)
    assert register(service, search).checkpoint == "00001-000001"
    assert register(service, search, checkpoint="latest").checkpoint == "00001-000002"


@on_sqlite
def test_odd_names_reach_the_client_and_the_pages_unchanged(service, tmp_path):
    names = ["a b/%2e%2e", "é?#&=+", "<b>\"'", "a\\b", "-rf/...", "two\nlines", "end\n", "x" * 200]
    files = {name: name.encode() * 9000 for name in names}
    job = run(service, files)
    with served(service) as url:
        client = Client(url, service.admin_token)
        client.register_model(NewModel(name="net", job=job))
        folder = client.download_model("net", tmp_path / "model")
        assert len(client.download(job, tmp_path / "outputs")) == len(files)
    saved = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert saved == files

    cookie = sign_ins.sign_in(service, authenticate(service, service.admin_token))
    headers = {"Origin": "http://testserver"}
    with TestClient(create_app(service), cookies={"shoal": cookie}, headers=headers) as browser:
        assert "Register as a model" in browser.get(f"/ui/jobs/{job}").text
        page = browser.post("/ui/models", data={"name": "part", "job": job, "output": names[2]}).text
        assert ("part:1" in page, names[2] in page) == (True, False)
        assert unpacked(browser.get("/ui/models/net:1/files.tar?tenant=default").content, "net-1") == files
