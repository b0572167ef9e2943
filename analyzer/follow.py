"""Checks a run again and again while it is being recorded."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tracer.format.errors import TraceError

from .check import Verdict, check
from .config import Config
from .executor import Executor
from .finding import Finding
from .run import Run

_SHORTEST_PAUSE_SECONDS = 1.0


class Look(NamedTuple):
    run: Run
    verdict: Verdict
    news: list[Finding]  # those that no earlier look had, or had with this severity


class Follower:
    def __init__(
        self,
        reopen: Callable[[], Run],
        config: Config,
        against: Sequence[Run] = (),
        executor: Executor | None = None,
    ) -> None:
        self._reopen, self._config, self._against = reopen, config, against
        self._executor = executor
        self._seen: set[object] = set()
        self._due = 0.0

    def look(self) -> Look | None:
        """None if it is too soon, or if the run's files are being created or compacted."""
        began = time.monotonic()
        if began < self._due:
            return None
        try:
            run = self._reopen()
            verdict = check(run, self._config, self._against, self._executor)
        except (TraceError, OSError):
            return None
        finally:
            # A long run takes long to check, and the job needs the processors more.
            self._due = time.monotonic() + max(_SHORTEST_PAUSE_SECONDS, time.monotonic() - began)
        return Look(run, verdict, self.news_in(verdict))

    def news_in(self, verdict: Verdict) -> list[Finding]:
        keys = [(f.rule, f.severity, tuple(f.sites[:1])) for f in verdict.findings]
        news = [f for f, key in zip(verdict.findings, keys, strict=True) if key not in self._seen]
        self._seen.update(keys)
        return news

    def follow(self, is_recording: Callable[[], bool]) -> Iterator[Look]:
        """The last look is at the finished run, and its errors are not hidden."""
        while is_recording():
            if look := self.look():
                yield look
            time.sleep(0.2)
        run = self._reopen()
        verdict = check(run, self._config, self._against, self._executor)
        yield Look(run, verdict, self.news_in(verdict))
