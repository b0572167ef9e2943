"""In which steps each tensor of a rank was trained, or changed in some other way."""

from collections import defaultdict
from dataclasses import dataclass, field

from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.compare.match_parameters import first_readings
from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.training.update_effects import update_effects
from ranktrace._tracer.format.reading.reader import Reading, TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role

_VALUES = (Role.WEIGHT, Role.UPDATED_WEIGHT, Role.BUFFER, Role.UPDATED_BUFFER)


@dataclass
class Learning:
    steps: list[int] = field(default_factory=list)  # whose updates the trace holds in detail
    held: set[TensorKey] = field(default_factory=set)  # by an optimizer
    empty: set[TensorKey] = field(default_factory=set)  # this rank's shard of it is
    with_gradient: set[TensorKey] = field(default_factory=set)  # at some update, be it zero
    with_nonzero_gradient: dict[TensorKey, set[int]] = field(
        default_factory=lambda: defaultdict(set)
    )
    first_change: dict[TensorKey, int] = field(default_factory=dict)  # the step that made it
    last_seen: dict[TensorKey, int] = field(
        default_factory=dict
    )  # the last step whose result was read
    frozen: dict[TensorKey, Event] = field(
        default_factory=dict
    )  # in the end, and the event that says so


@cached
def learning(side: MatchedRank) -> Learning:
    found = Learning()
    alike: dict[tuple[frozenset[TensorKey], ...], list[int]] = {}
    for each in update_effects(side.rank):
        alike.setdefault((each.held, each.with_gradient, each.with_nonzero_gradient), []).append(
            each.update.step
        )
    for (held, with_gradient, with_nonzero_gradient), steps in alike.items():
        found.held.update(map(side.key, held))
        found.with_gradient.update(map(side.key, with_gradient))
        for key in with_nonzero_gradient:
            found.with_nonzero_gradient[side.key(key)].update(steps)
    found.steps = sorted({step for steps in alike.values() for step in steps})
    for key, (tensor, _) in first_readings(side.rank, Role.UPDATED_WEIGHT).items():
        found.empty |= {side.key(key)} if 0 in tensor.layout["shape"] else set()
    _follow_values(side, found)
    for event in side.rank.events:
        if event.kind == Kind.MODEL:
            found.frozen |= {side.key((event.subject, n)): event for n in event.details["frozen"]}
        elif event.kind == Kind.PARAMETERS_CHANGED:
            for key in (side.key((event.subject, name)) for name in event.details["names"]):
                found.frozen.pop(key, None)
                found.frozen |= {key: event} if event.details["change"].startswith("frozen") else {}
    return found


def _follow_values(side: MatchedRank, found: Learning) -> None:
    """A tensor is compared only in one layout, since FSDP gathers and shards it by turns."""
    series: dict[object, list[tuple[int, Reading]]] = {}
    for event in side.rank.events:
        step, is_exit = event.step - (event.kind != Kind.OPTIMIZER_STEP), event.kind == Kind.EXIT
        for reading in (each for each in event.readings if each.role in _VALUES):
            if not is_exit or _has_first_layouts(side, event, reading.role, reading.owner):
                slot = (reading.slot, reading.count, reading.owner if is_exit else event.subject)
                series.setdefault(slot, []).append((step, reading))
    for (_, first), *later in series.values():
        unchanged, rollup = first.column("hash"), first.rollup
        for key in map(side.key, unchanged if later else ()):
            found.last_seen[key] = max(found.last_seen.get(key, -1), later[-1][0])
        for step, reading in later:
            if unchanged and reading.rollup != rollup:
                hashes, rollup = reading.column("hash"), reading.rollup
                for key in [key for key, old in unchanged.items() if hashes.get(key, old) != old]:
                    del unchanged[key]
                    known = found.first_change.get(side.key(key), step)
                    found.first_change[side.key(key)] = max(min(known, step), 0)


def _has_first_layouts(side: MatchedRank, event: Event, role: str, owner: str) -> bool:
    first = side.weights if role == Role.WEIGHT else side.buffers
    tensors = {side.key(key): each for key, each in event.tensors(role, owner).items()}
    return all(key in first and first[key][0].layout == t.layout for key, t in tensors.items())
