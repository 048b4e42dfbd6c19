import pytest

from shoal.errors import Forbidden, Invalid, NotFound
from shoal.model_wire import NewModel
from shoal.service.artifacts import files, model_files, registry, retention
from shoal.service.identity.auth import authenticate
from shoal.service.jobs import jobs
from tests.support.cluster import ADMIN, settle, submit
from tests.support.people import add_tenants, add_user
from tests.support.searches import start_search
from tests.support.served import start_job, store_checkpoint


def save(service, job, number, **metrics):
    store_checkpoint(service, job, f"00001-00000{number}", b"weights %d" % number, **metrics)
    retention.clean_up(service)


def register(service, job, name="net", **fields):
    return registry.register(service, ADMIN, NewModel(name=name, job=job, **fields))


def kept(service, job):
    return [int(one.name[-1]) for one in files.checkpoints(service, ADMIN, job).items]


def weights(service, caller, model):
    return b"".join(model_files.file(service, caller, "default", model, "model.safetensors").chunks)


def test_a_start_and_a_model_survive_the_clean_up_of_a_job_that_keeps_one(service):
    first, _ = start_job(service, checkpoints={"keep": 1})
    save(service, first, 1)
    second, _ = start_job(service, start_from={"job": first})
    save(service, first, 2)
    register(service, first)
    save(service, first, 3)
    start_search(service, {"command": "train", "start_from": {"job": first}})
    for number in (4, 5):
        save(service, first, number)

    assert kept(service, first) == [5, 3, 2, 1]
    assert weights(service, ADMIN, "net") == b"weights 2"
    assert jobs.get(service, ADMIN, second).spec.start_from.checkpoint == "00001-000001"
    assert (first, "00001-000001") in [work.start_from for work in service.runtime.work.values()]

    with pytest.raises(Invalid, match="such as net:1"):
        registry.remove(service, ADMIN, None, "net")
    registry.remove(service, ADMIN, None, "net:1")
    retention.clean_up(service)
    assert kept(service, first) == [5, 3, 1]
    assert [register(service, first).version for _ in range(2)] == [2, 2]


def test_models_are_found_by_metric(service):
    job, _ = start_job(service)
    for number, metrics in enumerate(
        [{"top1": 0.7}, {"top1": 0.9}, {"top1": float("nan")}, {"top1": 0.8}], 1
    ):
        save(service, job, number, **metrics)
        register(service, job)

    def versions(**query):
        return [model.version for model in registry.list_models(service, ADMIN, **query).items]

    assert versions() == [4, 3, 2, 1]
    assert versions(metric="top1") == [2, 4, 1]
    assert versions(metric="top1", mode="min", least=0.75) == [4, 2]
    following = registry.list_models(service, ADMIN, metric="top1", limit=2).next
    assert versions(metric="top1", cursor=following) == [1]
    assert versions(name="other") == []


def test_another_tenant_sees_only_the_version_that_is_shared_and_not_its_job(service):
    add_tenants(service, "speech")
    guest = authenticate(service, add_user(service, "guest", speech="member").secret)
    job, _ = start_job(service, env={"PLACE": "private"})
    for number in (1, 2):
        save(service, job, number)
        register(service, job)
    for start in ({"model": "default/net"}, {"job": job}):
        with pytest.raises(NotFound):
            submit(service, tenant="speech", start_from=start)
    with pytest.raises(NotFound, match="no other tenant"):
        registry.share(service, ADMIN, None, "net:1", "speach", shared=True)

    registry.share(service, ADMIN, None, "net:1", "speech", shared=True)
    (seen,) = registry.list_models(service, guest).items
    assert (seen.reference, seen.job, seen.spec) == ("default/net:1", None, None)
    assert weights(service, guest, "net") == b"weights 1"
    with pytest.raises(Forbidden):
        registry.remove(service, guest, "default", "net:1")

    heir = submit(service, tenant="speech", start_from={"model": "default/net"})
    registry.share(service, ADMIN, None, "net:1", "speech", shared=False)
    assert registry.list_models(service, guest).items == []
    assert settle(service, heir).spec.start_from.model == "default/net:1"
    assert (job, "00001-000001") in [work.start_from for work in service.runtime.work.values()]
