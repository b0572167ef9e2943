"""In which steps each tensor of a rank was trained, or changed in some other way."""

from collections import defaultdict
from dataclasses import dataclass, field

from tracer.format.reader import Key
from tracer.format.vocabulary import Kind, Role

from ..effects import effects
from ..events import Event
from ..remembering import remembered
from .matching import first_seen
from .side import Side

_VALUES = (Role.WEIGHT, Role.UPDATED_WEIGHT, Role.BUFFER, Role.UPDATED_BUFFER)


@dataclass
class Learning:
    steps: list[int] = field(default_factory=list)  # whose updates the trace holds in detail
    held: set[Key] = field(default_factory=set)  # by an optimizer
    empty: set[Key] = field(default_factory=set)  # this rank's shard of it is
    with_gradient: set[Key] = field(default_factory=set)  # at some update, be it zero
    pushed: dict[Key, set[int]] = field(default_factory=lambda: defaultdict(set))
    first_change: dict[Key, int] = field(default_factory=dict)  # the step that made it
    last_seen: dict[Key, int] = field(default_factory=dict)  # the last step whose result was read
    frozen: dict[Key, Event] = field(default_factory=dict)  # in the end, and the event that says so


@remembered
def learning(side: Side) -> Learning:
    found = Learning()
    for effect in effects(side.rank):
        found.steps += [effect.update.step] * (effect.update.step not in found.steps[-1:])
        found.held.update(map(side.key, effect.held))
        found.with_gradient.update(map(side.key, effect.with_gradient))
        for key in effect.pushed:
            found.pushed[side.key(key)].add(effect.update.step)
    for key, (tensor, _) in first_seen(side.rank, Role.UPDATED_WEIGHT).items():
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


def _follow_values(side: Side, found: Learning) -> None:
    """A tensor is compared only in one layout, since FSDP gathers and shards it by turns."""
    first: dict[object, dict[Key, int]] = {}
    for event in side.rank.events:
        step = event.step - (event.kind != Kind.OPTIMIZER_STEP)
        for reading in (each for each in event.readings if each.role in _VALUES):
            slot = (reading.slot, reading.count, event.subject, event.kind == Kind.EXIT)
            is_last = reading.role in (Role.WEIGHT, Role.BUFFER) and event.kind == Kind.EXIT
            if is_last:  # like the forwards' readings, if it has their layouts
                slot = (reading.slot, reading.count, reading.owner, False)
                if not _has_first_layouts(side, event, reading.role, reading.owner):
                    continue
            hashes = reading.column("hash")
            before = first.setdefault(slot, hashes)
            for key, value in hashes.items():
                if before is not hashes:
                    found.last_seen[side.key(key)] = step
                    if value != before.get(key, value):
                        found.first_change.setdefault(side.key(key), max(step, 0))


def _has_first_layouts(side: Side, event: Event, role: str, owner: str) -> bool:
    first = side.weights if role == Role.WEIGHT else side.buffers
    tensors = {side.key(key): each for key, each in event.tensors(role, owner).items()}
    return all(key in first and first[key][0].layout == t.layout for key, t in tensors.items())
