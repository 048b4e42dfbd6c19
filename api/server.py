"""Runs the service and its API together, and takes both down again."""

import logging
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import uvicorn

from shoal import home
from shoal.api.app import create_app
from shoal.errors import ShoalError, Unavailable
from shoal.service.app import Service
from shoal.service.settings import Settings

_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class Server:
    """A service, and the URL at which this machine reaches it."""

    service: Service
    url: str


@contextmanager
def running(settings: Settings, host: str, port: int) -> Iterator[Server]:
    """Starts everything. The port is taken first, because that is the quickest way to fail."""
    with listen(host, port) as listener, Service(settings) as service:
        service.start()
        url_file = settings.home / home.URL_FILE
        with answering(service, listener) as url:
            try:
                url_file.write_text(f"{url}\n")
                yield Server(service, url)
            finally:
                url_file.unlink(missing_ok=True)
                service.stop()  # Another replica can lead while the last requests are answered.


def listen(host: str, port: int) -> socket.socket:
    """A listening socket. Port 0 takes any that is free."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address[:2], family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise Unavailable(
            f"cannot listen on {host} port {port}: {cause}. Choose another --port or --host"
        ) from error
    # Connections inherit this. Without it, a reply's body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def answering(service: Service, listener: socket.socket) -> Iterator[str]:
    """Serves the API and yields its URL. It runs in a thread, which leaves the signals to the caller."""
    host, port = listener.getsockname()[:2]
    host = _LOOPBACK_OF.get(host, host)
    config = uvicorn.Config(
        create_app(service),
        log_config=None,
        log_level=logging.WARNING,
        access_log=False,
        lifespan="off",
        server_header=False,
        timeout_graceful_shutdown=5,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="api", daemon=True)
    thread.start()
    try:
        while not server.started:
            if not thread.is_alive():
                raise ShoalError("the API did not start; the log above has the cause")
            time.sleep(0.005)
        yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    finally:
        server.should_exit = True
        thread.join()
