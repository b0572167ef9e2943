"""A recorded run: the ranks of one attempt, how it ended, what it lacks, and the source it ran."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import StrEnum
from importlib.util import decode_source
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from ranktrace._analyzer.trace.attempts import AttemptContext
from ranktrace._analyzer.trace.events import ExceptionEvent
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.words import counted, span_of_ranks
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.launch import Launch
from ranktrace._tracer.format.locations import Location
from ranktrace._tracer.format.vocabulary import Kind, Note

DEFAULT_HANG_SECONDS = 600.0
_LARGEST_SOURCE = 16 << 20  # bytes; a trace may name any file on this machine
_FIRST_SIGNAL_STATUS = 128  # a shell exits with this plus the signal that ended its command
# SIGILL, SIGABRT, SIGBUS, SIGFPE and SIGSEGV, by Linux's numbers, since a run may be read anywhere.
_FAULT_SIGNALS = (4, 6, 7, 8, 11)
# How gloo, NCCL and the store say that a peer is gone or late.
_LOST_PEER = re.compile(
    r"Connection (closed|reset)|Broken pipe|Timed out waiting|Socket Timeout|gloo/transport"
    r"|NCCL (error|communicator)|ncclRemoteError|Watchdog caught|monitoredBarrier",
    re.IGNORECASE,
)


class RunStatus(StrEnum):
    COMPLETE = "complete"
    RUNNING = "running"
    CRASHED = "crashed"  # by a fault of its own
    KILLED = "killed"  # from outside


class RankException(NamedTuple):
    """A rank, and the exception that ended it."""

    rank: Rank
    exception: ExceptionEvent


class Run:
    """The ranks that trained together in one attempt. `opening.open_run` makes it.

    `ranks`, `step_count` and `status` are public for users' own rules.
    """

    def __init__(
        self,
        path: Path,
        ranks: Mapping[int, Rank],
        attempt: int = 0,
        attempts: Sequence[int] = (0,),
        unreadable: Sequence[str] = (),
        mixed_run_warnings: Sequence[str] = (),
        attempt_context: AttemptContext | None = None,
    ) -> None:
        """`unreadable` says for each damaged file of the folder why it cannot be read."""
        self.path = path
        self.ranks = dict(sorted(ranks.items()))
        self.attempt = attempt
        self.attempts = list(attempts)  # the numbers of all attempts in the folder
        self.attempt_context = attempt_context or AttemptContext()
        self.was_chosen = False  # by its number; otherwise it stands for all attempts
        self.hang_after = DEFAULT_HANG_SECONDS  # for how long a silent rank may be at work
        self._added_sources: dict[str, dict[str, Any]] = {}
        self._unreadable = list(unreadable)
        self._mixed_run_warnings = list(mixed_run_warnings)
        self._recorded_ranks = frozenset(ranks)  # `with_ranks` may leave some of these out

    def with_ranks(self, ranks: Mapping[int, Rank]) -> "Run":
        """Return the same attempt with other ranks. Those left out do not count as missing."""
        run = Run(
            self.path,
            ranks,
            self.attempt,
            self.attempts,
            self._unreadable,
            self._mixed_run_warnings,
            self.attempt_context,
        )
        run._recorded_ranks = frozenset(self.ranks)
        return run

    # Ranks and steps

    @property
    def step_count(self) -> int:
        """The finished steps of the rank that got furthest. Also the number of the tail."""
        return max(rank.step_count for rank in self.ranks.values())

    def rank(self, number: int) -> Rank:
        """Return a rank that the user has named, or raise an error that says why there is none."""
        if number in self.ranks:
            return self.ranks[number]
        for cause in self._unreadable:
            if f"rank{number}." in cause:
                raise TraceError(cause)
        raise TraceError(f"{self.path} has no rank {number}; it has {span_of_ranks(self.ranks)}")

    def require_step(self, number: int) -> None:
        """Raise an error unless the user has named a step of the run, or its tail."""
        count = self.step_count
        if not 0 <= number <= count:
            steps = {0: "no finished step", 1: "step 0"}.get(count, f"steps 0-{count - 1}")
            raise TraceError(
                f"{self.path} has no step {number}; it has {steps}, and a tail numbered {count}"
            )

    # How it was recorded

    @property
    def launches(self) -> list[Launch]:
        """The `trace record` commands: one for each node."""
        by_id = {rank.launch.id: rank.launch for rank in self.ranks.values() if rank.launch}
        return list(by_id.values())

    @property
    def ending_launches(self) -> list[Launch]:
        """The launches whose exit status and interruption are about this attempt."""
        others = self.attempt_context.other_launches
        return [launch for launch in self.launches if launch.id not in others]

    @property
    def was_recorded_from_python(self) -> bool:
        """Whether `ranktrace.record()` made it. Such a run cannot be replayed."""
        return bool(self.launches) and not self.launches[0].entropy

    @property
    def replay_note(self) -> dict[str, Any] | None:
        """The note `replay`, if this is a replay's own trace, which was stopped on purpose."""
        return self._first_note(Note.REPLAY)

    # How it ended

    @property
    def first_exception(self) -> RankException | None:
        """The exception that began a crash. Its peers then fail too, when connections close."""
        failures = [
            RankException(rank, rank.exception) for rank in self.ranks.values() if rank.exception
        ]
        return min(failures, key=_cause_before_consequence, default=None)

    @property
    def status(self) -> RunStatus:
        if any(rank.is_running for rank in self.ranks.values()):
            return RunStatus.RUNNING
        if failure := self.first_exception:
            was_stopped = self._was_stopped_by(failure.exception)
            return RunStatus.KILLED if was_stopped else RunStatus.CRASHED
        # Whatever the exit status: gloo may abort after a script has ended, which is no crash.
        if all(rank.ended_well for rank in self.ranks.values()):
            return RunStatus.COMPLETE
        return self._status_without_an_exception()

    @property
    def _was_interrupted(self) -> bool:
        return any(launch.interrupted for launch in self.ending_launches)

    def _was_stopped_by(self, exception: ExceptionEvent) -> bool:
        """Return whether an exception only shows that the job was stopped from outside."""
        if self._was_interrupted or exception.subject == "KeyboardInterrupt":
            return True
        # The nodes stop their ranks one by one, and the last ranks lose their peers.
        return self.attempt_context.was_scaled_up and is_lost_peer(exception)

    def _status_without_an_exception(self) -> RunStatus:
        context = self.attempt_context
        if context.has_failed and not self._was_interrupted and not context.was_scaled_up:
            return RunStatus.CRASHED
        statuses = [launch.exit_status for launch in self.ending_launches]
        if statuses and statuses.count(0) == len(self.launches):
            return RunStatus.COMPLETE
        if self._was_interrupted:
            return RunStatus.KILLED
        a_rank_failed = any(rank.exit and not rank.ended_well for rank in self.ranks.values())
        if a_rank_failed or any(map(_is_failure, statuses)):
            return RunStatus.CRASHED
        return RunStatus.KILLED

    # What its trace lacks

    @property
    def missing_ranks(self) -> list[int]:
        """The ranks of the job that have no readable trace."""
        if self.attempt_context.is_helper:  # it may have inherited a rank's variables
            return []
        world_size = max(rank.world_size for rank in self.ranks.values())
        return [number for number in range(world_size) if number not in self._recorded_ranks]

    @property
    def left_out(self) -> list[str]:
        """What `trace pack` left out: any of `tensors`, `seeds` and `source`."""
        return self._from_packed_notes("left_out")

    @property
    def damage(self) -> list[str]:
        """The warnings about files that cannot be read to their ends."""
        damage = [*self._unreadable, *self._from_packed_notes("damage")]
        for rank in self.ranks.values():
            if rank.file.tables.damage:
                damage.append(f"rank {rank.number} is cut short: {rank.file.tables.damage}")
        return damage

    @property
    def warnings(self) -> list[str]:
        """All that is missing from the trace, and so from every answer about it."""
        warnings = [*self.damage, *self._from_packed_notes("warnings")]
        if self.missing_ranks:
            warnings.append(f"there is no trace of {span_of_ranks(self.missing_ranks)}")
        warnings += self._mixed_run_warnings
        for rank in self.ranks.values():
            warnings += _warnings_about(rank)
        if reduced := [rank for rank in self.ranks.values() if rank.reduced_stretches]:
            warnings.append(_describe_reduced_reading(reduced))
        return warnings

    def add_damage(self, causes: Iterable[str]) -> None:
        """Add the damage of files that belong to no attempt that can be read."""
        self._unreadable = list(dict.fromkeys([*self._unreadable, *causes]))

    def _from_packed_notes(self, key: str) -> list[str]:
        items = []
        for rank in self.ranks.values():
            items += (rank.file.note(Note.PACKED) or {}).get(key, ())
        return list(dict.fromkeys(items))

    # Its source

    def source(self, file: str) -> dict[str, Any] | None:
        """Return the `text` and `sha256` of a file as it ran. A pack may have emptied the text."""
        recorded = self._first_note(Note.SOURCE + file) or self._first_note(Note.LIBRARY + file)
        return self._added_sources.get(file) or recorded

    def add_sources(self, sources: Mapping[str, dict[str, Any]]) -> None:
        """Have findings quote these files as a replay ran them. The trace may not hold them."""
        self._added_sources.update(sources)

    def source_lines(self, file: str) -> list[str]:
        """Return the lines of a file as it ran, or none if the trace lacks them."""
        source = self.source(file)
        if not source or not source["text"]:
            return []
        text: str = source["text"]
        return text.removesuffix("\n").split("\n")

    def source_line(self, location: Location) -> str:
        """Return the code at a location without its indentation, or nothing if it is not stored."""
        lines = self.source_lines(location.file)
        return lines[location.line - 1].strip() if 0 < location.line <= len(lines) else ""

    def current_lines(self, file: str) -> list[str]:
        """Return the lines of a recorded source file as it is now, if it is on this machine."""
        try:
            path = Path(file)
            is_source = file.endswith(".py") and self.source(file) and path.is_file()
            if not is_source or path.stat().st_size > _LARGEST_SOURCE:
                return []
            return decode_source(path.read_bytes()).split("\n")
        except (OSError, SyntaxError, ValueError):
            return []

    def short_path(self, file: str) -> str:
        """Return a path relative to where the command was typed, if it lies below there."""
        for launch in self.launches:
            if PurePosixPath(file).is_relative_to(launch.cwd):
                return str(PurePosixPath(file).relative_to(launch.cwd))
        return file

    def _first_note(self, key: str) -> dict[str, Any] | None:
        for rank in self.ranks.values():
            note: dict[str, Any] | None = rank.file.note(key)
            if note:
                return note
        return None


