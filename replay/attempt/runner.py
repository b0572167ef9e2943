"""Makes attempts. An attempt is one run of the recorded command, from one start."""

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import msgspec

from ranktrace._analyzer.trace.opening import open_run
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._replay.attempt.agent_config import make_agent_config
from ranktrace._replay.attempt.debugger_relay import debugger_relay
from ranktrace._replay.attempt.process import CommandOptions, CommandOutcome, run_command
from ranktrace._replay.attempt.progress import ReplayProgress
from ranktrace._replay.capsule.index import CapsuleOrigin
from ranktrace._replay.exactness import Verification, restore_event, verify
from ranktrace._replay.mailbox import (
    AgentConfig,
    AgentReport,
    Mailbox,
    MailTopic,
    ShortcutFailure,
    WatchOptions,
)
from ranktrace._replay.planning.leftovers import HiddenFiles
from ranktrace._replay.planning.plan import ReplayPlan
from ranktrace._replay.planning.redacted import notes_on_missing_parts
from ranktrace._replay.planning.single_rank import (
    settings_to_keep_collectives,
    single_rank_config,
    with_snapshot_for_collectives,
)
from ranktrace._replay.planning.starts import ReplayStart
from ranktrace._replay.planning.weights_before_nan import weights_before_nan
from ranktrace._replay.result import ReplayMatch
from ranktrace._replay.watchers.records import ObservedOp
from ranktrace._tracer.format import run_folder
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.filesystem.permissions import OWNER
from ranktrace._tracer.format.settings import COLLECTIVES, RecordingSettings, parse_settings
from ranktrace._tracer.format.vocabulary import Kind
from ranktrace._tracer.launch.supervisor.command import short_name
from ranktrace._tracer.launch.supervisor.output_folder import free_bytes

_Op = TypeVar("_Op", bound=ObservedOp)
# Changes the configuration of the agent of the given rank.
AmendConfig = Callable[[int, AgentConfig], AgentConfig]


@dataclass(frozen=True)
class ReplayAttempt:
    """A finished attempt: how it was made, its trace, and its agents' reports."""

    plan: ReplayPlan
    start: ReplayStart
    watch: WatchOptions
    outcome: CommandOutcome
    trace: Run | None  # None if no rank recorded anything
    mailbox: Mailbox

    @cached_property
    def verification(self) -> Verification:
        """The comparison of the attempt's trace with the recording."""
        return verify(self.plan, self.start, self.trace)

    @property
    def is_exact(self) -> bool:
        return self.verification.match == ReplayMatch.EXACT

    @property
    def replayed_ranks(self) -> Mapping[int, Rank]:
        """The ranks of the attempt's own trace."""
        return self.trace.ranks if self.trace else {}

    @property
    def reached_snapshot(self) -> bool:
        """Whether every rank got as far as restoring its snapshot."""
        return self.trace is not None and all(map(restore_event, self.trace.ranks.values()))

    @cached_property
    def shortcut_failure(self) -> ShortcutFailure | None:
        """What the first rank to say so has said about not getting to its snapshot."""
        for number in self.plan.run.ranks:
            message = self.mailbox.read(MailTopic.REPORT, number)
            if message and message["shortcut_failure"]:
                return ShortcutFailure(**message["shortcut_failure"])
        return None

    @property
    def died_before_training(self) -> bool:
        """Whether the script failed before any forward pass or update, as for a missing file."""
        if self.shortcut_failure and self.shortcut_failure.is_snapshot_at_fault:
            return False
        ranks = self.replayed_ranks.values()
        has_trained = any(rank.of_kind(Kind.FORWARD) or rank.updates for rank in ranks)
        return not has_trained and not self.is_exact

    @property
    def scratch_folder(self) -> Path:
        """The folder of the `AttemptRunner`, which holds the files of all its attempts."""
        return self.mailbox.folder.parents[1]

    @cached_property
    def reports(self) -> dict[int, AgentReport]:
        """The report of each verified rank that sent one."""
        reports = {}
        for number in self.plan.last_calls:
            if message := self.mailbox.read(MailTopic.REPORT, number):
                reports[number] = msgspec.convert(message, AgentReport)
                if number in self.replayed_ranks:
                    _choose_shown_frames(reports[number], self.replayed_ranks[number])
        return reports

    def report_of(self, rank: int) -> AgentReport:
        """Return a rank's report, or an empty one if it sent none."""
        return self.reports.get(rank) or AgentReport()

    def files_read(self) -> list[str]:
        """Return the paths that the script opened for reading."""
        if not self.mailbox.files_read.exists():
            return []
        names = self.mailbox.files_read.read_bytes().split(b"\0")
        return list(dict.fromkeys(name.decode(errors="surrogateescape") for name in names if name))

    def describe_failure(self) -> str:
        """Return why the attempt fell short, with the last line that the command printed."""
        reasons = [self.outcome.shortfall] if self.outcome.shortfall else []
        printed = [line.strip() for line in self.outcome.last_output if line.strip()]
        return ": ".join(reasons + printed[-1:])

    def require_trace(self) -> Run:
        """Return the attempt's trace, or raise TraceError with the reason why there is none."""
        if self.trace is not None:
            return self.trace
        sentences = [f"the replay recorded nothing, because {self.describe_failure()}"]
        sentences += notes_on_missing_parts(self.plan)
        raise TraceError(". ".join(each.removesuffix(".") for each in sentences))


