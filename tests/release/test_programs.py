"""Programs that were written against an earlier release run against the present one."""

import json
import os
import subprocess
import sys

import jsonschema
import pytest
from fastapi.testclient import TestClient

from shoal.api.app import create_app
from shoal.service.app import Service
from shoal.spec import JobSpec
from shoal.sync_spec import Sync
from tests.release import surface
from tests.support.cluster import settle
from tests.support.process_runtime import ProcessRuntime
from tests.support.searches import report, start_search
from tests.support.served import served, start_job

on_sqlite = pytest.mark.parametrize("installation", ["sqlite"], indirect=True)

CORRECTED = {
    # Balancing made two seeded runs of one size differ.
    "shoal.spec.Sync: balance no longer has default True",
}
"""Changes that were made on purpose, because the earlier behaviour gave a wrong result."""


def test_no_name_route_flag_or_field_is_gone(release):
    earlier = json.loads((release / "surface.json").read_text())
    present = surface.describe(create_app(None).openapi())
    assert set(surface.breaks(earlier, present)) - CORRECTED == set()


def test_what_would_stop_an_earlier_program_is_a_break_and_an_addition_is_not():
    earlier = {"gone": {}, "run": {"a": ["place 0", "required"], "b": ["place 1"], "c": [], "d": []}}
    present = {"new": {}, "run": {"a": ["place 0"], "b": ["place 2"], "c": ["required"], "e": []}}
    assert surface.breaks(earlier, present) == [
        "gone is gone",
        "run: b no longer has place 1",
        "run: c is now required",
        "run: d is gone",
    ]


@on_sqlite
@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_the_releases_client_can_read_jobs_and_searches_that_are_made_today(installation, service):
    """That client ignores fields that it does not know, and refuses other types in those that it does."""
    search_id = start_search(service)
    report(service, search_id, 1, epoch=1, accuracy=0.5)
    settle(service)
    with TestClient(create_app(service), headers={"Authorization": f"Bearer {service.admin_token}"}) as api:
        search = api.get(f"/v1/searches/{search_id}").raise_for_status().json()
        job_id, _ = start_job(service, sync="auto")
        job = api.get(f"/v1/jobs/{job_id}").raise_for_status().json()
    schemas = {
        name: {key: value for key, value in schema.items() if key != "additionalProperties"}
        for name, schema in installation.openapi["components"]["schemas"].items()
    }
    for route, reply in (("/v1/searches/{search_id}", search), ("/v1/jobs/{job_id}", job)):
        described = installation.openapi["paths"][route]["get"]["responses"]["200"]
        schema = described["content"]["application/json"]["schema"]
        jsonschema.validate(reply, schema | {"components": {"schemas": schemas}})
    sync = JobSpec.model_validate(job["spec"]).sync
    assert (sync.overlap, sync.compression) == ("auto", "auto")
    assert Sync(**job["spec"]["sync"], overlap=False).model_dump()["left_to_auto"] == ["compression"]


@on_sqlite
@pytest.mark.slow
def test_the_releases_program_runs(installation, release, tmp_path):
    with Service(installation.settings, ProcessRuntime()) as service, served(service) as url:
        service.start()
        env = os.environ | {"SHOAL_URL": url, "SHOAL_TOKEN": service.admin_token}
        subprocess.run([sys.executable, release / "program.py"], cwd=tmp_path, env=env, check=True)
