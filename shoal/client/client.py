"""The Python client. The command line is built on it, so it can do all that the commands can."""

import logging
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import IO, Any, TypeVar
from urllib.parse import quote

from pydantic import BaseModel, JsonValue, ValidationError

from shoal import access_wire, wire
from shoal.client.connection import Connection, Unreachable, with_query
from shoal.errors import Invalid, NotFound, ShoalError, Unavailable
from shoal.model_wire import Model, NewModel
from shoal.search_spec import SearchSpec
from shoal.search_wire import Search, SearchPatch, SearchSummary
from shoal.spec import JobSpec, Mode

Reply = TypeVar("Reply", bound=BaseModel)
AnyPage = TypeVar("AnyPage", bound=wire.Page[Any])
Result = TypeVar("Result")

_POLL_S = 0.5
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
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        timeout_s: float = 60,
        patience_s: float = 300,
    ) -> None:
        self._connection = Connection(url, token, timeout_s, patience_s)
        self._patience_s = patience_s

    def login(self) -> access_wire.Identity:
        """Checks this client's token, and makes it and its URL the default for this user's later ones."""
        identity = self.whoami()
        self._connection.remember()
        return identity

    def upload(self, folder: str | Path, tenant: str | None = None) -> wire.Upload:
        """Packs and stores a folder, and logs a warning of what it left out."""
        with tempfile.TemporaryFile() as file:
            _pack(folder, file)
            headers = {"Content-Type": "application/gzip", "Content-Length": str(file.tell())}

            def send() -> bytes:
                return self._connection.request("POST", _path("uploads"), {"tenant": tenant}, file, headers)

            return self._parse(wire.Upload, self._insist(send))

    def submit(
        self, spec: JobSpec, folder: str | Path | None = None, *, idempotency_key: str | None = None
    ) -> wire.Job:
        """Queues a job, to run in a copy of `folder` if one is given. A retry never makes a second job."""
        return self._submit(wire.Job, "jobs", spec, folder, idempotency_key)

    def dry_run(self, spec: JobSpec, folder: str | Path | None = None) -> wire.Forecast:
        """Refuses what submitting a job or a search would, or says when it would start. Nothing is stored."""
        if folder is not None:
            with tempfile.TemporaryFile() as file:
                _pack(folder, file)
        return self._send(wire.Forecast, "POST", _path("jobs", "dry-run"), spec)

    def clone(self, job_id: str, settings: Mapping[str, JsonValue] | None = None) -> wire.Job:
        """Queues a job like another, in the same code, with other values for fields such as `params.lr`."""
        from shoal.overrides import original_of
        from shoal.specfile import revised

        settings = settings or {}
        return self.submit(revised(original_of(self.job(job_id).spec, settings), settings))

    def job(self, job_id: str) -> wire.Job:
        """A job as it stands."""
        return self._get(wire.Job, _path("jobs", job_id))

    def jobs(
        self,
        *,
        tenant: str | None = None,
        states: Sequence[str] = (),
        name: str | None = None,
        labels: Sequence[str] = (),
    ) -> Iterator[wire.Job]:
        """Newest first. A label is `NAME=VALUE` or `NAME`. Like every list, it is fetched as it is read."""
        return self._list(
            wire.Page[wire.Job], _path("jobs"), tenant=tenant, state=states, name=name, label=labels
        )

    def cancel(self, job_id: str) -> wire.Job:
        """Ends a job. Its state changes once its workers are gone."""
        return self._send(wire.Job, "POST", _path("jobs", job_id, "cancel"))

    def pause(self, job_id: str) -> wire.Job:
        """Saves a job and frees its workers."""
        return self._send(wire.Job, "POST", _path("jobs", job_id, "pause"))

    def resume(self, job_id: str) -> wire.Job:
        """Queues a paused job again."""
        return self._send(wire.Job, "POST", _path("jobs", job_id, "resume"))

    def update_job(self, job_id: str, patch: wire.JobPatch) -> wire.Job:
        """Changes a job's size or priority while it runs."""
        return self._send(wire.Job, "PATCH", _path("jobs", job_id), patch)

    def events(self, job_id: str, *, after: int | None = None) -> Iterator[wire.Event]:
        """Oldest first, from `after` the one with that id."""
        return self._list(wire.Page[wire.Event], _path("jobs", job_id, "events"), cursor=after)

    def metrics(self, job_id: str, name: str | None = None) -> Iterator[wire.MetricPoint]:
        """Oldest first, without those that a return to a checkpoint undid."""
        return self._list(wire.Page[wire.MetricPoint], _path("jobs", job_id, "metrics"), name=name)

    def export_metrics(self, job_id: str, name: str | None = None) -> bytes:
        """The same points, as a CSV file."""
        return self._connection.request("GET", _path("jobs", job_id, "metrics.csv"), {"name": name})

    def export_tensorboard(self, job_id: str, folder: str | Path, name: str | None = None) -> Path:
        """Writes the same points as a run in a TensorBoard folder, by samples. Returns its file."""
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
        """Oldest first, from `after` the line with that id, or from `tail` lines before the end."""
        query = {"cursor": after, "tail": tail, "attempt": attempt, "block": block, "rank": rank}
        return self._list(wire.Page[wire.LogLine], _path("jobs", job_id, "logs"), **query)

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
        """Yields twice a second until the job is over. A server's restart loses and repeats nothing."""
        last_event: int | None = None
        last_line: int | None = None

        def look() -> Update:
            job = self.job(job_id)  # First, because the records of a job that is over are complete.
            events = list(self.events(job_id, after=last_event))
            if not logs:
                return Update(job, events, [])
            lines = self.logs(job_id, after=last_line, tail=tail, attempt=attempt, block=block, rank=rank)
            return Update(job, events, list(lines))

        for turn in count():
            update = self._insist(look, has_answered=turn > 0)
            yield update
            if update.job.state.final:
                return
            last_event = update.events[-1].id if update.events else last_event
            last_line = update.logs[-1].id if update.logs else last_line
            tail = None
            time.sleep(_POLL_S)

    def wait(self, job_id: str) -> wire.Job:
        """The job once it is over, however it ended."""
        return next(update.job for update in self.follow(job_id, logs=False) if update.job.state.final)

    def checkpoints(self, job_id: str) -> Iterator[wire.Checkpoint]:
        """Newest first."""
        return self._list(wire.Page[wire.Checkpoint], _path("jobs", job_id, "checkpoints"))

    def pin(self, job_id: str, name: str, pinned: bool = True) -> wire.Checkpoint:
        """Keeps a checkpoint from being cleaned up, or lets it be again."""
        patch = wire.CheckpointPatch(pinned=pinned)
        return self._send(wire.Checkpoint, "PATCH", _path("jobs", job_id, "checkpoints", name), patch)

    def outputs(self, job_id: str) -> Iterator[wire.Output]:
        """The files that a job left in its output folder."""
        return self._list(wire.Page[wire.Output], _path("jobs", job_id, "outputs"))

    def download(self, job_id: str, folder: str | Path, *, checkpoint: str | None = None) -> list[Path]:
        """Saves a job's outputs in a folder, or else a checkpoint: `latest`, `best`, or one by name."""
        if checkpoint is None:
            route, names = ["outputs"], [output.path for output in self.outputs(job_id)]
        else:
            found = self._find_checkpoint(job_id, checkpoint)
            route, names = ["checkpoints", found.name], found.files
        return [self._save(_path("jobs", job_id, *route, name), Path(folder), name) for name in names]

    def register_model(self, model: NewModel) -> Model:
        """Keeps a job's checkpoint as the next version of a name."""
        return self._send(Model, "POST", _path("models"), model)

    def model(self, reference: str) -> Model:
        """A reference is `NAME` or `TENANT/NAME`, with `:VERSION` or else for the newest."""
        return self._get(Model, _model_path(reference))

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
        """Newest first; or those that have a metric, between `min` and `max`, the best first."""
        query = {"tenant": tenant, "name": name, "metric": metric, "mode": mode, "min": min, "max": max}
        return self._list(wire.Page[Model], _path("models"), **query)

    def compare_models(self, *references: str) -> dict[str, list[float | str | None]]:
        """A row for each metric, and for each setting that differs, with a value for each model."""
        from shoal.comparison import differences

        models = [self.model(reference) for reference in references]
        rows: dict[str, list[float | str | None]] = {"model": [one.reference for one in models]}
        for name in sorted({name for one in models for name in one.metrics}):
            rows[f"metrics.{name}"] = [one.metrics.get(name) for one in models]
        for name, values in differences([one.spec for one in models if one.spec]).items():
            known = iter(values)
            rows[name] = [next(known) if one.spec else None for one in models]
        return rows

    def download_model(self, reference: str, folder: str | Path) -> Path:
        """Saves its weights in a folder, as `model.safetensors`."""
        return self._save(_model_path(reference, "model.safetensors"), Path(folder), "model.safetensors")

    def share_model(self, reference: str, tenant: str, shared: bool = True) -> Model:
        """Lets another tenant see a version, download it and start jobs from it; or ends that."""
        return self._send(Model, "PUT" if shared else "DELETE", _model_path(reference, "shares", tenant))

    def remove_model(self, reference: str) -> None:
        """Removes the version that is named."""
        self._connection.request("DELETE", _model_path(reference))

    def secrets(self, tenant: str) -> Iterator[access_wire.Secret]:
        """By name, without their values."""
        return self._list(wire.Page[access_wire.Secret], _path("tenants", tenant, "secrets"))

    def set_secret(self, tenant: str, name: str, value: str) -> access_wire.Secret:
        """Stores a value for the tenant's specs to name."""
        path = _path("tenants", tenant, "secrets", name)
        return self._send(access_wire.Secret, "PUT", path, access_wire.SecretValue(value=value))

    def remove_secret(self, tenant: str, name: str) -> None:
        """A job that names it fails when it next starts a worker."""
        self._connection.request("DELETE", _path("tenants", tenant, "secrets", name))

    def submit_search(
        self, spec: SearchSpec, folder: str | Path | None = None, *, idempotency_key: str | None = None
    ) -> Search:
        """Starts a search, as `submit` queues a job."""
        return self._submit(Search, "searches", spec, folder, idempotency_key)

    def search(self, search_id: str) -> Search:
        """A search as it stands, with all its trials."""
        return self._get(Search, _path("searches", search_id))

    def searches(self, *, tenant: str | None = None, states: Sequence[str] = ()) -> Iterator[SearchSummary]:
        """Newest first."""
        return self._list(wire.Page[SearchSummary], _path("searches"), tenant=tenant, state=states)

    def follow_search(self, search_id: str) -> Iterator[Search]:
        """Yields once a second until the search is over."""
        for turn in count():
            yield (search := self._insist(lambda: self.search(search_id), has_answered=turn > 0))
            if search.state.final:
                return
            time.sleep(2 * _POLL_S)

    def cancel_search(self, search_id: str) -> Search:
        """Ends a search and its open trials."""
        return self._send(Search, "POST", _path("searches", search_id, "cancel"))

    def pause_search(self, search_id: str) -> Search:
        """Pauses a search and its open trials."""
        return self._send(Search, "POST", _path("searches", search_id, "pause"))

    def resume_search(self, search_id: str) -> Search:
        """Goes on with a paused search."""
        return self._send(Search, "POST", _path("searches", search_id, "resume"))

    def extend_search(self, search_id: str, patch: SearchPatch) -> Search:
        """Changes a search's budgets. One that has succeeded goes on."""
        return self._send(Search, "PATCH", _path("searches", search_id), patch)

    def export_search(self, search_id: str) -> bytes:
        """The leaderboard, as a CSV file."""
        return self._connection.request("GET", _path("searches", search_id, "trials.csv"))

    def tenants(self) -> Iterator[wire.Tenant]:
        """The tenants that this token may see."""
        return self._list(wire.Page[wire.Tenant], _path("tenants"))

    def create_tenant(self, tenant: wire.NewTenant) -> wire.Tenant:
        """Adds a tenant."""
        return self._send(wire.Tenant, "POST", _path("tenants"), tenant)

    def update_tenant(self, name: str, patch: wire.TenantPatch) -> wire.Tenant:
        """Changes a tenant's guarantee, ceiling or weight."""
        return self._send(wire.Tenant, "PATCH", _path("tenants", name), patch)

    def apply_tenants(self, file: access_wire.TenantsFile, *, dry_run: bool = False) -> access_wire.Applied:
        """Makes the listed tenants what the file says. With `dry_run`, only tells what that would change."""
        path = _path("tenants") + ("?dry_run=true" if dry_run else "")
        return self._insist(lambda: self._send(access_wire.Applied, "PATCH", path, file))

    def usage(
        self, tenant: str, *, since: datetime | None = None, until: datetime | None = None
    ) -> wire.Usage:
        """A tenant's worker-hours and cost in a period, with all its jobs in `items`."""
        pages = list(self._pages(wire.Usage, _path("tenants", tenant, "usage"), _period(since, until)))
        return pages[-1].model_copy(update={"items": [item for page in pages for item in page.items]})

    def export_usage(
        self, tenant: str | None = None, *, since: datetime | None = None, until: datetime | None = None
    ) -> bytes:
        """What each job used in a period, as a CSV file: of one tenant, or of all that this token sees."""
        return self._connection.request(
            "GET", _path("usage.csv"), {"tenant": tenant, **_period(since, until)}
        )

    def whoami(self) -> access_wire.Identity:
        """Who holds this token, and their roles."""
        return self._get(access_wire.Identity, _path("me"))

    def users(self) -> Iterator[access_wire.User]:
        """By name, with their roles."""
        return self._list(wire.Page[access_wire.User], _path("users"))

    def create_user(self, user: access_wire.NewUser) -> access_wire.User:
        """Adds a user."""
        return self._send(access_wire.User, "POST", _path("users"), user)

    def update_user(self, name: str, patch: access_wire.UserPatch) -> access_wire.User:
        """Makes a user a cluster admin, or ends that."""
        return self._send(access_wire.User, "PATCH", _path("users", name), patch)

    def remove_user(self, name: str) -> None:
        """Removes a user with their roles, tokens and sign-ins."""
        self._connection.request("DELETE", _path("users", name))

    def members(self, tenant: str) -> Iterator[access_wire.Member]:
        """The users who have a role in a tenant."""
        return self._list(wire.Page[access_wire.Member], _path("tenants", tenant, "members"))

    def set_member(self, tenant: str, user: str, role: access_wire.Role) -> access_wire.Member:
        """Gives a user a role in a tenant, in place of any that they had."""
        path = _path("tenants", tenant, "members", user)
        return self._send(access_wire.Member, "PUT", path, access_wire.Grant(role=role))

    def remove_member(self, tenant: str, user: str) -> None:
        """Takes a user out of a tenant."""
        self._connection.request("DELETE", _path("tenants", tenant, "members", user))

    def tokens(self) -> Iterator[access_wire.Token]:
        """Those that this token may revoke."""
        return self._list(wire.Page[access_wire.Token], _path("tokens"))

    def create_token(self, token: access_wire.NewToken) -> access_wire.IssuedToken:
        """Issues a token. Its secret cannot be read again."""
        return self._send(access_wire.IssuedToken, "POST", _path("tokens"), token)

    def revoke_token(self, token_id: str) -> None:
        """Ends a token and its sign-ins."""
        self._connection.request("DELETE", _path("tokens", token_id))

    def audit(
        self,
        *,
        tenant: str | None = None,
        actor: str | None = None,
        action: str | None = None,
        target: str | None = None,
    ) -> Iterator[access_wire.AuditEntry]:
        """Who changed what, newest first."""
        filters = {"tenant": tenant, "actor": actor, "action": action, "target": target}
        return self._list(wire.Page[access_wire.AuditEntry], _path("audit"), **filters)

    def cluster(self) -> wire.Cluster:
        """The nodes, and who holds them."""
        return self._get(wire.Cluster, _path("cluster"))

    def update_cluster(self, patch: wire.ClusterPatch) -> wire.Cluster:
        """Changes the policy, the autoscaler's pools and cap, or the prices."""
        return self._send(wire.Cluster, "PATCH", _path("cluster"), patch)

    def _submit(
        self, kind: type[Reply], route: str, spec: JobSpec, folder: str | Path | None, key: str | None
    ) -> Reply:
        key = key or uuid.uuid4().hex
        if not (key.isascii() and key.isprintable()):
            raise Invalid("an idempotency key is printable ASCII")
        if folder is not None:
            tenant = spec.tenant if "tenant" in spec.model_fields_set else None
            spec = spec.model_copy(update={"code": self.upload(folder, tenant).digest})
        return self._insist(lambda: self._send(kind, "POST", _path(route), spec, {"Idempotency-Key": key}))

    def _get(self, kind: type[Reply], path: str, query: dict[str, Any] | None = None) -> Reply:
        return self._parse(kind, self._connection.request("GET", path, query))

    def _send(
        self,
        kind: type[Reply],
        method: str,
        path: str,
        body: BaseModel | None = None,
        headers: dict[str, str] | None = None,
    ) -> Reply:
        content = body.model_dump_json(exclude_unset=True).encode() if body else None
        headers = {"Content-Type": "application/json", **(headers or {})}
        return self._parse(kind, self._connection.request(method, path, None, content, headers))

    def _parse(self, kind: type[Reply], reply: bytes) -> Reply:
        try:
            return kind.model_validate_json(reply, extra="ignore")  # A newer server may say more.
        except ValidationError as error:
            raise ShoalError(
                f"{self._connection.url} does not answer as this version of Shoal does"
            ) from error

    def _list(self, kind: type[wire.Page[Reply]], path: str, **query: Any) -> Iterator[Reply]:
        return (item for page in self._pages(kind, path, query) for item in page.items)

    def _pages(self, kind: type[AnyPage], path: str, query: dict[str, Any]) -> Iterator[AnyPage]:
        yield (page := self._get(kind, path, query))
        while page.next is not None:
            yield (page := self._get(kind, path, query | {"cursor": page.next, "tail": None}))

    def _insist(self, call: Callable[[], Result], *, has_answered: bool = False) -> Result:
        """Repeats a call while the server is away. One that was never there is reported at once."""
        deadline, has_warned = time.monotonic() + self._patience_s, False
        while True:
            try:
                return call()
            except Unavailable as error:
                if time.monotonic() > deadline or (isinstance(error, Unreachable) and not has_answered):
                    raise
                if not has_warned:
                    _log.warning("Trying again for up to %g s: %s", self._patience_s, error)
            has_answered = has_warned = True
            time.sleep(_POLL_S)

    def _find_checkpoint(self, job_id: str, name: str) -> wire.Checkpoint:
        for checkpoint in self.checkpoints(job_id):
            if name in ("latest", checkpoint.name) or (name == "best" and checkpoint.best):
                return checkpoint
        raise NotFound(f"job {job_id} has no checkpoint {name!r}")

    def _save(self, path: str, folder: Path, name: str) -> Path:
        """A file appears whole or not at all."""
        target = folder / name
        if Path(name).anchor or ".." in Path(name).parts:
            raise ShoalError(f"the server offered {name!r}, which lies outside {folder}")
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with partial.open("wb") as file:
                file.writelines(self._connection.stream(path))
            return partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def _pack(folder: str | Path, target: IO[bytes]) -> None:
    from shoal.upload import archive

    for omission in archive.pack(Path(folder), target):
        _log.warning("%s", omission)


def _period(since: datetime | None, until: datetime | None) -> dict[str, Any]:
    return {"since": since and since.isoformat(), "until": until and until.isoformat()}


def _model_path(reference: str, *parts: str) -> str:
    tenant, _, model = reference.rpartition("/")
    return with_query(_path("models", model, *parts), {"tenant": tenant or None})


def _path(*parts: str) -> str:
    if not all(parts):
        raise Invalid("an id or a name is empty")
    return "/v1/" + "/".join(quote(part, safe="", errors="replace") for part in parts)
