"""A rank beside its counterpart in a good run: what every `-changed` rule is given.

It also finds the lines to show for a change. That takes some searching, since what changed is often
a call that the current run no longer makes.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

from ranktrace._analyzer.check.baseline.divergence import BaselineDivergence, DivergenceStage
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.run_pair import RunPair
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.sites import Site, site_of_first
from ranktrace._tracer.format.locations import Location, at_line
from ranktrace._tracer.format.vocabulary import Kind, Role

# The calls that every training step has, in their order. Other calls are located relative to them.
_MAIN_CALLS = (Kind.FORWARD, Kind.BACKWARD, Kind.OPTIMIZER_STEP)


@dataclass(frozen=True, eq=False)
class RankPair:
    """One rank of the current run and one of a good run. Both have training steps."""

    runs: RunPair
    current: MatchedRank
    good: MatchedRank

    @property
    def is_first(self) -> bool:
        """Whether this is the one pair in which rules check what concerns all ranks together."""
        first_current, _ = self.runs.counterparts[0]
        return self.current is first_current

    @property
    def all_ranks(self) -> tuple[int, ...]:
        """The numbers of all ranks of the current run."""
        return tuple(self.runs.current.ranks)

    @property
    def represented_ranks(self) -> tuple[int, ...]:
        """The ranks that a change in this pair is about: all of them, if the layouts differ."""
        return (self.current.rank.number,) if self.runs.same_layout else self.all_ranks

    @property
    def first_step(self) -> int:
        """The number of the current run's first training step."""
        return self.current.steps[0].number

    @cached_property
    def has_same_shapes(self) -> bool:
        """Whether the first inputs have the same shapes, but for the batch size.

        Loops over their axes then run equally often, so that counts of operations can be compared.
        """
        return _sample_shapes(self.current) == _sample_shapes(self.good)

    @property
    def divergence(self) -> BaselineDivergence | None:
        """Where the two ranks first get different results from the same values, if known."""
        return self.runs.divergences.get(self.current.rank.number)

    def divergence_at(self, *stages: DivergenceStage) -> BaselineDivergence | None:
        """Return the first divergence if it is at one of these stages, and follows no load."""
        divergence = self.divergence
        if divergence and divergence.stage in stages and not divergence.load:
            return divergence
        return None

    def good_location(self, good_event: Event) -> str:
        """Return ` (at train.py:12)` for an event of the good run, or nothing if it has no line."""
        if not good_event.stack:
            return ""
        frame = good_event.stack[0]
        return f" (at {self.runs.good.short_path(frame.file)}:{frame.line})"

    def call_sites(self, step: int, *kinds: Kind) -> list[Site]:
        """Return the line of the current run's first call of each kind, in or after a step."""
        chosen = self.current.steps[-1]
        for candidate in self.current.steps:
            if candidate.number >= step:
                chosen = candidate
                break
        sites = []
        for kind in kinds:
            calls = chosen.training_forwards if kind == Kind.FORWARD else chosen.of_kind(kind)
            sites += site_of_first(calls)
        return sites

    def first_site(self, kind: Kind) -> list[Site]:
        """Return the line of the current run's first event of a kind, such as `Kind.OPTIMIZER`."""
        return site_of_first(self.current.rank.of_kind(kind))

    def matching_site(self, good_event: Event | None, label: str = "") -> list[Site]:
        """Return the current run's line with the same text as that of an event of the good run."""
        if good_event is None or not good_event.stack:
            return []
        good_line = good_event.stack[0]
        text = self.runs.good.source_line(good_line)
        if not text:
            return []
        matches = []
        for frame in self._frames_in_files_named(PurePosixPath(good_line.file).name):
            for number, line in enumerate(self.runs.current.source_lines(frame.file), start=1):
                if line.strip() == text:
                    matches.append(at_line(frame, number, good_line.function))
        if not matches:
            return []
        nearest = min(matches, key=lambda match: abs(match.line - good_line.line))
        return [Site(nearest, label)]

    def sites_around_missing(self, good_event: Event, step: int) -> list[Site]:
        """Return the current run's lines around the place of a call that only the good run has."""
        good_step = self.good.rank.steps[good_event.step]
        calls = [call for call in good_step.of_kind(*_MAIN_CALLS) if call is not good_event]
        earlier = [call for call in calls if call.last_seq < good_event.seq]
        later = [call for call in calls if call.last_seq > good_event.seq]
        # After a step's last call comes the next step's forward pass.
        position = _MAIN_CALLS.index(Kind(later[0].kind)) if later else 0
        site_after = self.matching_site(later[0]) if later else []
        site_before = self.matching_site(earlier[-1]) if earlier else []
        return [
            *(site_after or self.call_sites(step, _MAIN_CALLS[position])),
            *(site_before or self.call_sites(step, _MAIN_CALLS[position - 1])),
            *self.matching_site(good_event, "does it in the good run"),
        ]

    def _frames_in_files_named(self, name: str) -> list[Location]:
        """Return one frame for each file of this name that the first step runs, by path."""
        by_file = {}
        for event in self.current.steps[0].events:
            for frame in event.stack:
                by_file[frame.file] = frame
        return [by_file[file] for file in sorted(by_file) if PurePosixPath(file).name == name]


def rank_pairs(runs: RunPair) -> list[RankPair]:
    """Return the pairs of ranks to which rules are applied."""
    return [RankPair(runs, current, good) for current, good in runs.counterparts]


def _sample_shapes(matched: MatchedRank) -> list[list[int]]:
    """Return the shapes of the first training inputs, without their batch axis."""
    forwards = matched.steps[0].training_forwards
    if not forwards:
        return []
    return [tensor.layout["shape"][1:] for tensor in forwards[0].tensors(Role.INPUT).values()]
