"""What each update did to each parameter."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

from ranktrace._analyzer.events import Event, hashes_of, keys_of
from ranktrace._analyzer.rank import Rank
from ranktrace._analyzer.remembering import remembered
from ranktrace._analyzer.updates import Update
from ranktrace._tracer.format.digests import Contents, Digest
from ranktrace._tracer.format.reader import Key
from ranktrace._tracer.format.vocabulary import Kind, Role


@dataclass(frozen=True, slots=True)
class Effect:
    update: Update
    held: frozenset[Key]  # the parameters that the optimizer has
    with_gradient: frozenset[Key]  # even one of zeros
    pushed: frozenset[Key]  # those whose gradient is finite and not zero
    unmoved: frozenset[Key]  # those of them that kept their bits


class _Weights:
    """Their latest hashes. Most readings have the tensors of the last, and replace it."""

    def __init__(self) -> None:
        self._digests: dict[Contents, Digest] = {}  # the latest last

    def see(self, digests: Iterable[Digest]) -> None:
        for digest in digests:
            self._digests.pop(digest.contents, None)
            self._digests[digest.contents] = digest

    def see_if_unknown(self, digests: Iterable[Digest]) -> None:
        known = list(self._digests.values())
        self._digests = {}
        self.see([*digests, *known])

    def kept_by(self, digests: Sequence[Digest]) -> Iterable[Key]:
        latest = next(reversed(self._digests.values()), None)
        if latest and len(digests) == 1 and digests[0].contents is latest.contents:
            return compress(latest.contents.keys, (digests[0].hashes == latest.hashes).tobytes())
        before = hashes_of(self._digests.values())
        return [key for key, each in hashes_of(digests).items() if each == before.get(key)]


@remembered
def effects(rank: Rank) -> list[Effect]:
    """Of the updates that ran and whose tensors the trace holds."""
    found: list[Effect] = []
    weights = _Weights()
    sets: dict[frozenset[Key], frozenset[Key]] = {}  # most steps have the same ones
    for step in rank.steps:
        readers = step.of_kind(Kind.FORWARD, Kind.BACKWARD)
        for update in [*step.updates, None]:
            while readers and (update is None or readers[0].seq < update.call.last_seq):
                reader = readers.pop(0)
                if seen := reader.digests(Role.WEIGHT):
                    # A closure sees trial weights, which are not those before the update.
                    is_trial = reader.inside(Kind.OPTIMIZER_STEP)
                    (weights.see_if_unknown if is_trial else weights.see)(seen)
            if update is None:
                break
            updated, applied = update.outermost_step.digests(Role.UPDATED_WEIGHT), update.applied
            if held := keys_of(updated, "keys"):
                broken, pushed = keys_of(applied, "nonfinite"), keys_of(applied, "nonzero")
                # A fused optimizer skips the whole update if one gradient is not finite.
                unmoved = pushed.intersection(() if broken else weights.kept_by(updated))
                parts = (
                    held,
                    keys_of(applied, "keys"),
                    pushed - broken if broken else pushed,
                    unmoved,
                )
                found.append(Effect(update, *[sets.setdefault(part, part) for part in parts]))
            weights.see(updated)
    return found


def declaration_of(rank: Rank, update: Update) -> Event | None:
    """The event that introduces the update's optimizer. Its line is the constructor's."""
    real = update.real_steps[:1]
    events = reversed(rank.of_kind(Kind.OPTIMIZER))
    return next((e for e in events for s in real if e.subject == s.subject and e.seq < s.seq), None)


def hyperparameters_of(rank: Rank, update: Update, key: Key) -> dict[str, Any]:
    """The hyperparameters that applied to a parameter; empty if unknown."""
    declaration = declaration_of(rank, update)
    members = declaration.details["parameters"] if declaration else []
    groups = zip(members, update.hyperparameters, strict=False)
    return next((group for names, group in groups if list(key) in names), {})


def learning_rate(rank: Rank, update: Update, key: Key) -> float:
    """0 if unknown."""
    rate = hyperparameters_of(rank, update, key).get("lr")
    return float(rate) if isinstance(rate, int | float) else 0.0
