"""What receivers get, and what happens when they misbehave. All are the tests' own, on loopback."""

import logging
import re
import ssl
import subprocess
import sys
import time
from pathlib import Path

import pytest
from sqlalchemy import func, select
from standardwebhooks import Webhook, WebhookVerificationError

from shoal.service.db import tables
from shoal.service.db.vault import Vault
from shoal.service.jobs import jobs
from shoal.service.notifications import messages, posting, pruning, webhooks
from shoal.service.notifications.sender import MOST_TRIES, Sender
from shoal.service.settings import Settings
from shoal.webhook_wire import KINDS
from tests.support.cluster import ADMIN, settle, submit
from tests.support.processes import wait_until
from tests.support.served import start_job
from tests.support.webhooks import SECRET_PATH, Receiver, add_webhook, allow, deliveries, send

on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
GUIDE = Path(__file__).parents[3] / "docs/guides/notifications.md"


def cancel_one(service):
    return jobs.cancel(service, ADMIN, submit(service)).id


def fail_one(service, error, **fields):
    job_id, scripted = start_job(service, retries=0, **fields)
    scripted.finish(error)
    return settle(service, job_id)


def configure(service, **settings):
    service.sender = Sender(service, Settings(**settings))


def test_a_failure_arrives_as_json_that_the_specifications_own_library_accepts(service, receiver):
    configure(service, public_url="https://shoal.example.test/")
    secret = add_webhook(service, receiver.url).secret
    job = fail_one(service, "Traceback\nKeyError: 'é'", name="resnet")
    send(service)
    [(path, headers, body)] = receiver.received
    assert (path, headers["content-type"]) == (SECRET_PATH, "application/json")
    assert Webhook(secret).verify(body, headers) == {
        "version": 1,
        "id": headers["webhook-id"],
        "kind": "failed",
        "at": f"{job.finished_at:%Y-%m-%dT%H:%M:%S.%fZ}",
        "job": job.id,
        "search": None,
        "name": "resnet",
        "tenant": "default",
        "owner": "admin",
        "state": "failed",
        "reason": "The script failed: KeyError: 'é'",
        "error": "Traceback\nKeyError: 'é'",
        "link": f"https://shoal.example.test/ui/jobs/{job.id}",
    }
    with pytest.raises(WebhookVerificationError):
        Webhook(messages.new_secret()).verify(body, headers)
    send(service, 10_000)
    assert (len(receiver.received), deliveries(service)[0].status) == (1, "delivered")


@on_sqlite
def test_users_text_can_neither_ping_nor_link_in_slack_and_fits_its_limits(service, receiver):
    configure(service, public_url="https://shoal.example.test")
    add_webhook(service, receiver.url, format="slack")
    name = "<!channel> @here <https://other.test|click> [a](b)"
    job = fail_one(service, "&" * 20_000 + "\n<@U123> is the cause", name=name)
    send(service)
    message = receiver.received[0].json
    *sections, footer = message["blocks"]
    *texts, link = [section["text"] for section in sections] + footer["elements"]
    assert link["text"] == f"<https://shoal.example.test/ui/jobs/{job.id}|Open in Shoal>"
    assert {text["type"] for text in texts} == {"plain_text"}
    assert texts[2]["text"].endswith("is the cause")
    for text in [message["text"], *(text["text"] for text in texts)]:
        assert 0 < len(text) <= 3000
        assert not re.search(r"[<>]|@\w|://|\]\(|&(?!amp;|lt;|gt;)", text)


def test_a_refused_notification_is_tried_for_about_a_day_under_one_id(service, receiver):
    add_webhook(service, receiver.url)
    now, receiver.status = time.time(), 503
    service.sender.clock = lambda: now
    cancel_one(service)
    send(service)
    waits = []
    while (delivery := deliveries(service)[0]).status == "pending":
        waits.append(round((delivery.next_try_at - delivery.last_try_at).total_seconds()))
        send(service, waits[-1] - 0.5)
        assert len(receiver.received) == len(waits)
        send(service, 0.5)
    assert (waits[:4], waits[-1], round(sum(waits) / 3600)) == ([1, 2, 4, 8], 3600, 24)
    assert (delivery.status, delivery.tries) == ("failed", MOST_TRIES)
    assert delivery.last_error == "The receiver answered 503 Service Unavailable."
    assert {(one.headers["webhook-id"], one.body) for one in receiver.received} == {
        (delivery.id, receiver.received[0].body)
    }


