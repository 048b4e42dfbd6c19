"""Passes on what a script reports, by `shoal.report` or through TensorBoard, within limits."""

import threading
import time
from collections.abc import Iterable
from dataclasses import replace

from shoal import reporting
from shoal.service.coordinator.supervision import Reported, ScriptReport
from shoal.service.runtime.node.coordinator_connection import CoordinatorConnection
from shoal.service.runtime.node.report_file import ReportFile
from shoal.service.runtime.node.tensorboard_runs import TensorBoardRuns

BURST_VALUES = 100_000
VALUES_PER_S = 1000
_READ_EVERY_S = 0.1
_SCAN_EVERY_S = 1.0
_SCAN_SHARE = 0.05
"""The most of its time that the supervisor spends on TensorBoard, however many files the outputs have."""
_LONGEST_SCAN_S = 60.0
_BATCH_VALUES = 1000


class ReportRelay:
    """Reads from a thread of its own until `close`. Only one of the workers that share outputs has `runs`."""

    def __init__(
        self, file: ReportFile, runs: TensorBoardRuns | None, connection: CoordinatorConnection
    ) -> None:
        self._file = file
        self._runs = runs
        self._connection = connection
        self._names: set[str] = set()
        self._warnings: set[str] = set()
        self._allowance, self._allowed_at = float(BURST_VALUES), time.monotonic()
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._run, name="reports", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Sends what the ended command has left unread."""
        self._ended.set()
        self._thread.join()

    def _run(self) -> None:
        scan_at, last = time.monotonic() + _SCAN_EVERY_S, False
        while not last:
            last = self._ended.wait(_READ_EVERY_S)
            self._send(self._file.read(self._warn))
            if self._runs and ((began := time.monotonic()) >= scan_at or last):
                self._send(self._runs.read(self._warn, _LONGEST_SCAN_S))
                scan_at = began + max(_SCAN_EVERY_S, (time.monotonic() - began) / _SCAN_SHARE)

    def _send(self, reports: Iterable[ScriptReport]) -> None:
        batch, size = [], 0
        for report in self._thinned(map(self._with_allowed_names, reports)):
            batch.append(report)
            if (size := size + len(report.values) + 1) >= _BATCH_VALUES:
                self._connection.send(Reported(batch))
                batch, size = [], 0
        if batch:
            self._connection.send(Reported(batch))

    def _thinned(self, reports: Iterable[ScriptReport]) -> Iterable[ScriptReport]:
        """Once the allowance is spent, only each name's last value in a reading gets through."""
        now = time.monotonic()
        self._allowance = min(BURST_VALUES, self._allowance + (now - self._allowed_at) * VALUES_PER_S)
        self._allowed_at = now
        latest: dict[str | None, ScriptReport] = {}
        for report in reports:
            if not latest and self._allowance >= (cost := len(report.values) or 1):
                self._allowance -= cost
                yield report
                continue
            self._warn(
                f"The script reports over {VALUES_PER_S:,} values a second, so its curves are thinned."
            )
            latest[None] = replace(report, values={})
            latest |= {name: replace(report, values={name: value}) for name, value in report.values.items()}
        yield from sorted(latest.values(), key=lambda report: report.step)

    def _with_allowed_names(self, report: ScriptReport) -> ScriptReport:
        if self._names >= report.values.keys():
            return report
        for name in [name for name in report.values if name not in self._names]:
            if not reporting.is_metric_name(name):
                self._warn(
                    f"A metric was left out: a name has 1 to {reporting.LONGEST_NAME} printable characters."
                )
            elif len(self._names) == reporting.MOST_NAMES:
                self._warn(
                    f"The script reports over {reporting.MOST_NAMES:,} metrics. The rest are left out."
                )
            else:
                self._names.add(name)
        return replace(
            report, values={name: one for name, one in report.values.items() if name in self._names}
        )

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            self._connection.warn(message)
