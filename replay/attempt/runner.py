"""One run of the recorded command, from one start, with what it showed."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from ranktrace._analyzer.trace.opening import open_run
from ranktrace._analyzer.trace.run import Run
from ranktrace._replay.attempt.agent_config import orders_for
from ranktrace._replay.attempt.debugger_relay import debugger_relayed
from ranktrace._replay.attempt.process import Ending, Manner, run_again
from ranktrace._replay.mailbox import CAPSULE, READS, Mailbox, Orders, Watch
from ranktrace._replay.planning.leftovers import Hiding
from ranktrace._replay.planning.plan import ReplayPlan
from ranktrace._replay.planning.redacted import notes_on_missing_parts
from ranktrace._replay.planning.single_rank import keeping_collectives, post_feed, with_snapshot
from ranktrace._replay.planning.starts import Start
from ranktrace._replay.verify import Match, Verdict, judge, resumption
from ranktrace._tracer.format import run_folder as layout
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.settings import COLLECTIVES, parse_settings
from ranktrace._tracer.format.vocabulary import Kind
from ranktrace._tracer.launch.supervisor.command import short_name
from ranktrace._tracer.launch.supervisor.launch_folder import free_bytes


class Progress(Protocol):
    def begin(self, plan: ReplayPlan, start: Start, purpose: str) -> None: ...

    def reach(self, step: int) -> None: ...

    def hide(self) -> None: ...


@dataclass(frozen=True)
class Attempt:
    plan: ReplayPlan
    start: Start
    watch: Watch
    ending: Ending
    trace: Run | None
    mailbox: Mailbox

    @cached_property
    def verdict(self) -> Verdict:
        return judge(self.plan, self.start, self.trace)

    @property
    def is_exact(self) -> bool:
        return self.verdict.match == Match.EXACT

    @property
    def reached_snapshot(self) -> bool:
        return self.trace is not None and all(map(resumption, self.trace.ranks.values()))

    @property
    def died_untrained(self) -> bool:
        ranks = self.trace.ranks.values() if self.trace else ()
        has_trained = any(rank.of_kind(Kind.FORWARD) or rank.updates for rank in ranks)
        return not has_trained and not self.is_exact

    @cached_property
    def reports(self) -> dict[int, dict[str, Any]]:
        """What each rank's agent saw in the step."""
        reports = {rank: self.mailbox.read("report", rank) for rank in self.plan.last_calls}
        for number, rank in self.trace.ranks.items() if self.trace else ():
            _choose_frames(reports.get(number), rank.file)
        return {rank: report for rank, report in reports.items() if report}

    def files_read(self) -> list[str]:
        listing = self.mailbox.folder / READS
        names = listing.read_bytes().split(b"\0") if listing.exists() else []
        return list(dict.fromkeys(name.decode(errors="surrogateescape") for name in names if name))

    def require_trace(self) -> Run:
        if self.trace is None:
            said = next(filter(str.strip, reversed(self.ending.last_output)), "")
            cause = ": ".join(filter(None, [self.ending.shortfall, said.strip()]))
            sentences = [
                f"the replay recorded nothing, because {cause}",
                *notes_on_missing_parts(self.plan),
            ]
            raise TraceError(". ".join(each.removesuffix(".") for each in sentences))
        return self.trace


class Workshop:
    """Makes attempts, whose files last as long as `folder` does."""

    def __init__(self, folder: Path, progress: Progress) -> None:
        self.folder, self._progress = folder, progress
        self._numbers = itertools.count()
        self.attempts: list[Attempt] = []
        self._hidings: dict[Path, Hiding] = {}  # that each run has settled on

    def attempt(
        self,
        plan: ReplayPlan,
        start: Start,
        watch: Watch,
        purpose: str = "Replaying",
        *,
        amend: Callable[[int, Orders], Orders] = lambda _rank, orders: orders,
    ) -> Attempt:
        """Hides less of what the run left behind, if the script dies for lack of it."""

        def make(hiding: Hiding) -> Attempt:
            return self._make(plan, start, watch, purpose, amend, hiding)

        if not plan.options.protected:
            return make(Hiding([], ()))
        if start.is_alone:  # which has reasons of its own to die
            return make(self._hidings.get(plan.run.path) or next(plan.leftovers.hidings()))
        if settled := self._hidings.get(plan.run.path):
            return make(settled)
        tried = []
        for hiding in plan.leftovers.hidings():
            tried.append((hiding, make(hiding)))
            if not tried[-1][1].died_untrained:
                break
        self._hidings[plan.run.path], made = tried[0 if tried[-1][1].died_untrained else -1]
        return made

    def _make(
        self,
        plan: ReplayPlan,
        start: Start,
        watch: Watch,
        purpose: str,
        amend: Callable[[int, Orders], Orders],
        hiding: Hiding,
    ) -> Attempt:
        folder = self.folder / f"attempt{next(self._numbers)}"
        mailbox, output = Mailbox(folder / "mail"), folder / "run"
        mailbox.folder.mkdir(parents=True)
        # Under a small limit of the recording's, the replay's ops and tensors would be dropped.
        usual_limit = parse_settings(free_bytes=free_bytes(folder)).max_size
        max_size = max(plan.launch.settings.max_size, usual_limit)
        settings = replace(plan.launch.settings, snapshot_every=0, keep=[], max_size=max_size)
        if keeps := COLLECTIVES in watch.keep:
            settings = keeping_collectives(plan, settings)
        if start.is_alone:
            post_feed(plan, start, mailbox)
        for number in plan.last_calls if start.is_alone else plan.run.ranks:
            rank = plan.run.ranks[number]
            wanted = watch if number in plan.last_calls else replace(watch, ops=False, keep=[])
            orders = orders_for(plan, start, rank, wanted)
            orders = with_snapshot(orders, plan, rank) if keeps else orders
            mailbox.send_orders(number, amend(number, orders))
        if watch.taped_rank is not None:
            facts = {"step": plan.step, "rank": watch.taped_rank, "run": plan.run.path.name}
            facts |= {"command": short_name(plan.launch.command), "cwd": plan.launch.cwd}
            mailbox.post(CAPSULE, watch.taped_rank, facts)
        self._progress.begin(plan, start, purpose)
        with debugger_relayed(mailbox, watch.debugged_rank, self._progress.hide):
            is_debugged = watch.debugged_rank is not None
            manner = Manner(settings, hiding.paths, start.is_alone, is_debugged, watch.inputs)
            ending = run_again(plan, output, mailbox, self._progress.reach, manner)
        # Without a snapshot, either that did not matter or it is named as the cause.
        lost = plan.leftovers.notes_on_lost() if start.snapshots else []
        ending = replace(ending, caveats=(*ending.caveats, *hiding.notes, *lost))
        trace = _first_attempt(output)
        self.attempts.append(Attempt(plan, start, watch, ending, trace, mailbox))
        return self.attempts[-1]


def _first_attempt(output: Path) -> Run | None:
    """Its number is that of the recorded one, if the launcher counts restarts."""
    places = layout.places(output, ()) if layout.is_run(output) else []
    attempts = [place.attempt for place in places if place.rank is not None]
    return open_run(output, min(attempts)) if attempts else None


def _choose_frames(report: Any, file: TraceFile) -> None:
    """As in a trace, an op has an installed package's line only if that runs the loop."""
    if isinstance(report, dict):
        if "stack" in report:
            report["stack"] = file.shown_stack(report["stack"])
        report = list(report.values())
    if isinstance(report, list):
        for item in report:
            _choose_frames(item, file)
