"""What each update did to each parameter."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import Event, hashes_of, keys_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.updates import Update
from ranktrace._tracer.format.reading.digests import Digest, TensorSet
from ranktrace._tracer.format.reading.reader import TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role


@dataclass(frozen=True, slots=True)
class UpdateEffect:
    update: Update
    held: frozenset[TensorKey]  # the parameters that the optimizer has
    with_gradient: frozenset[TensorKey]  # even one of zeros
    with_nonzero_gradient: frozenset[TensorKey]  # those whose gradient is finite and not zero
    unmoved: frozenset[TensorKey]  # those of them that kept their bits


class _Weights:
    """Their latest hashes. Most readings have the tensors of the last, and replace it."""

    def __init__(self) -> None:
        self._digests: dict[TensorSet, Digest] = {}  # the latest last

    def see(self, digests: Iterable[Digest]) -> None:
        for digest in digests:
            self._digests.pop(digest.contents, None)
            self._digests[digest.contents] = digest

    def see_if_unknown(self, digests: Iterable[Digest]) -> None:
        known = list(self._digests.values())
        self._digests = {}
        self.see([*digests, *known])

    def kept_by(self, digests: Sequence[Digest]) -> Iterable[TensorKey]:
        latest = next(reversed(self._digests.values()), None)
        if latest and len(digests) == 1 and digests[0].contents is latest.contents:
            return compress(latest.contents.keys, (digests[0].hashes == latest.hashes).tobytes())
        before = hashes_of(self._digests.values())
        return [key for key, each in hashes_of(digests).items() if each == before.get(key)]


@cached
def update_effects(rank: Rank) -> list[UpdateEffect]:
    """Of the updates that ran and whose tensors the trace holds."""
    found: list[UpdateEffect] = []
    weights = _Weights()
    sets: dict[frozenset[TensorKey], frozenset[TensorKey]] = {}  # most steps have the same ones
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
                broken, with_nonzero_gradient = (
                    keys_of(applied, "nonfinite"),
                    keys_of(applied, "nonzero"),
                )
                # A fused optimizer skips the whole update if one gradient is not finite.
                unmoved = with_nonzero_gradient.intersection(
                    () if broken else weights.kept_by(updated)
                )
                parts = (
                    held,
                    keys_of(applied, "keys"),
                    with_nonzero_gradient - broken if broken else with_nonzero_gradient,
                    unmoved,
                )
                found.append(UpdateEffect(update, *[sets.setdefault(part, part) for part in parts]))
            weights.see(updated)
    return found


def optimizer_declaration(rank: Rank, update: Update) -> Event | None:
    """The event that introduces the update's optimizer. Its line is the constructor's."""
    real = update.inner_steps[:1]
    events = reversed(rank.of_kind(Kind.OPTIMIZER))
    return next((e for e in events for s in real if e.subject == s.subject and e.seq < s.seq), None)


def hyperparameters_of(rank: Rank, update: Update, key: TensorKey) -> dict[str, Any]:
    """The hyperparameters that applied to a parameter; empty if unknown."""
    declaration = optimizer_declaration(rank, update)
    members = declaration.details["parameters"] if declaration else []
    groups = zip(members, update.hyperparameters, strict=False)
    return next((group for names, group in groups if list(key) in names), {})


def learning_rate(rank: Rank, update: Update, key: TensorKey) -> float:
    """0 if unknown."""
    rate = hyperparameters_of(rank, update, key).get("lr")
    return float(rate) if isinstance(rate, int | float) else 0.0
