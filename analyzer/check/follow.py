"""Checks a run again and again while it is being recorded."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ranktrace._analyzer.check.config import CheckConfig
from ranktrace._analyzer.check.engine import CheckResult, check
from ranktrace._analyzer.check.finding import Finding
from ranktrace._analyzer.trace.opening import with_other_attempts
from ranktrace._analyzer.trace.run import Run, RunStatus
from ranktrace._analyzer.workers.executor import Executor
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.reading.reader import TraceFile

_SHORTEST_PAUSE_SECONDS = 1.0


class LiveCheck(NamedTuple):
    run: Run
    verdict: CheckResult
    new_findings: list[Finding]  # those that no earlier look had, or had with this severity
    others: Sequence["LiveCheck"] = ()  # at the run's other attempts


class LiveChecker:
    def __init__(
        self,
        reopen: Callable[[], Run],
        config: CheckConfig,
        against: Sequence[Run] = (),
        executor: Executor | None = None,
        *,
        all_attempts: bool = False,
    ) -> None:
        self._reopen, self._config, self._against = reopen, config, against
        self._executor, self._all_attempts = executor, all_attempts
        self._last: list[LiveCheck] = []
        self._seen: set[object] = set()
        self._due = 0.0

    def look(self) -> LiveCheck | None:
        """None if it is too soon, or if the run's files are being created or compacted."""
        began = time.monotonic()
        if began < self._due:
            return None
        try:
            return self._look()
        except (TraceError, OSError):
            return None
        finally:
            # A long run takes long to check, and the job needs the processors more.
            self._due = time.monotonic() + max(_SHORTEST_PAUSE_SECONDS, time.monotonic() - began)

    def follow(self, is_recording: Callable[[], bool]) -> Iterator[LiveCheck]:
        """The last look is at the finished run, and its errors are not hidden."""
        while is_recording():
            if look := self.look():
                yield look
            time.sleep(0.2)
        yield self._look()

    def _look(self) -> LiveCheck:
        run = self._reopen()
        checked = [(run, check(run, self._config, self._against, self._executor))]
        if self._all_attempts:
            for other in with_other_attempts(run, [look.run for look in self._last])[1:]:
                other.hang_after = run.hang_after
                checked.append((other, self._verdict_on(other)))
        self._last = [
            LiveCheck(each, verdict, self._news(each, verdict)) for each, verdict in checked
        ]
        return self._last[0]._replace(others=self._last[1:])

    def _verdict_on(self, other: Run) -> CheckResult:
        """An attempt that has ended is checked once, and not at every look."""
        for look in self._last[1:]:
            is_same = _files(look.run) == _files(other) and look.run.status == other.status
            if is_same and other.status != RunStatus.RUNNING:
                return look.verdict
        return check(other, self._config, (), self._executor)

    def _news(self, run: Run, verdict: CheckResult) -> list[Finding]:
        keys = [(run.attempt, f.rule, f.severity, tuple(f.sites[:1])) for f in verdict.findings]
        new_findings = [
            f for f, key in zip(verdict.findings, keys, strict=True) if key not in self._seen
        ]
        self._seen.update(keys)
        return new_findings


def _files(run: Run) -> list[TraceFile]:
    return [rank.file for rank in run.ranks.values()]
