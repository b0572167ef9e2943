"""Shows one step of a run as a single process would have seen it: whole tensors, by name.

`RunScope` is the part of a run that is one side of a diff, and `StepView` is one of its steps.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from ranktrace._analyzer.compare.match_parameters import Renaming, Shapes, match_parameters
from ranktrace._analyzer.compare.unsharded import TensorShard, UnshardedTensor, assemble
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.trace.wrapper_names import are_named_differently, without_wrappers
from ranktrace._tracer.format.reading.reader import Reading, TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role

_Readings = Iterator[tuple[Event, Reading]]


class AssembledTensors(NamedTuple):
    """The weights or the gradients of one step, put together from all ranks."""

    versions: dict[str, list[UnshardedTensor]]  # a name has several where replicas disagree
    incomplete: set[str]  # the names whose shards do not make a whole

    def first_versions(self) -> dict[str, UnshardedTensor]:
        """Return each tensor as the lowest ranks hold it."""
        return {name: versions[0] for name, versions in self.versions.items()}


class RunScope(NamedTuple):
    """The ranks of one side, and how its names and steps correspond to those of the other side."""

    ranks: Sequence[Rank]  # in the order of their numbers
    is_one_rank: bool = False  # one rank was asked for, so its shards stand for themselves
    start: int = 0  # its step that corresponds to the other side's first
    prefix: str = ""  # of its names, which the other side lacks
    drops_wrappers: bool = False  # from its names, since only one side's trace has them

    @property
    def step_count(self) -> int:
        """How many steps all its ranks have finished, from `start` on."""
        return min(rank.step_count for rank in self.ranks) - self.start

    @property
    def world_size(self) -> int:
        return max(rank.world_size for rank in self.ranks)

    @property
    def is_complete(self) -> bool:
        """Whether no rank's trace is missing."""
        return self.is_one_rank or len(self.ranks) >= self.world_size

    def rank(self, number: int) -> Rank:
        """Return the rank with this number, which must be one of its own."""
        return self.ranks[bisect_left(self.ranks, number, key=lambda rank: rank.number)]

    def view(self, offset: int) -> "StepView":
        """Return the step that comes `offset` steps after `start`."""
        return StepView(self, self.start + offset)


def scope_of(run: Run, rank: int | None) -> RunScope:
    """Return the scope of one rank of a run, or with None of all."""
    if rank is None:
        return RunScope(list(run.ranks.values()))
    return RunScope([run.rank(rank)], is_one_rank=True)


def with_common_names(ours: RunScope, theirs: RunScope) -> tuple[RunScope, RunScope]:
    """Return the two scopes so adjusted that their views give the same parameter the same name."""
    if are_named_differently(ours.ranks[0], theirs.ranks[0]):
        ours, theirs = ours._replace(drops_wrappers=True), theirs._replace(drops_wrappers=True)
    match = match_parameters(ours.view(0).shapes, theirs.view(0).shapes, Renaming.PREFIX)
    return ours._replace(prefix=match.our_prefix), theirs._replace(prefix=match.their_prefix)