@on_sqlite
def test_one_that_the_receiver_puts_off_holds_up_no_later_one(service, receiver):
    add_webhook(service, receiver.url)
    receiver.status, receiver.headers = 429, {"Retry-After": "600"}
    first = cancel_one(service)
    send(service)
    [webhook] = webhooks.list_webhooks(service, ADMIN, "default").items
    assert (webhook.pending, webhook.error) == (1, "The receiver answered 429 Too Many Requests.")
    receiver.status, second = 200, cancel_one(service)
    send(service, 300)
    assert [one.status for one in deliveries(service)] == ["pending", "delivered"]
    send(service, 301)
    assert [one.json["job"] for one in receiver.received] == [first, second, first]
    [webhook] = webhooks.list_webhooks(service, ADMIN, "default").items
    assert (webhook.pending, webhook.error) == (0, None)


@on_sqlite
def test_a_receiver_that_never_answers_delays_no_other(service, receiver, monkeypatch):
    monkeypatch.setattr(posting, "DEADLINE_S", 600)
    with Receiver() as stuck:
        stuck.misbehave = lambda _: stuck.closing.wait()
        for number in range(9):
            add_webhook(service, stuck.url, f"stuck-{number}")
        add_webhook(service, receiver.url)
        for count in (1, 2):
            cancel_one(service)
            wait_until(lambda count=count: service.sender.send_due() or len(receiver.received) == count)
        wait_until(lambda: len(stuck.received) == 9)
        assert [one.tries for one in deliveries(service, "stuck-0")] == [0, 0]


@on_sqlite
@pytest.mark.parametrize(
    ("start", "again", "error"),
    [
        (b"HTTP/1.1 200 OK\r\n\r\n", b"endless body", None),
        (b"HTTP/1.1 200 OK\r\nX: ", b"x", "The receiver did not answer within 0.3 s."),
        (b"", b"HTTP/1.1 102 Processing\r\n\r\n", "The receiver did not answer within 0.3 s."),
        (b"", f"POST {SECRET_PATH}\r\n\r\n".encode(), "The receiver hung up, or did not answer in HTTP."),
    ],
    ids=["body", "header", "interim replies", "echo"],
)
def test_an_endless_answer_is_cut_off(service, receiver, monkeypatch, start, again, error):
    def drip(connection):
        connection.write(start)
        while not receiver.closing.wait(0.02):
            connection.write(again)

    monkeypatch.setattr(posting, "DEADLINE_S", 0.3 if "within" in (error or "") else 600)
    receiver.misbehave = drip
    add_webhook(service, receiver.url)
    cancel_one(service)
    send(service)
    assert [(one.tries, one.last_error) for one in deliveries(service)] == [(1, error)]


@on_sqlite
def test_a_redirect_is_not_followed_even_to_an_allowed_host(service, receiver):
    with Receiver() as target:
        allow(service, target.host)
        add_webhook(service, receiver.url)
        receiver.status, receiver.headers = 307, {"Location": target.url}
        cancel_one(service)
        send(service)
    assert target.received == []
    assert deliveries(service)[0].last_error.endswith("307 Temporary Redirect. Redirects are not followed.")


@on_sqlite
def test_only_the_setting_brings_a_proxy_in(service, receiver, monkeypatch):
    add_webhook(service, receiver.url)
    with Receiver() as proxy:
        for variable in ("HTTP_PROXY", "http_proxy", "ALL_PROXY", "SHOAL_PROXY"):
            monkeypatch.setenv(variable, f"http://{proxy.host}")
        for variable in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(variable, raising=False)
        for settings in ({}, {"webhook_proxy": f"http://{proxy.host}"}):
            configure(service, **settings)
            cancel_one(service)
            send(service)
            assert len(receiver.received) == 1
    assert [one.path for one in proxy.received] == [receiver.url]


@on_sqlite
def test_a_host_is_checked_again_at_each_try(service, receiver):
    add_webhook(service, receiver.url)
    cancel_one(service)
    allow(service)
    send(service)
    assert receiver.received == []
    assert deliveries(service)[0].last_error.startswith(f"Webhooks may not go to {receiver.host}.")
    allow(service, receiver.host)
    send(service, 2)
    assert len(receiver.received) == 1


@on_sqlite
@pytest.mark.slow
def test_a_certificate_must_be_one_that_the_system_trusts(service, tmp_path, monkeypatch):
    command = "openssl req -x509 -newkey ed25519 -nodes -keyout key.pem -out cert.pem -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    monkeypatch.setattr(posting, "_tls", posting._tls.__wrapped__)
    with Receiver(tls=tls) as receiver:
        add_webhook(service, receiver.url)
        cancel_one(service)
        send(service)
        assert "its certificate is not trusted" in deliveries(service)[0].last_error
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
        send(service, 2)
    assert (len(receiver.received), deliveries(service)[0].status) == (1, "delivered")


