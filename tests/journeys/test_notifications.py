"""Real scripts' notifications, while their receiver is down and `shoal serve` is killed.

Set RECEIVER_DOWN_S to keep the receiver down for longer than the restart takes.
"""

import os
import time

import pytest
from standardwebhooks import Webhook

from shoal.webhook_wire import NewWebhook
from shoal.wire import ClusterPatch
from tests.support.journey import Run, ServeProcess
from tests.support.process_cluster import ProcessCluster
from tests.support.processes import wait_until
from tests.support.webhooks import Receiver

pytestmark = pytest.mark.slow

DOWN_S = float(os.environ.get("RECEIVER_DOWN_S", 0))


@pytest.fixture
def server(tmp_path):
    with ProcessCluster(nodes=1, slots=2) as cluster:
        server = ServeProcess(tmp_path / "home", cluster)
        try:
            server.start()
            yield server
        finally:
            server.kill()


def test_a_receiver_that_is_down_across_a_restart_gets_every_notification(server):
    client = server.client

    def run(command, **fields):
        return Run(client, command=command, elastic=False, retries=0, **fields)

    with Receiver(up=False) as receiver:
        client.update_cluster(ClusterPatch(webhook_hosts=[receiver.host]))
        secret = client.add_webhook("default", NewWebhook(name="ci", url=receiver.url)).secret
        back_at = time.monotonic() + DOWN_S
        silent, good, bad = run("echo loading; sleep 600", hang_after_s=1), run("true"), run("exit 3")
        wait_until(lambda: sum(one.tries > 0 for one in client.deliveries("default")) == 3)
        server.kill()
        server.start()
        silent.cancel()
        wait_until(lambda: time.monotonic() >= back_at, DOWN_S + 60)

        # It takes a notification, and the server dies before it has heard so.
        receiver.misbehave = lambda _: receiver.closing.wait()
        receiver.come_up()
        wait_until(lambda: receiver.received, 2 * DOWN_S + 120)
        server.kill()
        receiver.misbehave = None
        server.start()
        wait_until(lambda: next(client.webhooks("default")).pending == 0, 2 * DOWN_S + 120)

    got = [Webhook(secret).verify(one.body, one.headers) for one in receiver.received]
    distinct = {one["id"]: (one["kind"], one["job"]) for one in got}
    wanted = [("hang", silent.id), ("succeeded", good.id), ("failed", bad.id), ("cancelled", silent.id)]
    assert sorted(distinct.values()) == sorted(wanted)
    assert got.count(got[0]) > 1
