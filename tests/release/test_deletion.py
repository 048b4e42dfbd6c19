"""What an earlier release stored is measured, and can be deleted."""

import pytest
from sqlalchemy import text

from shoal.client import Client
from tests.release.test_stored_data import scripted
from tests.support.cluster import settle
from tests.support.leftovers import clean_up, contents


@pytest.mark.slow
def test_its_storage_is_shown_and_freed_and_its_usage_and_model_stay(installation, tmp_path):
    with scripted(installation) as (service, url):
        client = Client(url, service.admin_token)
        if service.database.engine.dialect.name == "postgresql":
            with service.database.read() as session:
                known = "SELECT null_frac FROM pg_stats WHERE schemaname = current_schema()"
                assert session.scalar(text(f"{known} AND tablename = 'jobs' AND attname = 'deleted_at'")) == 1
        clean_up(service)
        jobs = list(client.jobs())
        outputs = {job.id: sum(file.size_bytes for file in client.outputs(job.id)) for job in jobs}
        stored = [one for tenant in client.storage() for one in client.storage_by_job(tenant.tenant)]
        assert {one.job: one.output_bytes for one in stored} == {one.job: outputs[one.job] for one in stored}
        assert sum(one.output_bytes for one in client.storage()) == sum(outputs.values()) > 0
        owners = {job.id: job.owner for job in jobs}
        assert {one.owner == owners[one.job] for one in client.usage("vision").items} == {True}
        used, model = client.export_usage(), client.model("vision/product")
        weights = client.download_model("vision/product", tmp_path / "before").read_bytes()

        for job in jobs:
            client.cancel(job.id)
        for search in client.searches():
            client.cancel_search(search.id)
            settle(service)
            client.delete_search(search.id)
        for job in list(client.jobs()):
            client.delete(job.id)
        settle(service)
        clean_up(service)
        assert client.export_usage() == used
        expected = model.model_copy(update={"job_deleted": True})
        assert client.model("vision/product").model_dump_json() == expected.model_dump_json()
        assert client.download_model("vision/product", tmp_path / "after").read_bytes() == weights

        for model in list(client.models()):
            client.remove_model(model.reference)
        clean_up(service)
        left = contents(service)
        assert [left[name] for name in ("jobs", "searches", "uploads", "files")] == [0, 0, 0, []]
