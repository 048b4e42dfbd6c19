"""What an earlier release stored opens whole under the present code."""

from contextlib import contextmanager

import httpx
import pytest
import torch
from sqlalchemy import select

from shoal import document
from shoal.access_wire import TenantsFile
from shoal.client import Client
from shoal.errors import Forbidden, Unauthorized
from shoal.search_wire import SearchPatch
from shoal.service.app import Service
from shoal.service.artifacts import retention
from shoal.service.db import tables
from shoal.specfile import read_spec_file, validate
from tests.release.answers import content_of, without_additions
from tests.support.cluster import FakeCluster, scripted_service, settle
from tests.support.process_runtime import ProcessRuntime
from tests.support.served import served

pytestmark = pytest.mark.slow


@contextmanager
def scripted(installation):
    """The installation on a scripted cluster, and its URL."""
    settings = installation.settings
    with (
        scripted_service(settings.home, **settings.model_dump(exclude_unset=True), policy=None) as service,
        served(service) as url,
    ):
        yield service, url


def assert_answers_as_recorded(url, token, answers):
    with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {token}"}) as api:
        for path, recorded in answers.items():
            present = content_of(api.get(path).raise_for_status())
            assert without_additions(present, recorded) == recorded, path


def test_every_route_that_reads_answers_as_the_release_did(installation):
    with Service(installation.settings, FakeCluster()) as service, served(service) as url:
        assert_answers_as_recorded(url, service.admin_token, installation.answers)


def test_reconciling_and_cleaning_up_change_no_job_search_or_model(installation):
    answers = {
        path: answer
        for path, answer in installation.answers.items()
        if path.startswith(("/v1/jobs", "/v1/searches", "/v1/models"))
    }
    with scripted(installation) as (service, url):
        settle(service)
        retention.clean_up(service)
        assert_answers_as_recorded(url, service.admin_token, answers)


def test_every_job_and_search_gets_its_owner_from_the_audit_trail(installation):
    with Service(installation.settings, FakeCluster()) as service, service.database.read() as session:
        submitters = {
            entry.target: entry.actor
            for entry in session.scalars(select(tables.AuditEntry))
            if entry.action.endswith(".submit")
        }
        trials = session.scalars(select(tables.Trial))
        submitters |= {trial.job_id: submitters[trial.search_id] for trial in trials}
        rows = [*session.scalars(select(tables.Job)), *session.scalars(select(tables.Search))]
        assert {row.id: row.owner for row in rows} == submitters


def test_tokens_keep_their_roles(installation):
    finished = installation.jobs["finished"]
    with scripted(installation) as (_, url):
        member, viewer, revoked = (
            Client(url, installation.tokens[name]) for name in ("member", "viewer", "revoked")
        )
        assert member.job(finished).state == "succeeded"
        assert viewer.model("vision/product").version == 1
        assert list(viewer.jobs()) == []
        with pytest.raises(Forbidden):
            viewer.set_secret("speech", "API_KEY", "a-new-value")
        with pytest.raises(Unauthorized):
            revoked.whoami()


def test_a_new_job_gets_the_stored_code_secret_and_model(installation):
    with scripted(installation) as (service, url):
        client = Client(url, installation.tokens["member"])
        earlier = client.job(installation.jobs["finished"])
        client.clone(earlier.id, {"start_from.model": "product", "workers.min": 1, "workers.max": 1})
        settle(service)
        (work,) = service.runtime.work.values()
        assert work.spec.code == earlier.spec.code
        assert work.secrets == {"API_KEY": "seventeen-letters"}
        assert work.start_from == (earlier.id, client.model("product").checkpoint)


def test_the_tenants_file_still_describes_the_tenants(installation, release):
    file = validate(TenantsFile, document.parse((release / "project/tenants.yaml").read_bytes()))
    with scripted(installation) as (service, url):
        assert Client(url, service.admin_token).apply_tenants(file, dry_run=True).changes == []


def test_a_submit_that_is_repeated_after_the_upgrade_gives_the_same_job_and_search(installation, release):
    with scripted(installation) as (_, url):
        client = Client(url, installation.tokens["member"])
        code = {"code": client.job(installation.jobs["finished"]).spec.code}
        job, search = (
            read_spec_file(release / "project" / name).model_copy(update=code)
            for name in ("job.yaml", "search.yaml")
        )
        assert client.submit(job, idempotency_key="finished").id == installation.jobs["finished"]
        assert client.submit_search(search, idempotency_key="search").id == installation.search


def test_a_finished_search_goes_on_from_its_stored_results(installation):
    with scripted(installation) as (service, url):
        client = Client(url, installation.tokens["member"])
        before = client.search(installation.search).trials
        client.extend_search(installation.search, SearchPatch(trials=len(before) + 1))
        settle(service)
        *earlier, added = client.search(installation.search).trials
        assert [(one.id, one.value) for one in earlier] == [(one.id, one.value) for one in before]
        assert added.state == "running"
        briefed = service.runtime.drivers[installation.search].trials
        assert [briefed[trial.number].results[-1].value for trial in before] == [one.value for one in before]


def test_the_paused_job_ends_with_the_weights_of_the_one_that_was_never_paused(installation, tmp_path):
    with Service(installation.settings, ProcessRuntime()) as service, served(service) as url:
        service.start()
        client = Client(url, installation.tokens["member"])
        paused = client.job(installation.jobs["paused"])
        assert paused.samples % (paused.total_samples // paused.epochs), "it is in the middle of an epoch"

        job = client.wait(client.resume(paused.id).id)
        assert (job.state, job.error, job.samples) == ("succeeded", None, paused.total_samples)
        assert [one.samples for one in client.events(job.id) if one.kind == "restored"] == [paused.samples]
        assert job.sent_bytes > paused.sent_bytes, "the totals go on from the stored ones"
        assert "key of 17 characters" in [line.text for line in client.logs(job.id, attempt=job.attempts)]
        for name in ("finished", "paused"):
            client.download(installation.jobs[name], tmp_path / name)

    expected, resumed = (torch.load(tmp_path / name / "result.pt") for name in ("finished", "paused"))
    assert resumed["epochs"] == expected["epochs"] == [0, 1, 2, 3]
    torch.testing.assert_close(resumed["weights"], expected["weights"], rtol=0, atol=1e-9)
