"""Where the client's requests go: through a proxy only when asked, and over TLS only to a trusted server."""

import selectors
import socket
import socketserver
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import pytest

from shoal.client import Client
from shoal.errors import Invalid, Unavailable
from tests.support.cluster import scripted_service
from tests.support.served import served


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted_service(tmp_path_factory.mktemp("server")) as service, served(service) as url:
        yield url, service.admin_token


@contextmanager
def listening(handle):
    """Calls `handle` with each connection to a port on loopback, which it gives."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), lambda near, *_: handle(near)) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield listener.server_address[1]
        finally:
            listener.shutdown()


def relay(near, port, first=b""):
    # Unlike `select`, `poll` takes descriptors above 1023, which a long run of tests reaches.
    with socket.create_connection(("127.0.0.1", port)) as far, suppress(OSError):
        far.sendall(first)
        selector = selectors.PollSelector()
        for end in (near, far):
            selector.register(end, selectors.EVENT_READ)
        while data := (source := selector.select()[0][0].fileobj).recv(65536):
            (far if source is near else near).sendall(data)


@pytest.fixture
def proxy(monkeypatch):
    """The URL of a proxy, and the first bytes of each connection that it has had."""
    monkeypatch.delenv("SHOAL_PROXY", raising=False)
    seen = []

    def handle(near):
        seen.append(head := near.recv(65536).decode())
        method, target, _ = head.split(" ", 2)
        if method == "CONNECT":
            near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            relay(near, int(target.rpartition(":")[2]))
        else:
            parts = urlsplit(target)
            relay(near, parts.port, head.replace(f"http://{parts.netloc}", "", 1).encode())

    with listening(handle) as port:
        yield f"http://127.0.0.1:{port}", seen


def test_the_usual_variables_and_netrc_are_ignored(server, proxy, monkeypatch, tmp_path):
    proxy_url, seen = proxy
    for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, proxy_url)
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / ".netrc").write_text("machine 127.0.0.1 login someone password else")
    monkeypatch.setenv("NETRC", str(tmp_path / ".netrc"))
    assert Client(*server).whoami().cluster_admin
    assert seen == []


def test_a_proxy_is_named_by_an_argument_or_else_a_variable(server, proxy, monkeypatch):
    proxy_url, seen = proxy
    assert Client(*server, proxy=proxy_url.replace("//", "//me:secret@")).whoami().cluster_admin
    monkeypatch.setenv("SHOAL_PROXY", proxy_url)
    assert Client(*server).whoami() == Client(*server, proxy="").whoami()
    assert [head.split()[:2] for head in seen] == [["GET", f"{server[0]}/v1/me"]] * 2
    assert "Proxy-Authorization: Basic bWU6c2VjcmV0" in seen[0]


def test_a_faulty_proxy_is_named_without_its_password(server):
    with pytest.raises(Invalid, match="proxy's URL") as malformed:
        Client(*server, proxy="ftp://me:secret@127.0.0.1")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(Unavailable, match="through the proxy: Connection refused") as absent:
            Client(*server, proxy=f"http://me:secret@127.0.0.1:{unused.getsockname()[1]}").whoami()
    assert "secret" not in f"{malformed.value} {absent.value}"


@pytest.mark.slow
def test_tls_trusts_what_the_system_does_and_hides_the_token_from_a_proxy(
    server, proxy, monkeypatch, tmp_path
):
    (url, token), (proxy_url, seen) = server, proxy
    command = "openssl req -x509 -newkey ed25519 -nodes -keyout key.pem -out cert.pem -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")

    def end_tls(near):
        with suppress(OSError), tls.wrap_socket(near, server_side=True) as plain:
            relay(plain, urlsplit(url).port)

    with listening(end_tls) as port:
        client = Client(f"https://127.0.0.1:{port}", token, proxy=proxy_url)
        with pytest.raises(Unavailable, match="certificate verify failed"):
            client.whoami()
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
        assert client.whoami().cluster_admin
    assert [head.split()[0] for head in seen] == ["CONNECT"] * 2
    assert token not in "".join(seen)
