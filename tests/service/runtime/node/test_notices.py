import time
from datetime import UTC, datetime

import pytest

from shoal.service.runtime.node.notices import NoticeSource, wait_for_notice
from tests.support.metadata import MetadataService

DEADLINE = datetime(2031, 3, 4, 5, 6, 7, tzinfo=UTC).timestamp()
EVENTS = "/metadata/scheduledevents?api-version=2020-07-01"


@pytest.fixture
def cloud(monkeypatch):
    with MetadataService() as service, MetadataService() as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        yield service
        assert proxy.requests == []


def notice_after(cloud, name, path, replies, header):
    """Gives one reply to each poll, and checks that it took the last to make a notice."""

    def next_reply(_interval_s=None):
        assert replies, "the last reply was not taken for a notice"
        reply = replies.pop(0)
        cloud.replies[path] = lambda headers: reply if header(headers) else 401

    next_reply()
    notice = wait_for_notice(NoticeSource(name, cloud.url), sleep=next_reply)
    assert replies == []
    return notice


def test_aws_renews_its_token_and_reads_the_deadline(cloud):
    tokens = iter(["expired", "fresh"])
    cloud.replies["/latest/api/token"] = lambda headers: (
        next(tokens) if 1 <= int(headers["X-aws-ec2-metadata-token-ttl-seconds"]) <= 21600 else 400
    )
    replies = [404, 404, 500, "<html>", {}, {"action": "terminate", "time": "2031-03-04T05:06:07Z"}]
    path = "/latest/meta-data/spot/instance-action"
    notice = notice_after(
        cloud, "aws", path, replies, lambda sent: sent["X-aws-ec2-metadata-token"] == "fresh"
    )
    assert (notice.reason, notice.deadline) == ("AWS will terminate this spot instance", DEADLINE)
    assert [method for method, path, _ in cloud.requests if path.endswith("token")] == ["PUT", "PUT"]


def test_gcp_waits_for_true(cloud):
    path, before = "/computeMetadata/v1/instance/preempted", time.time()
    replies = ["FALSE", 503, "TRUE\n"]
    notice = notice_after(cloud, "gcp", path, replies, lambda sent: sent["Metadata-Flavor"] == "Google")
    assert before + 15 <= notice.deadline <= time.time() + 15


def events(kind, machine, not_before="Tue, 04 Mar 2031 05:06:07 GMT"):
    return {"Events": [{"EventType": kind, "Resources": [machine], "NotBefore": not_before}]}


@pytest.fixture
def azure(cloud):
    cloud.replies["/metadata/instance/compute?api-version=2021-02-01"] = {"name": "pool_1"}
    return lambda *replies: notice_after(
        cloud, "azure", EVENTS, list(replies), lambda sent: sent["Metadata"] == "true"
    )


def test_azure_ignores_neighbours_and_pauses_and_approves_nothing(cloud, azure):
    notice = azure(
        {"Events": []}, events("Preempt", "pool_11"), events("Freeze", "pool_1"), events("Preempt", "pool_1")
    )
    assert notice.deadline == DEADLINE
    assert {method for method, _, _ in cloud.requests} == {"GET"}


def test_an_azure_event_that_has_started_leaves_no_time(azure):
    assert azure(events("Reboot", "pool_1", not_before="")).deadline <= time.time()
