"""`trace record --stop-on`: checks a run while it is recorded, and says when to end the job."""

import threading
from pathlib import Path

from rich.text import Text

from ranktrace._analyzer.check.config import CheckConfig
from ranktrace._analyzer.check.finding import Finding, Severity
from ranktrace._analyzer.check.follow import LiveChecker
from ranktrace._analyzer.report.text import terminal
from ranktrace._analyzer.report.text.findings import finding_lines
from ranktrace._analyzer.trace.opening import open_run

# With these findings the job is ending by itself, and its launcher may mean to restart it.
_RULES_OF_ENDING_JOBS = ("rank-crashed", "rank-died")
_POLL_SECONDS = 0.2


class StopOnWatcher:
    """Sets `should_stop` at the first finding that is as grave as `threshold`, and prints it.

    It checks on a thread of its own, since the main thread must go on forwarding signals.
    """

    def __init__(self, run: Path, config: CheckConfig, threshold: str) -> None:
        self.should_stop = False
        self._checker = LiveChecker(lambda: open_run(run), config)
        gravest_first = list(Severity)
        self._severities = gravest_first[: gravest_first.index(Severity(threshold)) + 1]
        self._closed = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def close(self) -> None:
        """Stop checking, once the job has ended."""
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            latest = self._checker.check_if_due()
            if not latest:
                continue
            reasons = [finding for finding in latest.new_findings if self._stops_the_job(finding)]
            if reasons and not self._closed.is_set():
                title = Text("trace: stopping the job, as --stop-on asks:")
                terminal.write([title, *finding_lines(latest.run, reasons[0])], to_stderr=True)
                self.should_stop = True
                return

    def _stops_the_job(self, finding: Finding) -> bool:
        return finding.severity in self._severities and finding.rule not in _RULES_OF_ENDING_JOBS
