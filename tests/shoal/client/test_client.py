import socket
import threading
from urllib.parse import urlsplit

import pytest

from shoal import home
from shoal.client import Client
from shoal.errors import Invalid, NotFound, ShoalError, Unauthorized, Unavailable
from shoal.service.artifacts import files
from shoal.service.jobs import jobs
from shoal.spec import JobSpec
from shoal.wire import Output, Page
from tests.support.cluster import scripted_service, settle, submit
from tests.support.served import served, start_job, store_output


@pytest.fixture
def service(tmp_path, monkeypatch):
    monkeypatch.setattr("shoal.client.resources.jobs._POLL_S", 0.01)
    monkeypatch.setattr("shoal.client.resources.searches._POLL_S", 0.02)
    monkeypatch.setattr("shoal.client.retries._PAUSE_S", 0.01)
    with scripted_service(tmp_path) as service:
        yield service


@pytest.fixture
def url(service):
    with served(service) as url:
        yield url


@pytest.fixture
def client(service, url):
    return Client(url, service.admin_token)


def test_a_submit_whose_reply_is_lost_makes_one_job(service, url):
    """The submit goes through a relay, which hangs up on the first reply instead of passing it on."""
    replies = []

    def relay(listener):
        while len(replies) < 2:
            near, _ = listener.accept()
            with near, socket.create_connection(("127.0.0.1", urlsplit(url).port)) as far:
                far.sendall(read_message(near))
                replies.append(read_message(far))
                near.sendall(replies[-1] if len(replies) == 2 else b"")

    def read_message(connection):
        message = b""
        while not message.endswith(b"}"):
            message += connection.recv(65536)
        return message

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, args=(listener,), daemon=True).start()
        job = Client(f"127.0.0.1:{listener.getsockname()[1]}", service.admin_token).submit(
            JobSpec(command="x")
        )

    assert [reply.split()[1] for reply in replies] == [b"201", b"201"]
    assert [listed.id for listed in Client(url, service.admin_token).jobs()] == [job.id]


def test_following_outlasts_a_restart_and_repeats_nothing(service, monkeypatch):
    job_id, coordinator = start_job(service)
    coordinator.say("before")
    settle(service)
    with served(service) as url:
        updates = Client(url, service.admin_token).follow(job_id)
        seen = [next(updates), next(updates)]
    coordinator.say("meanwhile")
    coordinator.finish()
    settle(service)

    was_refused, connect = threading.Event(), socket.create_connection

    def watched_connect(*arguments, **options):
        try:
            return connect(*arguments, **options)
        except ConnectionRefusedError:
            was_refused.set()
            raise

    monkeypatch.setattr(socket, "create_connection", watched_connect)
    follower = threading.Thread(target=lambda: seen.extend(updates), daemon=True)
    follower.start()
    assert was_refused.wait(30)
    with served(service, urlsplit(url).port):
        follower.join(30)

    assert [line.text for update in seen for line in update.logs] == ["before", "meanwhile"]
    event_ids = [event.id for update in seen for event in update.events]
    assert event_ids == sorted(set(event_ids))
    assert seen[-1].job.state == "succeeded"


def test_a_server_that_was_never_there_is_reported_at_once():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(Unavailable, match=r"\d: Connection refused"):
            Client(f"http://127.0.0.1:{unused.getsockname()[1]}", "token").submit(JobSpec(command="x"))


def test_a_server_that_says_nothing_times_out():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(Unavailable, match="timed out"):
        Client(f"127.0.0.1:{silent.getsockname()[1]}", "token", timeout_s=0.05).whoami()


def test_spaces_around_an_idempotency_key_are_no_part_of_it(client):
    first, second = (client.submit(JobSpec(command="x"), idempotency_key=key) for key in (" once ", "once"))
    assert first.id == second.id


def test_lists_are_read_to_their_end(service, client, monkeypatch):
    ids = [submit(service) for _ in range(5)]
    list_jobs = jobs.list_jobs
    monkeypatch.setattr(jobs, "list_jobs", lambda *who, **query: list_jobs(*who, **query | {"limit": 2}))
    assert [job.id for job in client.jobs()] == ids[::-1]


def test_problems_are_raised_as_their_errors(client, url, tmp_path):
    with pytest.raises(NotFound, match=r"no job 'a\?b #c'"):
        client.job("a?b #c")
    with pytest.raises(NotFound, match=r"no job '\.\.'"):
        client.job("..")
    with pytest.raises(Invalid, match="too long"):
        client.job("x" * 70_000)
    with pytest.raises(Invalid, match="no recipe"):
        client.submit(JobSpec(recipe="none"))
    (tmp_path / "code").mkdir()
    with pytest.raises(Unauthorized):
        Client(url, "wrong").upload(tmp_path / "code")


def test_a_download_is_whole_or_absent_and_stays_in_its_folder(service, client, tmp_path, monkeypatch):
    job_id, folder = submit(service), tmp_path / "saved"
    store_output(service, job_id, "a/100% #1.txt", b"whole")
    assert client.download(job_id, folder) == [folder / "a/100% #1.txt"]

    monkeypatch.setattr(files, "output_file", lambda *_: files.Download(9, iter([b"cut"])))
    with pytest.raises(Unavailable):
        client.download(job_id, folder)
    assert [path.read_bytes() for path in (folder / "a").iterdir()] == [b"whole"]

    monkeypatch.setattr(
        files, "outputs", lambda *_, **__: Page[Output](items=[Output(path="../x", size_bytes=1)])
    )
    with pytest.raises(ShoalError, match="outside"):
        client.download(job_id, folder)


def test_a_server_in_the_home_is_found_and_its_token_goes_nowhere_else(service, url, monkeypatch):
    monkeypatch.delenv("SHOAL_URL", raising=False)
    monkeypatch.delenv("SHOAL_TOKEN", raising=False)
    monkeypatch.setenv("SHOAL_HOME", str(service.settings.home))
    with pytest.raises(Unavailable, match="shoal serve"):
        Client()
    (service.settings.home / home.URL_FILE).write_text(url)
    assert Client().cluster().policy == "fifo"
    with pytest.raises(Unauthorized, match="set SHOAL_TOKEN"):
        Client(f"{url}/elsewhere")


@pytest.mark.parametrize(
    "text", ["ftp://127.0.0.1", "http://127.0.0.1:port", "127.0.0.1:99999", "http://", "http://[::1", "a b"]
)
def test_a_malformed_url_is_named(text):
    with pytest.raises(Invalid, match="not a server's URL"):
        Client(text, "token")
