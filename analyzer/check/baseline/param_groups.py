"""The hyperparameters with which each parameter group was updated, step by step.

`hyperparameters-changed` and `schedule-changed` compare them. Groups are paired by the parameters
that they hold, since the two runs may divide their parameters into groups differently.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import Event, OptimizerEvent, is_kind
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.event_details import Hyperparameters
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.vocabulary import Kind


@dataclass(eq=False)
class ParamGroupHistory:
    """One parameter group through a run. It goes on under a new optimizer, as after a resume."""

    optimizer: OptimizerEvent  # declares the first optimizer that had the group
    by_step: dict[int, Hyperparameters] = field(default_factory=dict)  # its hyperparameters

    @property
    def first_step(self) -> int:
        """The first step that updated the group."""
        return min(self.by_step)

    @property
    def initial(self) -> Hyperparameters:
        """The hyperparameters of the first update."""
        return self.by_step[self.first_step]

    @property
    def learning_rates(self) -> dict[int, float]:
        """The learning rate of each step in which it is a number."""
        rates = {step: group.get("lr") for step, group in self.by_step.items()}
        return {step: rate for step, rate in rates.items() if isinstance(rate, int | float)}

    def is_constant(self, name: str) -> bool:
        """Return whether a hyperparameter has the same value in all steps."""
        initial = self.initial.get(name)
        return all(group.get(name) == initial for group in self.by_step.values())


class ParamGroupPair(NamedTuple):
    """A group of each run, and the parameters that are in both."""

    current: ParamGroupHistory
    good: ParamGroupHistory
    parameters: list[TensorKey]


def paired_param_groups(pair: RankPair) -> list[ParamGroupPair]:
    """Return every pair of groups, one from each run, that have a parameter in common."""
    good_histories = _matched_histories(pair.good)
    shared: dict[tuple[ParamGroupHistory, ParamGroupHistory], list[TensorKey]] = defaultdict(list)
    for key, history in _matched_histories(pair.current).items():
        if key in good_histories:
            shared[history, good_histories[key]].append(key)
    return [ParamGroupPair(current, good, keys) for (current, good), keys in shared.items()]


def _matched_histories(matched: MatchedRank) -> dict[TensorKey, ParamGroupHistory]:
    return {matched.key(key): history for key, history in _histories(matched.rank).items()}


@cached
def _histories(rank: Rank) -> dict[TensorKey, ParamGroupHistory]:
    """Return the history of each updated parameter's group."""
    by_parameter: dict[TensorKey, ParamGroupHistory] = {}
    # Across optimizers, a group is recognised by its first parameter.
    by_first_parameter: dict[TensorKey, ParamGroupHistory] = {}
    by_optimizer: dict[str, dict[int, ParamGroupHistory]] = {}  # and then by the group's index
    optimizer_steps: set[Event] = set()
    for update in rank.updates:
        optimizer_steps.update(update.inner_steps)

    for event in rank.events:
        if is_kind(event, Kind.OPTIMIZER):
            by_optimizer[event.subject] = {}
            for index, members in enumerate(event.details["parameters"]):
                if not members:
                    continue
                keys = [(owner, name) for owner, name in members]
                history = by_first_parameter.setdefault(keys[0], ParamGroupHistory(event))
                by_optimizer[event.subject][index] = history
                for key in keys:
                    by_parameter.setdefault(key, history)
        elif is_kind(event, Kind.OPTIMIZER_STEP) and event in optimizer_steps:
            histories = by_optimizer.get(event.subject, {})
            for index, hyperparameters in enumerate(event.details["groups"]):
                if index in histories:
                    histories[index].by_step.setdefault(event.step, hyperparameters)
    return {key: history for key, history in by_parameter.items() if history.by_step}
