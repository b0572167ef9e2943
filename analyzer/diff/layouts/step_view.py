"""One step of a run as a single process would have seen it: whole tensors, by name."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from ranktrace._analyzer.compare.unsharded import Piece, Whole, versions
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.trace.wrapper_names import are_named_differently, without_wrappers
from ranktrace._tracer.format.reading.reader import Reading
from ranktrace._tracer.format.vocabulary import Kind, Role

_Read = Iterable[tuple[Event, Reading]]


class Tensors(NamedTuple):
    wholes: dict[str, list[Whole]]  # several where replicas disagree
    incomplete: set[str]  # their shards do not make a whole


class RunScope(NamedTuple):
    """The ranks of one side, and how its names and steps correspond to those of the other."""

    ranks: Sequence[Rank]
    is_local: bool = False  # one rank was asked for, and its shards stand for themselves
    start: int = 0
    prefix: str = ""  # of its names, which the other side lacks
    drops_wrappers: bool = False  # from its names, since only one side's trace has them

    @property
    def step_count(self) -> int:
        return min(rank.step_count for rank in self.ranks) - self.start

    @property
    def is_complete(self) -> bool:
        return self.is_local or len(self.ranks) >= max(rank.world_size for rank in self.ranks)

    def view(self, number: int) -> "StepView":
        return StepView(self, self.start + number)


def scope_of(run: Run, rank: int | None) -> RunScope:
    return RunScope(list(run.ranks.values())) if rank is None else RunScope([run.rank(rank)], True)


class StepView:
    def __init__(self, scope: RunScope, number: int) -> None:
        self.scope, self.number = scope, number
        self.steps = {rank: rank.steps[number] for rank in scope.ranks if number <= rank.step_count}
        self.rank, self.step = next(iter(self.steps.items()))

    @cached_property
    def weights_before(self) -> Tensors:
        return self._assemble(_weights_before)

    @cached_property
    def gradients(self) -> Tensors:
        found = self._assemble(_gradients)
        if self.step.updates:
            return found
        # No optimizer read them, so the program may have reduced them later.
        local = {name for name, each in found.wholes.items() if len(each) > 1}
        kept = {name: each for name, each in found.wholes.items() if name not in local}
        return Tensors(kept, found.incomplete | local)

    @cached_property
    def weights_after(self) -> Tensors:
        return self._assemble(_weights_after)

    def _assemble(self, read: Callable[[Step], _Read]) -> Tensors:
        pieces: dict[str, list[Piece]] = defaultdict(list)
        seen: set[Hashable] = set()
        for rank, step in self.steps.items():
            suffixes = _suffixes(step)
            for event, reading in read(step):
                ranks = reading.replicas
                key = (reading.owner, reading.rollup, ranks[:1], len(ranks))
                if ranks and key in seen:
                    continue
                seen.add(key)
                for name, tensor in reading.tensors().items():
                    label = name + suffixes.get((reading.owner, name), "")
                    if self.scope.drops_wrappers:
                        label = without_wrappers(label)
                    piece = Piece(rank, event, reading, tensor)
                    pieces[label.removeprefix(self.scope.prefix)].append(piece)
        wholes = {
            name: [Whole(each[-1].shape, each[-1:])] if self.scope.is_local else versions(each)
            for name, each in pieces.items()
        }
        incomplete = {name for name, each in wholes.items() if not each}
        return Tensors({name: each for name, each in wholes.items() if each}, incomplete)


def _weights_before(step: Step) -> Iterator[tuple[Event, Reading]]:
    """A compiled function hides its forward pass, and then backward reads them."""
    seen: set[str] = set()
    for event in step.training_forwards + step.of_kind(Kind.BACKWARD):
        readings = [
            reading for reading in event.readings_of(Role.WEIGHT) if reading.owner not in seen
        ]
        seen.update(reading.owner for reading in readings)
        yield from ((event, reading) for reading in readings)


def _gradients(step: Step) -> _Read:
    if not step.updates:
        last = step.of_kind(Kind.BACKWARD)[-1:]
        return [(event, reading) for event in last for reading in event.readings_of(Role.GRADIENT)]
    calls = [call for update in step.updates for call in update.inner_steps]
    return [
        (call, reading) for call in calls for reading in call.readings_of(Role.APPLIED_GRADIENT)
    ]


def _weights_after(step: Step) -> _Read:
    calls = [update.outermost_step for update in step.updates]
    return [(call, reading) for call in calls for reading in call.readings_of(Role.UPDATED_WEIGHT)]


def _suffixes(step: Step) -> dict[tuple[str, str], str]:
    """Wrappers rename a model's class, so models that share a name go by their order of use."""
    readings = [reading for _, reading in (*_weights_before(step), *_weights_after(step))]
    if len({reading.owner for reading in readings}) < 2:
        return {}
    owners: dict[str, dict[str, None]] = defaultdict(dict)
    for reading in readings:
        for owner, name in reading.column("hash"):
            owners[name][owner] = None
    return {
        (owner, name): f"#{number}"
        for name, each in owners.items()
        for number, owner in enumerate(list(each)[1:], start=2)
    }


def with_common_names(ours: RunScope, theirs: RunScope) -> tuple[RunScope, RunScope]:
    """One program may hold the model inside another module, as Lightning's `model.` shows."""
    if are_named_differently(ours.ranks[0], theirs.ranks[0]):
        ours, theirs = ours._replace(drops_wrappers=True), theirs._replace(drops_wrappers=True)
    names = [names_in(scope.view(0)) for scope in (ours, theirs)]
    for a, b in [*((a, "") for a in _prefixes(names[0])), *(("", b) for b in _prefixes(names[1]))]:
        if {name.removeprefix(a) for name in names[0]} & {n.removeprefix(b) for n in names[1]}:
            return ours._replace(prefix=a), theirs._replace(prefix=b)
    return ours, theirs


def names_in(view: StepView) -> set[str]:
    found = (view.weights_before, view.weights_after)
    return {name for each in found for name in (*each.wholes, *each.incomplete)}


def _prefixes(names: set[str]) -> list[str]:
    parts = min(names, default="").split(".")
    candidates = ("".join(f"{part}." for part in parts[:count]) for count in range(len(parts)))
    return [each for each in candidates if all(name.startswith(each) for name in names)]
