"""The current run beside one good run, and what the two have in common.

A good run may have another seed, data, length or number of ranks. Rules ask the `same_*` properties
here, as `pair.runs`, before they take a difference for a fault.
"""

from functools import cached_property

from ranktrace._analyzer.check.baseline.divergence import BaselineDivergence
from ranktrace._analyzer.check.baseline.first_divergence import first_divergences
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.source_hints import (
    has_same_arguments_and_constants,
    reads_external_settings,
)
from ranktrace._analyzer.compare.match_parameters import ParameterMatch, match_models
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run, RunStatus
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.vocabulary import Kind


class RunPair:
    """Two runs of the same model, with the good run's parameters matched to the current run's."""

    def __init__(self, current: Run, good: Run) -> None:
        """Raise a TraceError if the good run has no training step, or has an unrelated model."""
        no_renaming = ParameterMatch({}, {})
        if not any(matched.steps for matched in _matched_ranks(good, no_renaming)):
            raise TraceError(f"{good.path} is no good run: it has no training step to learn from")
        self.current = current
        self.good = good
        self.match = match_models(current, good)
        self.current_ranks = _matched_ranks(current, no_renaming)
        self.good_ranks = _matched_ranks(good, self.match)
        # What all ranks of a run share is read from its first rank.
        self._first_current = self.current_ranks[0]
        self._first_good = self.good_ranks[0]

    @cached_property
    def counterparts(self) -> list[tuple[MatchedRank, MatchedRank]]:
        """Each current rank with its good rank. If the layouts differ, the first stands for all."""
        if self.same_layout:
            pairs = list(zip(self.current_ranks, self.good_ranks, strict=True))
        else:
            pairs = [(self._first_current, self._first_good)]
        return [(current, good) for current, good in pairs if current.steps and good.steps]

    @cached_property
    def same_sharding(self) -> bool:
        """Whether the weights and the optimizer are divided among the ranks in the same way."""
        if self._first_current.sharding == self._first_good.sharding:
            return True
        # A run whose ranks exchange nothing has not chosen another sharding, but lost its wrapper.
        # The first step is left out, since it includes the set-up.
        return not any(step.of_kind(Kind.COLLECTIVE) for step in self._first_current.steps[1:3])

    @cached_property
    def same_layout(self) -> bool:
        """Whether the runs have the same ranks and sharding, so each rank has a counterpart."""
        return (
            self.current.ranks.keys() == self.good.ranks.keys()
            and self._first_current.rank.world_size == self._first_good.rank.world_size
            and self.same_sharding
        )

    @cached_property
    def same_start(self) -> bool:
        """Whether both runs were resumed, or neither was."""
        return self._first_current.is_resumed == self._first_good.is_resumed

    @cached_property
    def same_data_size(self) -> bool:
        """Whether the training datasets have the same lengths."""
        return self._first_current.dataset_lengths == self._first_good.dataset_lengths

    @cached_property
    def are_complete(self) -> bool:
        """Whether both runs ended normally, and their traces lack nothing."""
        return _is_complete(self.current) and _is_complete(self.good)

    @cached_property
    def same_plan(self) -> bool:
        """Whether both went through the same steps, so that even rare calls are due in both."""
        return (
            self.are_complete
            and self.same_layout
            and _step_counts(self.current) == _step_counts(self.good)
            and self.same_data_size
            and self.same_start
        )

    @cached_property
    def same_request(self) -> bool:
        """Whether the user is known to have asked both runs for the same amount of training."""
        if not has_same_arguments_and_constants(self.current, self.good):
            return False
        return not reads_external_settings(self.current)

    @cached_property
    def same_kernels(self) -> bool:
        """Whether the runs use the same kinds of device and torch, and so the same operations."""
        if self._first_current.devices != self._first_good.devices:
            return False
        return _torch_version(self._first_current.rank) == _torch_version(self._first_good.rank)

    @cached_property
    def can_compare_values(self) -> bool:
        """Whether the runs may have the same seed and data, so that their tensors may be equal."""
        same_seed = self._first_current.first_seed == self._first_good.first_seed
        return same_seed and self.same_layout and self.same_data_size and self.same_start

    @cached_property
    def divergences(self) -> dict[int, BaselineDivergence]:
        """Where the runs first get different results from the same values, by rank."""
        if not self.can_compare_values:
            return {}
        # Steps after the first may depend on the planned length, as an annealed loss weight does.
        same_length = self.current.step_count == self.good.step_count or self.same_request
        step_limit = None if same_length else 1
        return first_divergences(self.current_ranks, self.good_ranks, step_limit)


def _matched_ranks(run: Run, match: ParameterMatch) -> list[MatchedRank]:
    return [MatchedRank(run, rank, match) for rank in run.ranks.values()]


def _is_complete(run: Run) -> bool:
    if run.status != RunStatus.COMPLETE or run.warnings:
        return False
    return not any(rank.of_kind(Kind.PAUSE) for rank in run.ranks.values())


def _step_counts(run: Run) -> list[int]:
    return [rank.step_count for rank in run.ranks.values()]


def _torch_version(rank: Rank) -> object:
    return rank.process.get("versions", {}).get("torch")
