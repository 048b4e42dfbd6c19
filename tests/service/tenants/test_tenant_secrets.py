import pytest
from sqlalchemy import select

from shoal.errors import Invalid, NotFound
from shoal.service.db import tables
from shoal.service.tenants import tenant_secrets
from tests.support.cluster import ADMIN, scripted_service, submit
from tests.support.people import add_tenants
from tests.support.served import start_job

VALUE = "hunter2-of-the-deep"


def test_a_secret_reaches_the_jobs_that_name_it_and_is_in_no_column(service):
    add_tenants(service, "speech")
    for name in ("KEY", "OTHER"):
        tenant_secrets.put(service, ADMIN, "default", name, VALUE)
    with pytest.raises(NotFound, match="speech has no secret 'KEY'"):
        submit(service, tenant="speech", secrets=["KEY"])
    start_job(service, secrets=["KEY"])

    (work,) = service.runtime.work.values()
    assert work.secrets == {"KEY": VALUE}
    with service.database.read() as session:
        rows = [session.execute(select(table)).all() for table in tables.Base.metadata.tables.values()]
    assert VALUE not in repr([rows, work, tenant_secrets.list_secrets(service, ADMIN, "default")])


@pytest.mark.parametrize(("name", "value"), [("KEY", "five5"), ("KEY", "x" * 64_001), ("MY-KEY", VALUE)])
def test_a_refusal_does_not_repeat_the_value(tmp_path, name, value):
    with scripted_service(tmp_path) as service, pytest.raises(Invalid) as refusal:
        tenant_secrets.put(service, ADMIN, "default", name, value)
    assert value not in str(refusal.value)


@pytest.mark.parametrize(("settings", "given"), [({}, {"KEY": VALUE}), ({"secrets_key": "another"}, {})])
def test_a_secret_outlives_a_restart_but_not_its_key(tmp_path, settings, given):
    with scripted_service(tmp_path) as service:
        tenant_secrets.put(service, ADMIN, "default", "KEY", VALUE)
    with scripted_service(tmp_path, **settings) as service:
        start_job(service, secrets=["KEY"])
        assert [work.secrets for work in service.runtime.work.values()] == [given]
