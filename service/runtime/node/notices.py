"""Hearing from a cloud that this machine is about to be taken away."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Literal

import httpx

Cloud = Literal["aws", "gcp", "azure"]

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Notice:
    reason: str
    deadline: float
    """In seconds since the epoch."""


@dataclass(frozen=True)
class NoticeSource:
    cloud: Cloud
    url: str | None = None
    """The base URL of the metadata service. Defaults to the cloud's own."""


class _Aws:
    URL = "http://169.254.169.254"
    INTERVAL_S = 5.0

    def __init__(self) -> None:
        self._token = ""

    def ask(self, client: httpx.Client) -> Notice | None:
        reply = self._get(client) if self._token else None
        if reply is None or reply.status_code == httpx.codes.UNAUTHORIZED:
            lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "21600"}
            self._token = client.put("/latest/api/token", headers=lifetime).raise_for_status().text
            reply = self._get(client)
        if reply.status_code == httpx.codes.NOT_FOUND:
            return None
        fields = reply.raise_for_status().json()
        deadline = datetime.fromisoformat(fields["time"]).replace(tzinfo=UTC)
        return Notice(f"AWS will {fields['action']} this spot instance", deadline.timestamp())

    def _get(self, client: httpx.Client) -> httpx.Response:
        token = {"X-aws-ec2-metadata-token": self._token}
        return client.get("/latest/meta-data/spot/instance-action", headers=token)


class _Gcp:
    URL = "http://metadata.google.internal"
    INTERVAL_S = 1.0
    # A machine gets up to 30 s, but an ordinary pod on GKE only half of that.
    NOTICE_S = 15

    def ask(self, client: httpx.Client) -> Notice | None:
        reply = client.get("/computeMetadata/v1/instance/preempted", headers={"Metadata-Flavor": "Google"})
        if reply.raise_for_status().text.strip() != "TRUE":
            return None
        return Notice("Google Cloud is preempting this machine", time.time() + self.NOTICE_S)


class _Azure:
    URL = "http://169.254.169.254"
    INTERVAL_S = 1.0
    # A `Freeze` is only a pause.
    ENDINGS = ("Preempt", "Terminate", "Reboot", "Redeploy")

    def __init__(self) -> None:
        self._name = ""

    def ask(self, client: httpx.Client) -> Notice | None:
        # The events of neighbouring machines are listed too.
        self._name = self._name or self._get(client, "instance/compute").json()["name"]
        notices = [
            Notice(
                f"Azure will {event['EventType'].lower()} this machine",
                parsedate_to_datetime(event["NotBefore"]).timestamp() if event["NotBefore"] else time.time(),
            )
            for event in self._get(client, "scheduledevents").json()["Events"]
            if event["EventType"] in self.ENDINGS and self._name.lower() in map(str.lower, event["Resources"])
        ]
        return min(notices, key=lambda notice: notice.deadline, default=None)

    def _get(self, client: httpx.Client, path: str) -> httpx.Response:
        # The first request for events switches the service on, which can take two minutes.
        return client.get(
            f"/metadata/{path}",
            params={"api-version": "2020-07-01" if path == "scheduledevents" else "2021-02-01"},
            headers={"Metadata": "true"},
            timeout=httpx.Timeout(2, read=130),
        ).raise_for_status()


_CLOUDS: dict[Cloud, type[_Aws | _Gcp | _Azure]] = {"aws": _Aws, "gcp": _Gcp, "azure": _Azure}


def wait_for_notice(source: NoticeSource, sleep: Callable[[float], None] = time.sleep) -> Notice:
    """Polls until a notice comes, whatever goes wrong meanwhile."""
    cloud = _CLOUDS[source.cloud]()
    failing = False
    # A proxy would answer for its own machine, not for this one.
    with httpx.Client(base_url=source.url or cloud.URL, timeout=2, trust_env=False) as client:
        while True:
            try:
                if notice := cloud.ask(client):
                    return notice
                failing = False
            except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
                if not failing:
                    _log.warning("cannot read spot notices from %s: %r", client.base_url, error)
                failing = True
            sleep(cloud.INTERVAL_S)


def watch(source: NoticeSource, heard: Callable[[Notice], None]) -> None:
    """Calls `heard` once, from a thread of its own."""
    threading.Thread(target=lambda: heard(wait_for_notice(source)), name="notices", daemon=True).start()