class AttemptRunner:
    """Makes attempts. Their files are in `folder`, so they can be used only while that exists."""

    def __init__(self, folder: Path, progress: ReplayProgress) -> None:
        self.folder = folder
        self.seconds = 0.0  # of all attempts so far
        self.dead_ends: list[ReplayAttempt] = []  # the attempts that never got to their snapshot
        self._progress = progress
        self._numbers = itertools.count()
        self._hidden_by_run: dict[Path, HiddenFiles] = {}  # what has proved to work

    def attempt(
        self,
        plan: ReplayPlan,
        start: ReplayStart,
        watch: WatchOptions,
        purpose: str = "Replaying",
        *,
        amend: AmendConfig = lambda _rank, config: config,
    ) -> ReplayAttempt:
        """Run the command. `purpose` is shown in the progress bar.

        The run's leftover files are hidden. If the script dies for lack of them, it runs again with
        fewer hidden.
        """
        run_hiding = functools.partial(self._run_once, plan, start, watch, purpose, amend)
        if not plan.options.protected:
            return run_hiding(HiddenFiles())
        if plan.run.path in self._hidden_by_run:
            return run_hiding(self._hidden_by_run[plan.run.path])
        everything, *fewer = plan.leftovers.hiding_choices()
        first = run_hiding(everything)
        if start.is_alone:  # a single rank has other reasons to die, so its death proves nothing
            return first
        self._hidden_by_run[plan.run.path] = everything
        if first.died_before_training:
            for hidden in fewer:
                attempt = run_hiding(hidden)
                if not attempt.died_before_training:
                    self._hidden_by_run[plan.run.path] = hidden
                    return attempt
        return first

    def _run_once(
        self,
        plan: ReplayPlan,
        start: ReplayStart,
        watch: WatchOptions,
        purpose: str,
        amend: AmendConfig,
        hidden: HiddenFiles,
    ) -> ReplayAttempt:
        folder = self.folder / f"attempt{next(self._numbers)}"
        output = folder / "run"
        mailbox = Mailbox(folder / "mail")
        mailbox.folder.mkdir(parents=True)
        _instruct_agents(mailbox, plan, start, watch, amend)
        options = CommandOptions(
            settings=_recorder_settings(plan, watch, folder),
            hidden=hidden.paths,
            originals=_alias_checkpoint_files(mailbox, start),
            is_alone=start.is_alone,
            is_debugged=watch.debugged_rank is not None,
            lists_inputs=watch.inputs,
            runs_experiments=bool(watch.experiments),
        )
        self._progress.begin(plan, start, purpose)
        with debugger_relay(mailbox, watch.debugged_rank, on_stop=self._progress.hide):
            outcome = run_command(plan, output, mailbox, self._progress.reach, options)
        self.seconds += outcome.seconds
        caveats = [*outcome.caveats, *hidden.notes]
        # Without a snapshot, a lost input either did not matter or is named as the cause.
        if start.snapshots:
            caveats += plan.leftovers.notes_on_lost()
        outcome = replace(outcome, caveats=caveats)
        attempt = ReplayAttempt(plan, start, watch, outcome, _open_trace(output), mailbox)
        if attempt.shortcut_failure and not start.is_alone and not attempt.died_before_training:
            self.dead_ends.append(attempt)
        return attempt