def require_undamaged(*runs: Run) -> None:
    """Raise an error if any run is damaged. Call this before saying that all is well."""
    for run in runs:
        if run.damage:
            raise TraceError(f"{run.path} is damaged, so this answer covers only a part of it")


def is_lost_peer(exception: ExceptionEvent) -> bool:
    """Return whether an exception only says that another rank is gone or late."""
    return bool(_LOST_PEER.search(exception.details["message"]))


def is_error_status(exit_status: int | None) -> bool:
    """Return whether a command chose to exit with an error, and was not ended by a signal."""
    return exit_status is not None and 0 < exit_status < _FIRST_SIGNAL_STATUS


def _is_failure(exit_status: int | None) -> bool:
    if exit_status is None:
        return False
    return is_error_status(exit_status) or -exit_status in _FAULT_SIGNALS


def _cause_before_consequence(failure: RankException) -> tuple[bool, int]:
    return is_lost_peer(failure.exception), failure.exception.start_ns


def _describe_reduced_reading(ranks: Sequence[Rank]) -> str:
    first = ranks[0].reduced_stretches[0]
    return (
        f"from step {first.step} on, the weights, gradients, outputs and collectives of "
        f"{span_of_ranks([rank.number for rank in ranks])} were read in few steps, since "
        f"{first.details['cause']}"
    )


def _warnings_about(rank: Rank) -> Iterator[str]:
    yield from sorted(rank.damaged_tensors)
    if cause := rank.why_recording_stopped:
        yield f"rank {rank.number} was recorded only up to step {rank.step_count}: {cause}"
    if gaps := rank.of_kind(Kind.GAP):
        yield (
            f"rank {rank.number} has {counted(len(gaps), 'gap')} in its trace, the first "
            f"in step {gaps[0].step}: {gaps[0].details['cause']}"
        )
