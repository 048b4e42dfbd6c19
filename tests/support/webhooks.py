"""A receiver of notifications on loopback, and a service's webhooks that point at it."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import urlsplit

from shoal.service import cluster
from shoal.service.notifications import webhooks
from shoal.webhook_wire import NewWebhook
from shoal.wire import ClusterPatch
from tests.support.cluster import ADMIN

NOWHERE = "https://receiver.invalid/hook"
"""For tests that send nothing."""
SECRET_PATH = "/services/s3cr3t-path"


class Received(NamedTuple):
    path: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Receiver(ThreadingHTTPServer):
    """It answers with `status` and `headers`, unless `misbehave` is set, which gets the connection's file.

    While it is not `up` it holds its port, and refuses connections.
    """

    def __init__(self, up=True, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self.server_bind()
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"{'https' if tls else 'http'}://{self.host}{SECRET_PATH}"
        self.received, self.status, self.headers, self.misbehave = [], 204, {}, None
        self.closing, self._up = threading.Event(), False
        if up:
            self.come_up()

    def come_up(self):
        self.server_activate()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        self._up = True

    def __exit__(self, *_):
        self.closing.set()
        if self._up:
            self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        misbehave = self.server.misbehave
        self.server.received.append(Received(self.path, dict(self.headers), body))
        if misbehave:
            with suppress(OSError):
                misbehave(self.wfile)
            return
        self.send_response(self.server.status)
        for name, value in self.server.headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


def allow(service, *hosts):
    return cluster.patch(service, ADMIN, ClusterPatch(webhook_hosts=list(hosts))).webhook_hosts


def add_webhook(service, url, name="hook", tenant="default", **fields):
    """Allows the URL's host too."""
    allow(service, *cluster.view(service, ADMIN).webhook_hosts, urlsplit(url).netloc)
    return webhooks.add(service, ADMIN, tenant, NewWebhook(name=name, url=url, **fields))


def deliveries(service, webhook=None, tenant="default"):
    """Oldest first."""
    return webhooks.list_deliveries(service, ADMIN, tenant, webhook=webhook, limit=10_000).items[::-1]


def send(service, after_s=0):
    """Moves the sender's clock on, and waits until it has tried what is due."""
    clock = service.sender.clock
    service.sender.clock = lambda: clock() + after_s
    service.sender.send_due()
    service.sender.join(120)
