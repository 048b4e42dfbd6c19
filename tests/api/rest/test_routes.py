import hashlib
import io

from shoal.upload import archive
from tests.support.cluster import settle, submit
from tests.support.served import start_job, store_checkpoint, store_output

FORM = {"Content-Type": "application/x-www-form-urlencoded"}


def items(api, path, **query):
    """A whole list, two at a time."""
    page = api.get(path, params=query | {"limit": 2}).json()
    return page["items"] + (items(api, path, **query | {"cursor": page["next"]}) if page["next"] else [])


def test_a_spec_is_json_or_yaml_under_any_fitting_content_type(api):
    as_json, as_yaml = '{"command": "x", "params": {"lr": 1e-3}}', "command: x\nparams: {lr: 1e-3}"
    for body, content_type in [
        (as_json, "application/json; charset=utf-8"),
        (as_yaml, "application/yaml"),
        (as_yaml, "text/x-yaml"),
        (as_json, FORM["Content-Type"]),
        (as_yaml, FORM["Content-Type"]),
        (as_yaml, ""),
    ]:
        reply = api.post("/v1/jobs", content=body, headers={"Content-Type": content_type})
        assert reply.status_code == 201
        job = api.get(reply.headers["location"]).json()
        assert (job["state"], job["spec"]["params"]) == ("queued", {"lr": 0.001})


def test_a_bad_spec_is_explained_and_makes_no_job(api):
    for body, cause in [
        ('{"command": "x", "wrokers": {}}', "did you mean 'workers'"),
        ('{"recipe": "image-classification", "params": {"epochs": true}}', "params.epochs"),
        ('{"command": "x", "workers": {"cpus": 64}}', "64"),
        ("name: acommand: x", "--data-binary"),
    ]:
        reply = api.post("/v1/jobs", content=body, headers=FORM)
        assert reply.status_code == 422
        assert cause in reply.json()["detail"]
    assert items(api, "/v1/jobs") == []


def test_a_repeated_submit_gives_one_job(api):
    def post(command):
        return api.post("/v1/jobs", json={"command": command}, headers={"Idempotency-Key": "once"})

    assert post("x").json()["id"] == post("x").json()["id"]
    assert post("y").status_code == 409
    assert len(items(api, "/v1/jobs")) == 1


def test_jobs_are_listed_newest_first_and_filtered(api, service):
    ids = [submit(service, name=name) for name in ("a", "b%", "a", "größe", "a")]
    api.post(f"/v1/jobs/{ids[0]}/cancel")
    api.post(f"/v1/jobs/{ids[1]}/pause")

    def listed(**query):
        return [job["id"] for job in items(api, "/v1/jobs", **query)]

    assert listed() == ids[::-1]
    assert listed(name="a") == ids[::-2]
    assert listed(name="größe") == [ids[3]]
    assert listed(state=["cancelled", "paused"]) == [ids[1], ids[0]]
    assert listed(tenant="other") == []


def test_a_job_is_scaled_paused_resumed_and_cancelled(api, service):
    job_id, _ = start_job(service, workers={"min": 1, "max": 4})
    path = f"/v1/jobs/{job_id}"
    assert len(api.get(path).json()["workers"]) == 4

    assert api.patch(path, json={"workers": {"min": 2, "max": 2}}).status_code == 200
    settle(service)
    assert len(api.get(path).json()["workers"]) == 2
    assert "did you mean" in api.patch(path, json={"worker": {}}).json()["detail"]

    for action, state in [("pause", "paused"), ("resume", "running"), ("cancel", "cancelled")]:
        for _ in range(2):
            assert api.post(f"{path}/{action}").status_code == 200
            settle(service)
            assert api.get(path).json()["state"] == state
    assert api.post(f"{path}/resume").status_code == 409


