"""The hyperparameters that each parameter group was updated with, step by step."""

from dataclasses import dataclass, field
from typing import Any

from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.reading.reader import TensorKey
from ranktrace._tracer.format.vocabulary import Kind


@dataclass(eq=False)
class ParamGroupHistory:
    origin: Event  # introduces its first optimizer
    settings: dict[int, dict[str, Any]] = field(default_factory=dict)  # by step

    @property
    def first(self) -> dict[str, Any]:
        return next(iter(self.settings.values()))

    @property
    def rates(self) -> dict[int, float]:
        rates = {step: group.get("lr") for step, group in self.settings.items()}
        return {step: rate for step, rate in rates.items() if isinstance(rate, int | float)}


def paired_histories(
    pair: RankPair,
) -> dict[tuple[ParamGroupHistory, ParamGroupHistory], list[TensorKey]]:
    """Ours and theirs, with the parameters that they share."""
    ours, theirs = _by_name(pair.ours), _by_name(pair.theirs)
    paired: dict[tuple[ParamGroupHistory, ParamGroupHistory], list[TensorKey]] = {}
    for key, history in ours.items():
        if key in theirs:
            paired.setdefault((history, theirs[key]), []).append(key)
    return paired


def _by_name(side: MatchedRank) -> dict[TensorKey, ParamGroupHistory]:
    return {side.key(key): history for key, history in _histories(side.rank).items()}


@cached
def _histories(rank: Rank) -> dict[TensorKey, ParamGroupHistory]:
    """A group goes on under a new optimizer, as after a resume."""
    of_parameter: dict[TensorKey, ParamGroupHistory] = {}
    groups: dict[str, list[ParamGroupHistory | None]] = {}
    real = {step for update in rank.updates for step in update.inner_steps}
    known: dict[TensorKey, ParamGroupHistory] = {}  # by a group's first parameter
    for event in rank.events:
        if event.kind == Kind.OPTIMIZER:
            groups[event.subject] = []
            for members in event.details["parameters"]:
                history = (
                    known.setdefault(tuple(members[0]), ParamGroupHistory(event))
                    if members
                    else None
                )
                groups[event.subject].append(history)
                for member in members if history else ():
                    of_parameter.setdefault(tuple(member), known[tuple(members[0])])
        elif event in real:
            applied = zip(groups.get(event.subject, ()), event.details["groups"], strict=False)
            for history, settings in applied:
                if history:
                    history.settings.setdefault(event.step, settings)
    return {key: history for key, history in of_parameter.items() if history.settings}
