"""The hyperparameters that each parameter group was updated with, step by step."""

from dataclasses import dataclass, field
from typing import Any

from ranktrace._analyzer.baseline.pair import Pair
from ranktrace._analyzer.baseline.side import Side
from ranktrace._analyzer.events import Event
from ranktrace._analyzer.rank import Rank
from ranktrace._analyzer.remembering import remembered
from ranktrace._tracer.format.reader import Key
from ranktrace._tracer.format.vocabulary import Kind


@dataclass(eq=False)
class History:
    origin: Event  # introduces its first optimizer
    settings: dict[int, dict[str, Any]] = field(default_factory=dict)  # by step

    @property
    def first(self) -> dict[str, Any]:
        return next(iter(self.settings.values()))

    @property
    def rates(self) -> dict[int, float]:
        rates = {step: group.get("lr") for step, group in self.settings.items()}
        return {step: rate for step, rate in rates.items() if isinstance(rate, int | float)}


def paired_histories(pair: Pair) -> dict[tuple[History, History], list[Key]]:
    """Ours and theirs, with the parameters that they share."""
    ours, theirs = _by_name(pair.ours), _by_name(pair.theirs)
    paired: dict[tuple[History, History], list[Key]] = {}
    for key, history in ours.items():
        if key in theirs:
            paired.setdefault((history, theirs[key]), []).append(key)
    return paired


def _by_name(side: Side) -> dict[Key, History]:
    return {side.key(key): history for key, history in _histories(side.rank).items()}


@remembered
def _histories(rank: Rank) -> dict[Key, History]:
    """A group goes on under a new optimizer, as after a resume."""
    of_parameter: dict[Key, History] = {}
    groups: dict[str, list[History | None]] = {}
    real = {step for update in rank.updates for step in update.real_steps}
    known: dict[Key, History] = {}  # by a group's first parameter
    for event in rank.events:
        if event.kind == Kind.OPTIMIZER:
            groups[event.subject] = []
            for members in event.details["parameters"]:
                history = known.setdefault(tuple(members[0]), History(event)) if members else None
                groups[event.subject].append(history)
                for member in members if history else ():
                    of_parameter.setdefault(tuple(member), known[tuple(members[0])])
        elif event in real:
            applied = zip(groups.get(event.subject, ()), event.details["groups"], strict=False)
            for history, settings in applied:
                if history:
                    history.settings.setdefault(event.step, settings)
    return {key: history for key, history in of_parameter.items() if history.settings}
