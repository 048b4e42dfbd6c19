"""`shoal webhooks`, and the hosts that a cluster admin allows."""

import io

import pytest
from standardwebhooks import Webhook

from shoal.service.periodic import PeriodicTask
from tests.support.webhooks import NOWHERE, SECRET_PATH, Receiver


@pytest.fixture
def add(shoal, monkeypatch):
    def add(url, *arguments):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(f"{url}\n".encode())))
        return shoal("webhooks", "add", *arguments)

    return add


@pytest.fixture
def sending(service):
    task = PeriodicTask("notifier", service.sender.send_due, 0.02)
    task.start()
    yield
    task.stop()


@pytest.mark.slow
def test_a_webhook_is_allowed_added_tested_and_removed(shoal, add, sending):
    with Receiver() as receiver:
        refused = add(receiver.url, "ci")
        assert refused.status == 1
        assert shoal(*refused.err.split("`")[1].split()[1:]).status == 0
        secret = add(receiver.url, "ci", "--kind", "hang,failed", "--kind", "failed").out.strip()
        assert shoal("webhooks", "test", "ci").out.startswith("Delivered msg_")
        _, headers, body = receiver.received[0]
        assert Webhook(secret).verify(body, headers)["kind"] == "test"
        receiver.status = 404
        failed = shoal("webhooks", "test", "ci")
    assert (failed.status, failed.err) == (1, "shoal: The receiver answered 404 Not Found.\n")

    listed = shoal("webhooks", "list").out
    assert listed == shoal("webhooks").out
    assert listed.splitlines()[1].split()[:6] == ["ci", receiver.host, "json", "failed,hang", "0", "The"]
    newest, oldest = shoal("webhooks", "deliveries", "ci").out.splitlines()[1:]
    assert ("failed" in newest, "404" in newest, "delivered" in oldest) == (True, True, True)
    everything = "".join(
        shoal(*command, "--json").out for command in (["webhooks"], ["webhooks", "deliveries"], ["audit"])
    )
    assert "webhook.add" in everything
    assert (SECRET_PATH in everything, secret in everything) == (False, False)
    assert shoal("webhooks", "remove", "ci").status == 0
    assert shoal("webhooks", "--json").json == []
    assert "has no webhook 'ci'" in shoal("webhooks", "test", "ci").err


def test_hosts_are_added_to_the_list_and_taken_off_it(shoal):
    def change(*options):
        return shoal("cluster", "set", *options, "--json")

    assert shoal("cluster", "--json").json["webhook_hosts"] == []
    change("--allow-webhook-host", "A.test")
    assert change("--allow-webhook-host", "b.test:81").json["webhook_hosts"] == ["a.test", "b.test:81"]
    assert change("--forbid-webhook-host", "a.test").json["webhook_hosts"] == ["b.test:81"]
    assert "b.test is not among" in change("--forbid-webhook-host", "b.test").err
    assert "is not a host" in change("--allow-webhook-host", "https://c.test/").err
    assert "b.test:81" in shoal("cluster").out


def test_what_cannot_be_added_is_explained(shoal, add):
    shoal("cluster", "set", "--allow-webhook-host", "receiver.invalid")
    assert "'long_wait'" in add(NOWHERE, "ci", "--kind", "waits").err
    assert "'slack'" in add(NOWHERE, "ci", "--format", "teams").err
    assert [add(NOWHERE, f"ci-{number}", "--format", "slack").out for number in range(10)] == [""] * 10
    assert "'ci-0' already" in add(NOWHERE, "ci-0").err
    assert "may have 10 webhooks" in add(NOWHERE, "more").err
