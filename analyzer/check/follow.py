"""Checks a run repeatedly while it is recorded, for `check --follow` and `record --stop-on`."""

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

_MIN_PAUSE_SECONDS = 1.0  # between two checks
_POLL_SECONDS = 0.2  # between two tests of whether the job has ended


class LiveCheck(NamedTuple):
    """The result of one check of a run that may still be growing."""

    run: Run
    verdict: CheckResult
    new_findings: list[Finding]  # no earlier check had these, or not with this severity
    others: Sequence["LiveCheck"] = ()  # of the run's other attempts


class LiveChecker:
    """Checks a run each time that it is asked to, and remembers which findings it has given."""

    def __init__(
        self,
        reopen: Callable[[], Run],
        config: CheckConfig,
        against: Sequence[Run] = (),
        executor: Executor | None = None,
        *,
        all_attempts: bool = False,
    ) -> None:
        """`reopen` opens the run as it is at that moment."""
        self._reopen = reopen
        self._config = config
        self._against = against
        self._executor = executor
        self._all_attempts = all_attempts
        self._previous: list[LiveCheck] = []  # of each attempt, the default one first
        self._seen_findings: set[object] = set()
        self._next_due = 0.0

    def check_if_due(self) -> LiveCheck | None:
        """Check the run, unless it is too soon, or its files are being created or compacted."""
        began = time.monotonic()
        if began < self._next_due:
            return None
        try:
            return self._check_now()
        except (TraceError, OSError):
            return None
        finally:
            # Pause for as long as the check took, since the job needs the processors more.
            ended = time.monotonic()
            self._next_due = ended + max(_MIN_PAUSE_SECONDS, ended - began)

    def follow(self, is_recording: Callable[[], bool]) -> Iterator[LiveCheck]:
        """Yield checks until the job has ended, and then one of the finished run.

        Errors of that last check are raised, and not taken for files in flux.
        """
        while is_recording():
            if result := self.check_if_due():
                yield result
            time.sleep(_POLL_SECONDS)
        yield self._check_now()

    def _check_now(self) -> LiveCheck:
        run = self._reopen()
        checked = [(run, check(run, self._config, self._against, self._executor))]
        if self._all_attempts:
            known_runs = [previous.run for previous in self._previous]
            for other in with_other_attempts(run, known_runs)[1:]:
                other.hang_after = run.hang_after
                checked.append((other, self._check_other_attempt(other)))
        self._previous = [self._with_new_findings(each, result) for each, result in checked]
        return self._previous[0]._replace(others=self._previous[1:])

    def _check_other_attempt(self, attempt: Run) -> CheckResult:
        """Check an attempt, or return the previous result if it has ended and not changed since."""
        for previous in self._previous[1:]:
            # The status is asked for last, since that reads a rank which no worker has indexed.
            is_same = (
                _files(previous.run) == _files(attempt) and previous.run.status == attempt.status
            )
            if is_same and attempt.status != RunStatus.RUNNING:
                return previous.verdict
        return check(attempt, self._config, (), self._executor)

    def _with_new_findings(self, run: Run, result: CheckResult) -> LiveCheck:
        def identity(finding: Finding) -> object:
            # A finding's step, ranks and message may change as the run grows.
            return run.attempt, finding.rule, finding.severity, tuple(finding.sites[:1])

        new = [each for each in result.findings if identity(each) not in self._seen_findings]
        self._seen_findings.update(map(identity, new))
        return LiveCheck(run, result, new)


def _files(run: Run) -> list[TraceFile]:
    return [rank.file for rank in run.ranks.values()]
