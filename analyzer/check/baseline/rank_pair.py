"""A rank beside its counterpart in a good run, and the lines to which a difference points."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

from ranktrace._analyzer.check.baseline.divergence import BaselineDivergence
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.run_pair import RunPair
from ranktrace._analyzer.check.finding import Site, site
from ranktrace._analyzer.trace.events import Event
from ranktrace._tracer.format.locations import at_line
from ranktrace._tracer.format.vocabulary import Kind, Role

LANDMARKS = (Kind.FORWARD, Kind.BACKWARD, Kind.OPTIMIZER_STEP)
_LINES_SEARCHED = 16


@dataclass(frozen=True, eq=False)
class RankPair:
    runs: RunPair
    ours: MatchedRank
    theirs: MatchedRank

    @property
    def leads(self) -> bool:
        """True for one pair of a pairing, which looks at what concerns all ranks together."""
        return self.ours is self.runs.sides[0][0]

    @property
    def first_step(self) -> int:
        return self.ours.steps[0].number

    @cached_property
    def has_same_shapes(self) -> bool:
        """Of its first inputs, but for the batch size. Loops over them then run equally often."""
        ours, theirs = (
            [
                tensor.layout["shape"][1:]
                for forward in side.steps[0].training_forwards[:1]
                for tensor in forward.tensors(Role.INPUT).values()
            ]
            for side in (self.ours, self.theirs)
        )
        return ours == theirs

    def parting_at(self, *stages: str) -> BaselineDivergence | None:
        found = self.runs.partings.get(self.ours.rank.number)
        return found if found and found.stage in stages and not found.load else None

    def place(self, theirs: Event | None) -> str:
        """` (at train.py:12)`, for an event of the good run."""
        if not (theirs and theirs.stack):
            return ""
        return f" (at {self.runs.good.short_path(theirs.stack[0].file)}:{theirs.stack[0].line})"

    def same_line(self, theirs: Event | None, label: str = "") -> list[Site]:
        """The run's line that reads as that of an event of the good run."""
        if not (theirs and theirs.stack):
            return []
        at = theirs.stack[0]
        text, name = self.runs.good.source_line(at), PurePosixPath(at.file).name
        frames = {each.file: each for event in self.ours.steps[0].events for each in event.stack}
        found = [
            at_line(frames[file], number, at.function)
            for file in sorted(frames)
            if PurePosixPath(file).name == name
            for number, line in enumerate(self.runs.run.source_lines(file), start=1)
            if text and line.strip() == text
        ]
        return [Site(min(found, key=lambda each: abs(each.line - at.line)), label)] if found else []

    def line_of_the_loss(self, backward: Event | None) -> list[Site]:
        """Operations have no lines, so take the last line that assigns what backward is given."""
        if not (backward and backward.stack):
            return []
        at = backward.stack[0]
        lines = self.runs.run.source_lines(at.file)[: at.line]
        names = set(re.findall(r"(?<![.\w])[A-Za-z_]\w*", lines[-1])) if lines else set()
        for number in range(len(lines) - 1, max(len(lines) - _LINES_SEARCHED, 0), -1):
            assigned = re.match(r"\s*(\w+) *[-+*/]?= ", lines[number - 1])
            if assigned and assigned[1] in names:
                return [Site(at_line(at, number, at.function))]
        return []

    def landmarks(self, step: int, *kinds: Kind) -> list[Site]:
        """The lines of the run's first calls of these kinds, in or after a step."""
        steps = [each for each in self.ours.steps if each.number >= step] or self.ours.steps[-1:]
        sites = []
        for kind in kinds:
            calls = steps[0].training_forwards if kind == Kind.FORWARD else steps[0].of_kind(kind)
            sites += site(next(iter(calls), None))
        return sites

    def first_site(self, kind: Kind) -> list[Site]:
        """The line of the run's first event of a kind, such as an optimizer's construction."""
        return site(next(self.ours.events(kind), None))

    def where_it_is_missing(self, theirs: Event, step: int) -> list[Site]:
        """The run's lines around the place of a call that only the good run makes."""
        events = self.theirs.rank.steps[theirs.step].of_kind(*LANDMARKS)
        later = next((e for e in events if e.last_seq > theirs.seq and e is not theirs), None)
        earlier = next((e for e in reversed(events) if e.last_seq < theirs.seq), None)
        after = LANDMARKS.index(Kind(later.kind)) if later else 0
        return [
            *(self.same_line(later) or self.landmarks(step, LANDMARKS[after])),
            *(self.same_line(earlier) or self.landmarks(step, LANDMARKS[after - 1])),
            *self.same_line(theirs, "does it in the good run"),
        ]
