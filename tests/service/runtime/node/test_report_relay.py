"""The limits on what a script's reports can cost the control plane."""

from contextlib import closing
from types import SimpleNamespace

import pytest

import shoal
from shoal import reporting
from shoal.service.runtime.node import report_relay
from shoal.service.runtime.node.report_file import ReportFile
from shoal.service.runtime.node.report_relay import ReportRelay


@pytest.fixture
def relayed(tmp_path, monkeypatch):
    """Returns the reports and the warnings that reach the coordinator."""

    def relayed():
        sent, warnings = [], []
        ReportRelay(file, None, SimpleNamespace(send=sent.append, warn=warnings.append)).close()
        return [report for message in sent for report in message.reports], warnings

    monkeypatch.setattr(reporting, "_sessions", {})
    with closing(ReportFile(tmp_path)) as file:
        monkeypatch.setenv(reporting.VARIABLE, str(file.path))
        yield relayed


def test_a_flood_is_thinned_but_keeps_each_names_last_value(relayed, monkeypatch):
    monkeypatch.setattr(report_relay, "BURST_VALUES", 10)
    for step in range(100):
        shoal.report(step=step, loss=step)
        if step == 50:
            shoal.report(step=step, accuracy=1)
    reports, warnings = relayed()
    values = [report.values for report in reports if report.values]
    assert values == [*({"loss": step} for step in range(10)), {"accuracy": 1}, {"loss": 99}]
    assert ["curves are thinned" in warning for warning in warnings] == [True]


def test_names_past_the_limit_are_left_out_and_the_others_go_on(relayed):
    for number in range(reporting.MOST_NAMES + 5):
        shoal.report(step=number, loss=1, **{f"sample {number}": 1})
    reports, warnings = relayed()
    assert len({name for report in reports for name in report.values}) == reporting.MOST_NAMES
    assert reports[-1].values == {"loss": 1}
    assert warnings == ["The script reports over 1,000 metrics. The rest are left out."]
