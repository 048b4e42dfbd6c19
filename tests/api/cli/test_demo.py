"""What `shoal demo` does around its tour. `test_serve.py` runs the tour itself, on Ray."""

import re
import sys
from unittest import mock

import httpx
import pytest

from shoal.api.cli.local import demo
from shoal.spec import JobSpec
from tests.support.cluster import FakeCluster


def short_tour(client, progress):
    steps = {f"{step}.return_value": step for step in ("resize", "preempt", "finish")}
    return mock.Mock(job=client.submit(JobSpec(name="the demo's job", command="true")), **steps)


@pytest.mark.slow
@pytest.mark.parametrize("on_terminal", [True, False])
def test_the_demo_stays_up_on_a_terminal_and_its_link_opens_the_job(monkeypatch, capsys, on_terminal):
    titles = []

    def look_and_interrupt(_seconds):
        for link in re.findall(r"http://\S+", capsys.readouterr().err):
            page = httpx.get(link, follow_redirects=True, trust_env=False)
            titles.extend(re.findall(r"<title>(.*) · Shoal", page.text))
        raise KeyboardInterrupt

    monkeypatch.setattr("shoal.service.app._open_runtime", lambda *_: FakeCluster(nodes=0))
    monkeypatch.setattr(demo, "_Tour", short_tour)
    monkeypatch.setattr(demo, "StopSignals", lambda: mock.Mock(received=False))
    monkeypatch.setattr(demo, "time", mock.Mock(monotonic=float, sleep=look_and_interrupt))
    for stream in ("stdin", "stdout"):
        monkeypatch.setattr(sys, stream, mock.Mock(encoding="utf-8", isatty=lambda: on_terminal))
    demo.demo()
    assert titles == (["the demo&#39;s job"] * 2 if on_terminal else [])