def _instruct_agents(
    mailbox: Mailbox, plan: ReplayPlan, start: ReplayStart, watch: WatchOptions, amend: AmendConfig
) -> None:
    if start.is_alone:
        mailbox.post(MailTopic.SINGLE_RANK, 0, single_rank_config(plan, start))
    started_ranks = plan.last_calls if start.is_alone else plan.run.ranks
    for number in started_ranks:
        rank = plan.run.ranks[number]
        rank_watch = watch if number in plan.last_calls else replace(watch, ops=False, keep=[])
        config = make_agent_config(plan, start, rank, rank_watch)
        if COLLECTIVES in watch.keep:
            config = with_snapshot_for_collectives(config, plan, rank)
        config = amend(number, config)
        mailbox.post(MailTopic.CONFIG, number, config)
        if weights := weights_before_nan(rank, plan.step if config.begin else start.step):
            mailbox.post(MailTopic.WEIGHTS, number, weights)
    if watch.taped_rank is not None:
        origin = CapsuleOrigin(
            step=plan.step,
            rank=watch.taped_rank,
            run=plan.run.path.name,
            command=short_name(plan.launch.command),
            cwd=plan.launch.cwd,
        )
        mailbox.post(MailTopic.CAPSULE, watch.taped_rank, origin)


def _alias_checkpoint_files(mailbox: Mailbox, start: ReplayStart) -> dict[str, str]:
    """Return the files of the start's checkpoint by their aliases, which the sandbox fills."""
    originals = {}
    for file in start.checkpoint_files:
        alias = mailbox.checkpoint_alias(file)
        originals[str(alias)] = file
        alias.touch(OWNER)
    return originals


def _recorder_settings(plan: ReplayPlan, watch: WatchOptions, folder: Path) -> RecordingSettings:
    # Under a small size limit of the recording's, the replay's ops and tensors would be dropped.
    usual_limit = parse_settings(free_bytes=free_bytes(folder)).max_size
    max_size = max(plan.launch.settings.max_size, usual_limit)
    settings = replace(plan.launch.settings, snapshot_every=0, keep=[], max_size=max_size)
    if COLLECTIVES in watch.keep:
        return settings_to_keep_collectives(plan, settings)
    return settings


def _open_trace(output: Path) -> Run | None:
    """Open the first attempt in a run. It need not be number 0, if the launcher counts restarts."""
    places = run_folder.places(output, ()) if run_folder.is_run(output) else []
    attempts = [place.attempt for place in places if place.rank is not None]
    return open_run(output, min(attempts)) if attempts else None


def _choose_shown_frames(report: AgentReport, rank: Rank) -> None:
    """As in a trace, keep an installed package's frame only if that package runs the loop."""

    def shown(op: _Op) -> _Op:
        return replace(op, stack=rank.file.shown_stack(op.stack))

    report.origins = {role: shown(origin) for role, origin in report.origins.items()}
    report.touches = [shown(access) for access in report.touches]
    if report.unfinished:
        report.unfinished = shown(report.unfinished)