@on_sqlite
def test_the_url_and_the_secret_are_in_no_row_and_no_log(service, caplog):
    caplog.set_level(logging.DEBUG)
    with Receiver(up=False) as receiver:
        secret = add_webhook(service, receiver.url).secret
        cancel_one(service)
        send(service)
        receiver.come_up()
        send(service, 2)
    with service.database.read() as session:
        rows = str([session.execute(select(table)).all() for table in tables.Base.metadata.tables.values()])
    for text in (rows, caplog.text):
        assert "The connection failed: connection refused." in text
        assert SECRET_PATH not in text
        assert secret.removeprefix("whsec_") not in text


@on_sqlite
def test_another_key_is_named_as_the_cause(service, receiver):
    add_webhook(service, receiver.url)
    cancel_one(service)
    service.vault = Vault("another")
    send(service)
    assert "SHOAL_SECRETS_KEY" in deliveries(service)[0].last_error


@on_sqlite
def test_a_bug_in_one_try_is_raised_for_the_log_and_counts_as_a_try(service, receiver, monkeypatch):
    add_webhook(service, receiver.url)
    cancel_one(service)
    monkeypatch.setattr(messages, "body", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        wait_until(service.sender.send_due)
    assert "ZeroDivisionError" in wait_until(lambda: deliveries(service)[0].last_error)


def test_a_replica_that_has_lost_the_lease_sends_nothing(service, receiver):
    add_webhook(service, receiver.url)
    cancel_one(service)
    service.lease.epoch -= 1
    send(service)
    assert (receiver.received, service.lease.epoch) == ([], None)


def test_a_webhook_may_be_removed_in_the_midst_of_a_try(service, receiver):
    add_webhook(service, receiver.url)
    receiver.misbehave = lambda _: webhooks.remove(service, ADMIN, "default", "hook")
    cancel_one(service)
    send(service)
    send(service, 10)
    add_webhook(service, receiver.url)
    assert (len(receiver.received), deliveries(service)) == (1, [])


def test_pruning_takes_what_is_old_or_orphaned_and_then_what_is_sent_before_what_is_not(
    service, receiver, monkeypatch, caplog
):
    monkeypatch.setattr(pruning, "_ROWS", 1)
    add_webhook(service, receiver.url)
    receiver.status, receiver.headers = 503, {"Retry-After": "600"}
    made = [cancel_one(service)]
    send(service)
    receiver.status = 200
    made += [cancel_one(service), cancel_one(service)]
    send(service)
    made.append(cancel_one(service))
    with service.database.write() as session:
        session.add(tables.Notification(webhook_id=999, at=time.time(), kind="failed", name="", reason=""))

    def kept(most, after_s=0):
        monkeypatch.setattr(pruning, "MOST_KEPT", most)
        pruning.prune(service, time.time() + after_s)
        return [made.index(one.job) for one in deliveries(service)]

    assert (kept(4, 6 * 86400), kept(3), kept(2)) == ([0, 1, 2, 3], [0, 2, 3], [0, 3])
    assert "has lost" not in caplog.text
    assert kept(1) == [3]
    assert "has lost 1 notifications" in caplog.text
    assert kept(1, 8 * 86400) == []
    with service.database.read() as session:
        assert session.scalar(select(func.count()).select_from(tables.Notification)) == 0


def test_the_guide_has_every_kind():
    assert [kind for kind in KINDS if f"\n| `{kind}` |" not in GUIDE.read_text()] == []


@on_sqlite
@pytest.mark.slow
def test_the_guides_receiver_prints_what_is_signed_once_and_refuses_the_rest(service):
    [program] = re.findall(r"```python\n(# receiver.py.*?)```", GUIDE.read_text(), re.DOTALL)
    with Receiver(up=False) as probe:
        port, url = probe.server_port, probe.url
    secret = add_webhook(service, url).secret
    add_webhook(service, url, "other-secret")
    command = [sys.executable, "-uc", program.replace("9000", str(port))]
    with subprocess.Popen(command, env={"WEBHOOK_SECRET": secret}, stdout=subprocess.PIPE, text=True) as run:
        try:
            assert run.stdout.readline() == "Listening.\n"
            job_id = cancel_one(service)
            send(service)
            with service.database.write() as session:  # As if the server had died before recording the try.
                session.scalar(select(tables.Notification).filter_by(status="delivered")).next_try_at = 0
            send(service)
        finally:
            run.kill()
        assert run.stdout.read() == f"cancelled {job_id}: Cancelled on request.\n"
    assert [(one.tries, one.last_error) for one in deliveries(service, "hook")] == [(2, None)]
    assert "401" in deliveries(service, "other-secret")[0].last_error
