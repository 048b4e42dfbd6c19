"""A method for each route of the API. The command line is built on these, so they can do all that it can."""

import logging
import os
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import IO

import httpx
from pydantic import JsonValue

from shoal import access_wire, wire
from shoal.client import credentials
from shoal.client.rest import Reply, RestApi, route
from shoal.client.retries import Result, retry
from shoal.comparison import differences
from shoal.errors import Invalid, NotFound, Unavailable
from shoal.light_client import explaining_missing_packages
from shoal.model_wire import Model, NewModel
from shoal.overrides import original_of
from shoal.search_spec import SearchSpec
from shoal.search_wire import Search, SearchPatch, SearchSummary
from shoal.spec import JobSpec, Mode
from shoal.specfile import revised

_POLL_S = 0.5
_COPY_S = 3600.0
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Update:
    """A job as it stands, and what it has recorded since the update before."""

    job: wire.Job
    events: list[wire.Event]
    logs: list[wire.LogLine]


class Client:
    """Talks to one server. Failures are raised as the classes in `shoal.errors`.

    `url` and `token` default to `SHOAL_URL` and `SHOAL_TOKEN`, then to those of the last `login`, and then
    to the server in the default home.
    `patience_s` is how long `submit`, `follow` and `wait` go on trying when the server goes away, and how
    long any call waits out the server's limits on requests and queued jobs.
    `proxy` is the URL of an HTTP proxy. It defaults to `SHOAL_PROXY`, and an empty one means none.
    `HTTP_PROXY`, `HTTPS_PROXY` and `.netrc` are ignored, so that the token goes nowhere unasked.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        timeout_s: float = 60,
        patience_s: float = 300,
        proxy: str | None = None,
    ) -> None:
        proxy = os.environ.get("SHOAL_PROXY", "") if proxy is None else proxy
        self._credentials = credentials.find(url, token)
        self._api = RestApi(self._credentials, proxy.strip(), timeout_s, patience_s)
        self._patience_s = patience_s

    def login(self) -> access_wire.Identity:
        """Checks this client's token, and saves it with its URL as the default for later clients."""
        identity = self.whoami()
        self._credentials.save()
        return identity

    def upload(self, folder: str | Path, tenant: str | None = None) -> wire.Upload:
        """Packs and stores a folder, and logs a warning of what it left out."""
        with tempfile.TemporaryFile() as file:
            _pack(folder, file)
            url = route("uploads", tenant=tenant)
            return self._patiently(lambda: self._api.send(wire.Upload, "POST", url, file))

    def submit(
        self, spec: JobSpec, folder: str | Path | None = None, *, idempotency_key: str | None = None
    ) -> wire.Job:
        """Queues a job, to run in a copy of `folder` if one is given. A retry never makes a second job."""
        return self._submit(wire.Job, "jobs", spec, folder, idempotency_key)

    def dry_run(self, spec: JobSpec, folder: str | Path | None = None) -> wire.Forecast:
        """Checks a job or a search as a submit would, and says when it would start. Nothing is stored."""
        if folder is not None:
            with tempfile.TemporaryFile() as file:
                _pack(folder, file)
        return self._api.send(wire.Forecast, "POST", route("jobs", "dry-run"), spec)

    def clone(self, job_id: str, settings: Mapping[str, JsonValue] | None = None) -> wire.Job:
        """Queues a job like another, in the same code, with other values for fields such as `params.lr`."""
        settings = settings or {}
        return self.submit(revised(original_of(self.job(job_id).spec, settings), settings))

    def job(self, job_id: str) -> wire.Job:
        """A job as it stands."""
        return self._api.get(wire.Job, route("jobs", job_id))

    def jobs(
        self,
        *,
        tenant: str | None = None,
        states: Sequence[str] = (),
        name: str | None = None,
        labels: Sequence[str] = (),
    ) -> Iterator[wire.Job]:
        """Jobs, newest first. A label is `NAME=VALUE` or `NAME`. Every list is fetched as it is read."""
        url = route("jobs", tenant=tenant, state=states, name=name, label=labels)
        return self._api.items(wire.Job, url)

    def cancel(self, job_id: str) -> wire.Job:
        """Ends a job. Its state changes once its workers are gone."""
        return self._api.send(wire.Job, "POST", route("jobs", job_id, "cancel"))

    def pause(self, job_id: str) -> wire.Job:
        """Saves a job and frees its workers."""
        return self._api.send(wire.Job, "POST", route("jobs", job_id, "pause"))

    def resume(self, job_id: str) -> wire.Job:
        """Queues a paused job again."""
        return self._api.send(wire.Job, "POST", route("jobs", job_id, "resume"))

    def update_job(self, job_id: str, patch: wire.JobPatch) -> wire.Job:
        """Changes a job's size or priority while it runs."""
        return self._api.send(wire.Job, "PATCH", route("jobs", job_id), patch)

    def events(self, job_id: str, *, after: int | None = None) -> Iterator[wire.Event]:
        """A job's events, oldest first. `after` is the id of the last one to skip."""
        return self._api.items(wire.Event, route("jobs", job_id, "events", cursor=after))

    def metrics(self, job_id: str, name: str | None = None) -> Iterator[wire.MetricPoint]:
        """A job's metric points, oldest first, without those that a return to a checkpoint undid."""
        return self._api.items(wire.MetricPoint, route("jobs", job_id, "metrics", name=name))

    def export_metrics(self, job_id: str, name: str | None = None) -> bytes:
        """A job's metric points, as a CSV file."""
        return self._api.request("GET", route("jobs", job_id, "metrics.csv", name=name))

    def export_tensorboard(self, job_id: str, folder: str | Path, name: str | None = None) -> Path:
        """Writes a job's metrics as a TensorBoard run whose steps are samples. Returns the run's file."""
        with explaining_missing_packages():
            from shoal.client.tensorboard import write_run

        return write_run(Path(folder) / self.job(job_id).id, self.metrics(job_id, name))

    def logs(
        self,
        job_id: str,
        *,
        after: int | None = None,
        tail: int | None = None,
        attempt: int | None = None,
        block: str | None = None,
        rank: int | None = None,
    ) -> Iterator[wire.LogLine]:
        """A job's log, oldest first: all of it, the lines `after` an id, or the last `tail` lines."""
        url = route("jobs", job_id, "logs", cursor=after, tail=tail, attempt=attempt, block=block, rank=rank)
        return self._api.items(wire.LogLine, url)

    def follow(
        self,
        job_id: str,
        *,
        logs: bool = True,
        tail: int | None = None,
        attempt: int | None = None,
        block: str | None = None,
        rank: int | None = None,
    ) -> Iterator[Update]:
        """Yields an update twice a second until the job is over. A server's restart loses none of it."""
        last_event: int | None = None
        last_line: int | None = None

        def poll() -> Update:
            job = self.job(job_id)  # First, because the records of a job that is over are complete.
            events = list(self.events(job_id, after=last_event))
            if not logs:
                return Update(job, events, [])
            lines = self.logs(job_id, after=last_line, tail=tail, attempt=attempt, block=block, rank=rank)
            return Update(job, events, list(lines))

        for turn in count():
            update = self._patiently(poll, has_answered=turn > 0)
            yield update
            if update.job.state.final:
                return
            last_event = update.events[-1].id if update.events else last_event
            last_line = update.logs[-1].id if update.logs else last_line
            tail = None
            time.sleep(_POLL_S)

    def wait(self, job_id: str) -> wire.Job:
        """Waits until a job is over, and returns it however it ended."""
        return next(update.job for update in self.follow(job_id, logs=False) if update.job.state.final)

    def checkpoints(self, job_id: str) -> Iterator[wire.Checkpoint]:
        """A job's checkpoints, newest first."""
        return self._api.items(wire.Checkpoint, route("jobs", job_id, "checkpoints"))

    def pin(self, job_id: str, name: str, pinned: bool = True) -> wire.Checkpoint:
        """Keeps a checkpoint from being cleaned up. With `pinned` false, unpins it."""
        patch = wire.CheckpointPatch(pinned=pinned)
        return self._api.send(wire.Checkpoint, "PATCH", route("jobs", job_id, "checkpoints", name), patch)

    def outputs(self, job_id: str) -> Iterator[wire.Output]:
        """The files that a job left in `./output`, and in its spec's `outputs`."""
        return self._api.items(wire.Output, route("jobs", job_id, "outputs"))

    def download(self, job_id: str, folder: str | Path, *, checkpoint: str | None = None) -> list[Path]:
        """Saves a job's outputs in a folder, or else a checkpoint: `latest`, `best`, or one by name."""
        if checkpoint is None:
            parts, names = ["outputs"], [output.path for output in self.outputs(job_id)]
        else:
            found = self._find_checkpoint(job_id, checkpoint)
            parts, names = ["checkpoints", found.name], found.files
        return [self._api.download(route("jobs", job_id, *parts, name), Path(folder), name) for name in names]

    def register_model(self, model: NewModel) -> Model:
        """Keeps a job's checkpoint or outputs, or a search's best trial's, as the next version of a name."""
        # The server answers once it has copied the outputs.
        return self._api.with_timeout(_COPY_S).send(Model, "POST", route("models"), model)

    def model(self, reference: str) -> Model:
        """A model, by `NAME` or `TENANT/NAME`. Add `:VERSION` for any version but the newest."""
        return self._api.get(Model, _model_route(reference))

    def models(
        self,
        *,
        tenant: str | None = None,
        name: str | None = None,
        metric: str | None = None,
        mode: Mode = "max",
        min: float | None = None,
        max: float | None = None,
    ) -> Iterator[Model]:
        """Models, newest first. With a `metric`, those where it lies from `min` to `max`, best first."""
        url = route("models", tenant=tenant, name=name, metric=metric, mode=mode, min=min, max=max)
        return self._api.items(Model, url)

    def compare_models(self, *references: str) -> dict[str, list[float | str | None]]:
        """A row for each metric, and for each setting that differs, with a value for each model."""
        models = [self.model(reference) for reference in references]
        rows: dict[str, list[float | str | None]] = {"model": [one.reference for one in models]}
        for name in sorted({name for one in models for name in one.metrics}):
            rows[f"metrics.{name}"] = [one.metrics.get(name) for one in models]
        for name, values in differences([one.spec for one in models if one.spec]).items():
            known = iter(values)
            rows[name] = [next(known) if one.spec else None for one in models]
        return rows

    def model_files(self, reference: str) -> Iterator[wire.Output]:
        """A model's files, by path."""
        return self._api.items(wire.Output, _model_route(reference, "files"))

    def download_model(self, reference: str, folder: str | Path) -> Path:
        """Saves a model in a folder. Returns its `model.safetensors`, or for outputs the folder."""
        model, folder = self.model(reference), Path(folder)  # A newer version may appear meanwhile.
        if model.output is None:
            name = "model.safetensors"
            return self._api.download(_model_route(model.reference, name), folder, name)
        for file in list(self.model_files(model.reference)):
            self._api.download(_model_route(model.reference, "files", file.path), folder, file.path)
        return folder

    def share_model(self, reference: str, tenant: str, shared: bool = True) -> Model:
        """Lets another tenant see a version, download it and start jobs from it; or stops sharing it."""
        return self._api.send(Model, "PUT" if shared else "DELETE", _model_route(reference, "shares", tenant))

    def remove_model(self, reference: str) -> None:
        """Removes one version of a model."""
        self._api.request("DELETE", _model_route(reference))

    def secrets(self, tenant: str) -> Iterator[access_wire.Secret]:
        """A tenant's secrets by name, without their values."""
        return self._api.items(access_wire.Secret, route("tenants", tenant, "secrets"))

    def set_secret(self, tenant: str, name: str, value: str) -> access_wire.Secret:
        """Stores a secret, which the tenant's specs can then name."""
        url = route("tenants", tenant, "secrets", name)
        return self._api.send(access_wire.Secret, "PUT", url, access_wire.SecretValue(value=value))

    def remove_secret(self, tenant: str, name: str) -> None:
        """Removes a secret. A job that names it fails when it next starts a worker."""
        self._api.request("DELETE", route("tenants", tenant, "secrets", name))

    def submit_search(
        self, spec: SearchSpec, folder: str | Path | None = None, *, idempotency_key: str | None = None
    ) -> Search:
        """Starts a search, as `submit` queues a job."""
        return self._submit(Search, "searches", spec, folder, idempotency_key)

    def search(self, search_id: str) -> Search:
        """A search as it stands, with all its trials."""
        return self._api.get(Search, route("searches", search_id))

    def searches(self, *, tenant: str | None = None, states: Sequence[str] = ()) -> Iterator[SearchSummary]:
        """Searches without their trials, newest first."""
        return self._api.items(SearchSummary, route("searches", tenant=tenant, state=states))

    def follow_search(self, search_id: str) -> Iterator[Search]:
        """Yields the search once a second until it is over."""
        for turn in count():
            yield (search := self._patiently(lambda: self.search(search_id), has_answered=turn > 0))
            if search.state.final:
                return
            time.sleep(2 * _POLL_S)

    def cancel_search(self, search_id: str) -> Search:
        """Ends a search and its open trials."""
        return self._api.send(Search, "POST", route("searches", search_id, "cancel"))

    def pause_search(self, search_id: str) -> Search:
        """Pauses a search and its open trials."""
        return self._api.send(Search, "POST", route("searches", search_id, "pause"))

    def resume_search(self, search_id: str) -> Search:
        """Resumes a paused search."""
        return self._api.send(Search, "POST", route("searches", search_id, "resume"))

    def extend_search(self, search_id: str, patch: SearchPatch) -> Search:
        """Changes a search's budgets or priority. A search that has already succeeded runs on."""
        return self._api.send(Search, "PATCH", route("searches", search_id), patch)

    def export_search(self, search_id: str) -> bytes:
        """The leaderboard, as a CSV file."""
        return self._api.request("GET", route("searches", search_id, "trials.csv"))

    def tenants(self) -> Iterator[wire.Tenant]:
        """The tenants that this token may see."""
        return self._api.items(wire.Tenant, route("tenants"))

    def create_tenant(self, tenant: wire.NewTenant) -> wire.Tenant:
        """Adds a tenant."""
        return self._api.send(wire.Tenant, "POST", route("tenants"), tenant)

    def update_tenant(self, name: str, patch: wire.TenantPatch) -> wire.Tenant:
        """Changes a tenant's terms."""
        return self._api.send(wire.Tenant, "PATCH", route("tenants", name), patch)

    def apply_tenants(self, file: access_wire.TenantsFile, *, dry_run: bool = False) -> access_wire.Applied:
        """Makes the listed tenants what the file says. With `dry_run`, only tells what that would change."""
        url = route("tenants", dry_run="true" if dry_run else None)
        return self._patiently(lambda: self._api.send(access_wire.Applied, "PATCH", url, file))

    def usage(
        self, tenant: str, *, since: datetime | None = None, until: datetime | None = None
    ) -> wire.Usage:
        """A tenant's worker-hours and cost in a period, with all its jobs in `items`."""
        pages = list(self._api.pages(wire.Usage, route("tenants", tenant, "usage", since=since, until=until)))
        return pages[-1].model_copy(update={"items": [item for page in pages for item in page.items]})

    def export_usage(
        self, tenant: str | None = None, *, since: datetime | None = None, until: datetime | None = None
    ) -> bytes:
        """What each job used in a period, as a CSV file: of one tenant, or of all that this token sees."""
        return self._api.request("GET", route("usage.csv", tenant=tenant, since=since, until=until))

    def whoami(self) -> access_wire.Identity:
        """Who holds this token, and their roles."""
        return self._api.get(access_wire.Identity, route("me"))

    def users(self) -> Iterator[access_wire.User]:
        """Users by name, with their roles."""
        return self._api.items(access_wire.User, route("users"))

    def create_user(self, user: access_wire.NewUser) -> access_wire.User:
        """Adds a user."""
        return self._api.send(access_wire.User, "POST", route("users"), user)

    def update_user(self, name: str, patch: access_wire.UserPatch) -> access_wire.User:
        """Makes a user a cluster admin, or takes that away."""
        return self._api.send(access_wire.User, "PATCH", route("users", name), patch)

    def remove_user(self, name: str) -> None:
        """Removes a user with their roles, tokens and sign-ins."""
        self._api.request("DELETE", route("users", name))

    def members(self, tenant: str) -> Iterator[access_wire.Member]:
        """The users who have a role in a tenant."""
        return self._api.items(access_wire.Member, route("tenants", tenant, "members"))

    def set_member(self, tenant: str, user: str, role: access_wire.Role) -> access_wire.Member:
        """Gives a user a role in a tenant, in place of any that they had."""
        url = route("tenants", tenant, "members", user)
        return self._api.send(access_wire.Member, "PUT", url, access_wire.Grant(role=role))

    def remove_member(self, tenant: str, user: str) -> None:
        """Takes a user out of a tenant."""
        self._api.request("DELETE", route("tenants", tenant, "members", user))

    def tokens(self) -> Iterator[access_wire.Token]:
        """The tokens that this client's token may revoke."""
        return self._api.items(access_wire.Token, route("tokens"))

    def create_token(self, token: access_wire.NewToken) -> access_wire.IssuedToken:
        """Issues a token. Its secret cannot be read again."""
        return self._api.send(access_wire.IssuedToken, "POST", route("tokens"), token)

    def revoke_token(self, token_id: str) -> None:
        """Ends a token and its sign-ins."""
        self._api.request("DELETE", route("tokens", token_id))

    def audit(
        self,
        *,
        tenant: str | None = None,
        actor: str | None = None,
        action: str | None = None,
        target: str | None = None,
    ) -> Iterator[access_wire.AuditEntry]:
        """Who changed what, newest first."""
        url = route("audit", tenant=tenant, actor=actor, action=action, target=target)
        return self._api.items(access_wire.AuditEntry, url)

    def cluster(self) -> wire.Cluster:
        """The nodes, and who holds them."""
        return self._api.get(wire.Cluster, route("cluster"))

    def update_cluster(self, patch: wire.ClusterPatch) -> wire.Cluster:
        """Changes the policy, the autoscaler's pools and cap, or the prices, or reopens nodes."""
        return self._api.send(wire.Cluster, "PATCH", route("cluster"), patch)

    def _submit(
        self, kind: type[Reply], resource: str, spec: JobSpec, folder: str | Path | None, key: str | None
    ) -> Reply:
        key = key or uuid.uuid4().hex
        if not (key.isascii() and key.isprintable()):
            raise Invalid("an idempotency key is printable ASCII")
        if folder is not None:
            tenant = spec.tenant if "tenant" in spec.model_fields_set else None
            spec = spec.model_copy(update={"code": self.upload(folder, tenant).digest})
        headers = {"Idempotency-Key": key.strip()}
        return self._patiently(lambda: self._api.send(kind, "POST", route(resource), spec, headers))

    def _patiently(self, call: Callable[[], Result], *, has_answered: bool = False) -> Result:
        """Repeats a call while the server is away. The call must be safe to repeat."""
        return retry(call, Unavailable, self._patience_s, has_answered)

    def _find_checkpoint(self, job_id: str, name: str) -> wire.Checkpoint:
        for checkpoint in self.checkpoints(job_id):
            if name in ("latest", checkpoint.name) or (name == "best" and checkpoint.best):
                return checkpoint
        raise NotFound(f"job {job_id} has no checkpoint {name!r}")


def _pack(folder: str | Path, target: IO[bytes]) -> None:
    from shoal.upload import archive  # It is slow to import, and most commands upload nothing.

    for omission in archive.pack(Path(folder), target):
        _log.warning("%s", omission)


def _model_route(reference: str, *parts: str) -> httpx.URL:
    tenant, _, model = reference.rpartition("/")
    return route("models", model, *parts, tenant=tenant or None)