def test_records_are_paged_and_filtered(api, service):
    job_id, coordinator = start_job(service)
    for number in range(5):
        coordinator.say(f"line {number}", rank=number % 2)
        coordinator.report(number, loss=1 / (number + 1), norm=float("inf"))
    coordinator.tell("joined", 4)
    settle(service)
    path = f"/v1/jobs/{job_id}"

    assert [line["text"] for line in items(api, f"{path}/logs", rank=1)] == ["line 1", "line 3"]
    assert [line["text"] for line in api.get(f"{path}/logs?tail=1").json()["items"]] == ["line 4"]
    assert [point["samples"] for point in items(api, f"{path}/metrics", name="loss")] == [0, 1, 2, 3, 4]
    assert api.get(path).json()["metrics"] == {"loss": 0.2, "norm": "Infinity"}
    assert "joined" in [event["kind"] for event in items(api, f"{path}/events")]


def test_an_upload_is_checked_stored_by_content_and_named_by_a_spec(api, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/train.py").write_text("pass")
    archive.pack(tmp_path / "code", packed := io.BytesIO())
    content = packed.getvalue()
    spec = {"command": "python train.py", "code": hashlib.sha256(content).hexdigest()}

    assert api.post("/v1/uploads", content=content[:-9]).status_code == 422
    assert api.post("/v1/jobs", json=spec).status_code == 404
    reply = api.post("/v1/uploads", content=content, headers=FORM)
    assert (reply.status_code, reply.json()["digest"]) == (201, spec["code"])
    assert api.post("/v1/jobs", json=spec).status_code == 201


def test_outputs_and_checkpoints_download(api, service):
    job_id, _ = start_job(service)
    path = f"/v1/jobs/{job_id}"
    store_output(service, job_id, 'plots/"größe".html', b"<script>")
    store_checkpoint(service, job_id, "00001-000001", b"old")
    store_checkpoint(service, job_id, "00001-000002", b"new")

    assert items(api, f"{path}/outputs") == [{"path": 'plots/"größe".html', "size_bytes": 8}]
    reply = api.get(f'{path}/outputs/plots/"größe".html')
    assert (reply.content, reply.headers["content-type"]) == (b"<script>", "application/octet-stream")
    assert reply.headers["content-disposition"].endswith("UTF-8''%22gr%C3%B6%C3%9Fe%22.html")
    assert api.get(f"{path}/outputs/..%2Fcheckpoints/00001-000001/model.safetensors").status_code == 404

    assert api.get(f"{path}/checkpoints/latest/model.safetensors").content == b"new"
    api.patch(f"{path}/checkpoints/00001-000001", json={"pinned": True})
    assert [checkpoint["pinned"] for checkpoint in items(api, f"{path}/checkpoints")] == [False, True]


def test_tenants_are_made_and_changed(api):
    assert api.post("/v1/tenants", content="name: vision\nceiling: {cpus: 2, gpus: 1}").status_code == 201
    assert api.post("/v1/tenants", json={"name": "vision"}).status_code == 409
    api.patch("/v1/tenants/vision", json={"ceiling": {"gpus": None}, "weight": 2})

    tenant = api.get("/v1/tenants/vision").json()
    assert (tenant["ceiling"]["cpus"], tenant["ceiling"]["gpus"], tenant["weight"]) == (2, None, 2)
    assert [tenant["name"] for tenant in items(api, "/v1/tenants")] == ["default", "vision"]
    assert (
        api.post("/v1/jobs", json={"command": "x", "tenant": "vision", "workers": {"min": 3}}).status_code
        == 422
    )
    for since in ("2026-01-01", "0001-01-01T00:00:00", "9999-12-31T23:59:59-23:00"):
        assert api.get("/v1/tenants/vision/usage", params={"since": since}).json()["worker_hours"] == 0


def test_the_cluster_shows_who_holds_it_and_takes_settings(api, service):
    job_id, _ = start_job(service)
    cluster = api.patch("/v1/cluster", json={"policy": "drf", "prices": {"cpu_hour": 0.5}}).json()
    assert (cluster["policy"], cluster["prices"]["cpu_hour"]) == ("drf", 0.5)
    nodes = api.get("/v1/cluster").json()["nodes"]
    assert [block["job"] for node in nodes for block in node["blocks"]] == [job_id]
    assert api.patch("/v1/cluster", json={"policy": "best"}).status_code == 422