class StepView:
    """One step of all ranks of a scope. `rank` and `step` are those of the lowest that has it."""

    def __init__(self, scope: RunScope, number: int) -> None:
        self.scope = scope
        self.number = number
        self.steps = {rank: rank.steps[number] for rank in scope.ranks if number <= rank.step_count}
        self.rank, self.step = next(iter(self.steps.items()))

    @cached_property
    def weights_before(self) -> AssembledTensors:
        """The weights with which the step began."""
        return self._assemble(_weights_before)

    @cached_property
    def gradients(self) -> AssembledTensors:
        """The gradients that the step applied, or without an optimizer those that it ended with."""
        found = self._assemble(_gradients)
        if self.step.updates:
            return found
        # No optimizer read them, so where ranks disagree the program may have reduced them later.
        unreduced = {name for name, versions in found.versions.items() if len(versions) > 1}
        agreed = {name: each for name, each in found.versions.items() if name not in unreduced}
        return AssembledTensors(agreed, found.incomplete | unreduced)

    @cached_property
    def weights_after(self) -> AssembledTensors:
        """The weights that the step's optimizers hold, after their updates."""
        return self._assemble(_weights_after)

    @property
    def shapes(self) -> Shapes:
        """The shapes of all weights that the step read. Incomplete ones have an empty shape."""
        shapes: dict[str, tuple[int, ...]] = {}
        for weights in (self.weights_after, self.weights_before):
            shapes |= dict.fromkeys(weights.incomplete - shapes.keys(), ())
            shapes |= {name: tuple(each[0].shape) for name, each in weights.versions.items()}
        return shapes

    def _assemble(self, readings_in: Callable[[Step], _Readings]) -> AssembledTensors:
        found = AssembledTensors({}, set())
        for name, shards in self._shards_by_name(readings_in).items():
            if self.scope.is_one_rank:
                found.versions[name] = [UnshardedTensor(shards[-1].shape, [shards[-1]])]
            elif versions := assemble(shards):
                found.versions[name] = versions
            else:
                found.incomplete.add(name)
        return found

    def _shards_by_name(
        self, readings_in: Callable[[Step], _Readings]
    ) -> dict[str, list[TensorShard]]:
        shards: dict[str, list[TensorShard]] = defaultdict(list)
        seen: set[Hashable] = set()  # a declared replica with the same values adds nothing
        for rank, step in self.steps.items():
            suffixes = _model_suffixes(step)
            for event, reading in readings_in(step):
                replicas = reading.replicas
                identity = (reading.owner, reading.rollup, replicas[:1], len(replicas))
                if replicas and identity in seen:
                    continue
                seen.add(identity)
                for name, tensor in reading.tensors().items():
                    label = name + suffixes.get((reading.owner, name), "")
                    if self.scope.drops_wrappers:
                        label = without_wrappers(label)
                    label = label.removeprefix(self.scope.prefix)
                    shards[label].append(TensorShard(rank, event, reading, tensor))
        return shards


def _weights_before(step: Step) -> _Readings:
    """Yield each model's first reading. If compilation hides the forward, backward has it."""
    seen_models: set[str] = set()
    for event in step.training_forwards + step.of_kind(Kind.BACKWARD):
        readings = [
            each for each in event.readings_of(Role.WEIGHT) if each.owner not in seen_models
        ]
        for reading in readings:
            seen_models.add(reading.owner)
            yield event, reading


def _gradients(step: Step) -> _Readings:
    for update in step.updates:
        for call in update.inner_steps:
            yield from _readings_of(call, Role.APPLIED_GRADIENT)
    if not step.updates and (backwards := step.of_kind(Kind.BACKWARD)):
        yield from _readings_of(backwards[-1], Role.GRADIENT)


def _weights_after(step: Step) -> _Readings:
    for update in step.updates:
        yield from _readings_of(update.outermost_step, Role.UPDATED_WEIGHT)


def _readings_of(event: Event, role: Role) -> _Readings:
    for reading in event.readings_of(role):
        yield event, reading


def _model_suffixes(step: Step) -> dict[TensorKey, str]:
    """Return `#2`, `#3` and so on for the parameters whose name an earlier model has too.

    Wrappers rename a model's class, so models are told apart by their order of use.
    """
    readings = [reading for _, reading in (*_weights_before(step), *_weights_after(step))]
    if len({reading.owner for reading in readings}) < 2:
        return {}
    models_by_name: dict[str, list[str]] = defaultdict(list)
    suffixes = {}
    for reading in readings:
        for model, name in reading.column("hash"):
            models = models_by_name[name]
            if model in models:
                continue
            models.append(model)
            if len(models) > 1:
                suffixes[model, name] = f"#{len(models)}"
    return suffixes
