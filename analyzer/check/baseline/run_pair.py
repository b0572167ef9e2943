"""A run beside a good run, and what the two have in common."""

from functools import cached_property

from ranktrace._analyzer.check.baseline.divergence import BaselineDivergence
from ranktrace._analyzer.check.baseline.first_divergence import first_divergences
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.source_hints import asks_for_the_same, may_be_told_elsewhere
from ranktrace._analyzer.compare.match_parameters import ParameterMatch, match_models
from ranktrace._analyzer.trace.run import Run, RunStatus
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.vocabulary import Kind


class RunPair:
    def __init__(self, run: Run, good: Run) -> None:
        """Raises TraceError if `good` can teach nothing about `run`."""
        if not any(
            MatchedRank(good, rank, ParameterMatch({}, {})).steps for rank in good.ranks.values()
        ):
            raise TraceError(f"{good.path} is no good run: it has no training step to learn from")
        self.run, self.good, self.match = run, good, match_models(run, good)
        self.ours = [MatchedRank(run, rank, ParameterMatch({}, {})) for rank in run.ranks.values()]
        self.theirs = [MatchedRank(good, rank, self.match) for rank in good.ranks.values()]

    @cached_property
    def same_sharding(self) -> bool:
        """A run whose ranks exchange nothing has not chosen another way, but lost its wrapper."""
        ours, theirs = self.ours[0], self.theirs[0]
        is_apart = not any(step.of_kind(Kind.COLLECTIVE) for step in ours.steps[1:3])
        return ours.sharding == theirs.sharding or is_apart

    @cached_property
    def same_layout(self) -> bool:
        """Then each rank has its counterpart."""
        return (
            self.run.ranks.keys() == self.good.ranks.keys()
            and self.ours[0].rank.world_size == self.theirs[0].rank.world_size
            and self.same_sharding
        )

    @cached_property
    def sides(self) -> list[tuple[MatchedRank, MatchedRank]]:
        """Where the layouts differ, the first rank of each stands for all."""
        sides = list(zip(self.ours, self.theirs, strict=False))[: None if self.same_layout else 1]
        return [(ours, theirs) for ours, theirs in sides if ours.steps and theirs.steps]

    @cached_property
    def same_start(self) -> bool:
        return self.ours[0].is_resumed == self.theirs[0].is_resumed

    @cached_property
    def same_data_size(self) -> bool:
        return self.ours[0].dataset_lengths == self.theirs[0].dataset_lengths

    @cached_property
    def are_whole(self) -> bool:
        """Whether both ended normally, and their traces lack nothing."""
        return all(
            run.status == RunStatus.COMPLETE
            and not run.warnings
            and not any(rank.of_kind(Kind.PAUSE) for rank in run.ranks.values())
            for run in (self.run, self.good)
        )

    @cached_property
    def same_plan(self) -> bool:
        """Then what happens once in a while, or at the end, is due in both."""
        return (
            self.are_whole
            and self.same_layout
            and [s.rank.step_count for s in self.ours] == [s.rank.step_count for s in self.theirs]
            and self.same_data_size
            and self.same_start
        )

    @cached_property
    def same_request(self) -> bool:
        return asks_for_the_same(self.run, self.good) and not may_be_told_elsewhere(self.run)

    @cached_property
    def same_kernels(self) -> bool:
        """Other devices and other releases of torch compute the same with other operations."""
        ours, theirs = (
            (side.devices, side.rank.process.get("versions", {}).get("torch"))
            for side in (self.ours[0], self.theirs[0])
        )
        return ours == theirs

    @cached_property
    def can_keep_step(self) -> bool:
        seeds = {side.first_seed for side in (self.ours[0], self.theirs[0])}
        return self.same_layout and self.same_data_size and self.same_start and len(seeds) == 1

    @cached_property
    def partings(self) -> dict[int, BaselineDivergence]:
        """Where the two first make something else of the same values."""
        if not self.can_keep_step:
            return {}
        # Later steps may depend on the planned length, as an annealed weight of a loss does.
        is_alike = self.run.step_count == self.good.step_count or self.same_request
        return first_divergences(self.ours, self.theirs, None if is_alike else 1)
