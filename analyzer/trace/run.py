"""A recorded run: the ranks of one attempt, how it ended, and the source that it ran."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import StrEnum
from importlib.util import decode_source
from pathlib import Path, PurePosixPath
from typing import Any

from ranktrace._analyzer.trace.attempts import AttemptContext
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.words import counted, span_of_ranks
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.launch import Launch
from ranktrace._tracer.format.reading.reader import Location
from ranktrace._tracer.format.vocabulary import Kind, Note

DEFAULT_HANG_SECONDS = 600.0
_LARGEST_SOURCE = 16 << 20
# How gloo, NCCL and the store say that a peer is gone or late.
_LOST_PEER = re.compile(
    r"Connection (closed|reset)|Broken pipe|Timed out waiting|Socket Timeout|gloo/transport"
    r"|NCCL (error|communicator)|ncclRemoteError|Watchdog caught|monitoredBarrier",
    re.IGNORECASE,
)


class RunStatus(StrEnum):
    COMPLETE = "complete"
    RUNNING = "running"
    CRASHED = "crashed"
    KILLED = "killed"


class Run:
    def __init__(
        self,
        path: Path,
        ranks: Mapping[int, Rank],
        attempt: int = 0,
        attempts: Sequence[int] = (0,),
        unreadable: Sequence[str] = (),
        strangers: Sequence[str] = (),
        attempt_context: AttemptContext | None = None,
    ) -> None:
        self.path = path
        self.ranks = dict(sorted(ranks.items()))
        self.attempt, self.attempts = attempt, list(attempts)
        self.attempt_context = attempt_context or AttemptContext()
        self.was_chosen = False  # by its number; otherwise it stands for all attempts
        self.hang_after = DEFAULT_HANG_SECONDS  # for how long a silent rank may be at work
        self._unreadable, self._strangers = list(unreadable), list(strangers)

    @property
    def step_count(self) -> int:
        """Also the number of the tail."""
        return max(rank.step_count for rank in self.ranks.values())

    @property
    def launches(self) -> list[Launch]:
        """One for each node."""
        return list({r.launch.id: r.launch for r in self.ranks.values() if r.launch}.values())

    @property
    def ending_launches(self) -> list[Launch]:
        """Those whose exit status and interruption are about this attempt."""
        return [
            each for each in self.launches if each.id not in self.attempt_context.other_launches
        ]

    @property
    def replay_note(self) -> dict[str, Any] | None:
        """If it is a replay's own trace, which was stopped on purpose."""
        notes = (rank.file.note(Note.REPLAY) for rank in self.ranks.values())
        return next(filter(None, notes), None)

    @property
    def left_out(self) -> list[str]:
        """By `trace pack`: `tensors`, `source` or both."""
        return self._packed("left_out")

    @property
    def missing_ranks(self) -> list[int]:
        if self.attempt_context.is_helper:  # it may have inherited a rank's variables
            return []
        world_size = max(rank.world_size for rank in self.ranks.values())
        return [number for number in range(world_size) if number not in self.ranks]

    @property
    def first_exception(self) -> tuple[Rank, Event] | None:
        """Its peers then fail too, when their connections close."""
        failed = [(rank, rank.exception) for rank in self.ranks.values() if rank.exception]
        return min(failed, key=lambda pair: (is_lost_peer(pair[1]), pair[1].start_ns), default=None)

    @property
    def status(self) -> RunStatus:
        ranks = self.ranks.values()
        if any(rank.is_running for rank in ranks):
            return RunStatus.RUNNING
        interrupted = any(launch.interrupted for launch in self.ending_launches)
        statuses = [launch.exit_status for launch in self.ending_launches]
        was_scaled_up = self.attempt_context.was_scaled_up
        if failure := self.first_exception:
            stopped = interrupted or failure[1].subject == "KeyboardInterrupt"
            # The nodes stop their ranks one by one, and the last ranks lose their peers.
            stopped = stopped or (was_scaled_up and is_lost_peer(failure[1]))
            return RunStatus.KILLED if stopped else RunStatus.CRASHED
        # gloo may abort after a script has ended, which is no crash.
        if all(rank.ended_well for rank in ranks):
            return RunStatus.COMPLETE
        failed = any(rank.exit and not rank.ended_well for rank in ranks)
        if self.attempt_context.has_failed and not interrupted and not was_scaled_up:
            return RunStatus.CRASHED
        if statuses and statuses == [0] * len(self.launches):
            return RunStatus.COMPLETE
        if interrupted:
            return RunStatus.KILLED
        return RunStatus.CRASHED if failed or any(map(_is_failure, statuses)) else RunStatus.KILLED

    @property
    def warnings(self) -> list[str]:
        """What is missing from the trace, and so from every answer about it."""
        return list(self._warnings())

    @property
    def damage(self) -> list[str]:
        """The warnings about files that cannot be read to their ends."""
        return [*self._unreadable, *self._packed("damage")] + [
            f"rank {rank.number} is cut short: {rank.file.tables.damage}"
            for rank in self.ranks.values()
            if rank.file.tables.damage
        ]

    def add_damage(self, causes: Iterable[str]) -> None:
        """Of files that belong to no attempt that can be read."""
        self._unreadable = list(dict.fromkeys([*self._unreadable, *causes]))

    def rank(self, number: int) -> Rank:
        if number not in self.ranks:
            if cause := next((c for c in self._unreadable if f"rank{number}." in c), None):
                raise TraceError(cause)
            raise TraceError(
                f"{self.path} has no rank {number}; it has {span_of_ranks(self.ranks)}"
            )
        return self.ranks[number]

    def require_step(self, number: int) -> None:
        count = self.step_count
        if not 0 <= number <= count:
            steps = {0: "no finished step", 1: "step 0"}.get(count, f"steps 0-{count - 1}")
            raise TraceError(
                f"{self.path} has no step {number}; it has {steps}, and a tail numbered {count}"
            )

    @property
    def was_recorded_from_python(self) -> bool:
        """By `ranktrace.record()`. Such a run cannot be replayed."""
        return bool(self.launches) and not self.launches[0].entropy

    def source(self, file: str) -> dict[str, Any] | None:
        """The `text` and `sha256` of a file as it ran. A pack may have emptied the text."""
        keys = (Note.SOURCE + file, Note.LIBRARY + file)
        notes = (rank.file.note(key) for key in keys for rank in self.ranks.values())
        return next(filter(None, notes), None)

    def source_lines(self, file: str) -> list[str]:
        source = self.source(file)
        return source["text"].removesuffix("\n").split("\n") if source and source["text"] else []

    def current_lines(self, file: str) -> list[str]:
        """Of a recorded source file as it is now; none if it is not on this machine."""
        try:
            path = Path(file)
            is_source = file.endswith(".py") and self.source(file) and path.is_file()
            if not is_source or path.stat().st_size > _LARGEST_SOURCE:
                return []
            return decode_source(path.read_bytes()).split("\n")
        except (OSError, SyntaxError, ValueError):
            return []

    def source_line(self, location: Location) -> str:
        lines = self.source_lines(location.file)
        return lines[location.line - 1].strip() if 0 < location.line <= len(lines) else ""

    def short_path(self, file: str) -> str:
        """Relative to where the command was typed, if it lies below."""
        for launch in self.launches:
            if PurePosixPath(file).is_relative_to(launch.cwd):
                return str(PurePosixPath(file).relative_to(launch.cwd))
        return file

    def _packed(self, key: str) -> list[str]:
        notes = (rank.file.note(Note.PACKED) or {} for rank in self.ranks.values())
        return list(dict.fromkeys(each for note in notes for each in note.get(key, ())))

    def _warnings(self) -> Iterator[str]:
        yield from self.damage
        yield from self._packed("warnings")
        if self.missing_ranks:
            yield f"there is no trace of {span_of_ranks(self.missing_ranks)}"
        yield from self._strangers
        for rank in self.ranks.values():
            yield from sorted(rank.damaged_tensors)
            if cause := rank.why_recording_stopped:
                yield f"rank {rank.number} was recorded only up to step {rank.step_count}: {cause}"
            if gaps := rank.of_kind(Kind.GAP):
                yield (
                    f"rank {rank.number} has {counted(len(gaps), 'gap')} in its trace, the first "
                    f"in step {gaps[0].step}: {gaps[0].details['cause']}"
                )


def require_undamaged(*runs: Run) -> None:
    """Before saying that all is well."""
    if damaged := next((run for run in runs if run.damage), None):
        raise TraceError(f"{damaged.path} is damaged, so this answer covers only a part of it")


def is_lost_peer(exception: Event) -> bool:
    return bool(_LOST_PEER.search(exception.details["message"]))


def _is_failure(exit_status: int | None) -> bool:
    """An error status, or the signal of a fault: SIGILL, SIGABRT, SIGBUS, SIGFPE or SIGSEGV."""
    return exit_status is not None and (0 < exit_status < 128 or -exit_status in (4, 6, 7, 8, 11))
