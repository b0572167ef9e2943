"""What each update did to each parameter."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tracer.format.reader import Key
from tracer.format.vocabulary import Kind, Role

from .events import Event
from .rank import Rank
from .remembering import remembered
from .updates import Update

HALF_PRECISION = ("float16", "bfloat16")


@dataclass(frozen=True)
class Effect:
    update: Update
    held: frozenset[Key]  # the parameters that the optimizer has
    with_gradient: frozenset[Key]  # even one of zeros
    pushed: frozenset[Key]  # those whose gradient is finite and not zero
    unmoved: frozenset[Key]  # those of them that kept their bits


@remembered
def effects(rank: Rank) -> list[Effect]:
    """Of the updates that ran and whose tensors the trace holds."""
    found: list[Effect] = []
    hashes: dict[Key, int] = {}
    sets: dict[frozenset[Key], frozenset[Key]] = {}  # most steps have the same ones
    for step in rank.steps:
        readers = [e for e in step.of_kind(Kind.FORWARD, Kind.BACKWARD) if e.read_as(Role.WEIGHT)]
        for update in [*step.updates, None]:
            while readers and (update is None or readers[0].seq < update.call.last_seq):
                reader = readers.pop(0)
                seen = reader.column(Role.WEIGHT, "hash")
                # A closure sees trial weights, which are not those before the update.
                hashes = seen | hashes if reader.inside(Kind.OPTIMIZER_STEP) else hashes | seen
            if update is None:
                break
            after = update.weights("hash")
            if after:
                norms, broken = update.gradients("norm"), update.gradients("nonfinite")
                pushed = [key for key, norm in norms.items() if norm > 0 and not broken[key]]
                unmoved = [key for key in pushed if key in after and after[key] == hashes.get(key)]
                if any(broken.values()):  # a fused optimizer skips the whole update
                    unmoved = []
                parts = map(frozenset, (after, norms, pushed, unmoved))
                found.append(Effect(update, *(sets.setdefault(part, part) for part in parts)))
            hashes |= after
    return found


def declaration_of(rank: Rank, update: Update) -> Event | None:
    """The event that introduces the update's optimizer. Its line is the constructor's."""
    real = update.real_steps[:1]
    events = reversed(rank.of_kind(Kind.OPTIMIZER))
    return next((e for e in events for s in real if e.subject == s.subject and e.seq < s.seq), None)


def group_of(rank: Rank, update: Update, key: Key) -> dict[str, Any]:
    """The hyperparameters that applied to a parameter; empty if unknown."""
    declaration = declaration_of(rank, update)
    members = declaration.details["parameters"] if declaration else []
    groups = zip(members, update.hyperparameters, strict=False)
    return next((group for names, group in groups if list(key) in names), {})


def learning_rate(rank: Rank, update: Update, key: Key) -> float:
    """0 if unknown."""
    rate = group_of(rank, update, key).get("lr")
    return float(rate) if isinstance(rate, int | float) else 0.0


def names_of(keys: Iterable[Key]) -> list[str]:
    return list(dict.fromkeys(name for _, name in keys))
