"""`trace record --stop-on`: notices when a finding shows that the job is doomed."""

import threading
from pathlib import Path

from rich.text import Text

from ranktrace._analyzer.check.config import CheckConfig
from ranktrace._analyzer.check.finding import Finding, Severity
from ranktrace._analyzer.check.follow import LiveChecker
from ranktrace._analyzer.report.text import terminal
from ranktrace._analyzer.report.text.findings import finding_lines
from ranktrace._analyzer.trace.opening import open_run

# The job is ending by itself, and its launcher may mean to restart it.
_ALREADY_ENDING = ("rank-crashed", "rank-died")


class StopOnWatcher:
    """Checks on a thread, since the main one must go on with the heartbeat."""

    def __init__(self, run: Path, config: CheckConfig, threshold: str) -> None:
        self._follower = LiveChecker(lambda: open_run(run), config)
        self._severities = list(Severity)[: list(Severity).index(Severity(threshold)) + 1]
        self._ended = threading.Event()
        self.is_doomed = False
        threading.Thread(target=self._watch, daemon=True).start()

    def close(self) -> None:
        self._ended.set()

    def _watch(self) -> None:
        while not self._ended.wait(0.2):
            look = self._follower.look()
            reasons = list(filter(self._is_grave, look.new_findings)) if look else []
            if look and reasons and not self._ended.is_set():
                heading = Text("trace: stopping the job, as --stop-on asks:")
                terminal.write([heading, *finding_lines(look.run, reasons[0])], to_stderr=True)
                self.is_doomed = True
                return

    def _is_grave(self, finding: Finding) -> bool:
        return finding.severity in self._severities and finding.rule not in _ALREADY_ENDING
