"""One rank of either run, with its models and tensors under the names of the run that is judged."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ranktrace._analyzer.compare.match_parameters import (
    ParameterMatch,
    first_readings,
    first_weights,
)
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.steps import Step, StepEnding
from ranktrace._analyzer.training.checkpoints import state_loads
from ranktrace._analyzer.training.data_loading import loader_passes
from ranktrace._tracer.format.reading.reader import RecordedTensor, TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role

_CALLS_OF_A_KIND = 8


@dataclass(frozen=True, eq=False)
class MatchedRank:
    run: Run
    rank: Rank
    match: ParameterMatch  # empty on the side that is judged

    def model(self, owner: str) -> str:
        shared = self.rank.shared_name(owner)
        return self.match.models.get(shared, shared)

    def key(self, key: TensorKey) -> TensorKey:
        owner, name = key
        shared = (self.rank.shared_name(owner), name)
        return self.match.parameters.get(shared) or (self.model(owner), name)

    def tensors(self, event: Event, role: Role) -> dict[TensorKey, RecordedTensor]:
        return {self.key(key): tensor for key, tensor in event.tensors(role).items()}

    def column(self, event: Event, role: Role, field: str) -> dict[TensorKey, Any]:
        return {self.key(key): value for key, value in event.column(role, field).items()}

    def callee(self, forward: Event) -> str:
        """`Autoencoder.encoder`."""
        return ".".join(filter(None, [self.model(forward.subject), forward.details["module"]]))

    @cached_property
    def steps(self) -> list[Step]:
        """Those that trained and were seen whole. A script's only backward stands in for one."""
        *steps, tail = self.rank.steps
        steps = [s for s in steps if s.ending != StepEnding.SKIPPED]
        steps = [s for s in steps if s.of_kind(Kind.BACKWARD)] or steps
        if not steps and self.rank.ended_well and tail.of_kind(Kind.BACKWARD):
            steps = [tail]
        return [step for step in steps if not self.rank.has_gap_in(step.number)]

    @cached_property
    def weights(self) -> dict[TensorKey, tuple[RecordedTensor, Event]]:
        """As first seen."""
        return {self.key(key): seen for key, seen in first_weights(self.rank).items()}

    @cached_property
    def buffers(self) -> dict[TensorKey, tuple[RecordedTensor, Event]]:
        return {self.key(key): seen for key, seen in first_readings(self.rank, Role.BUFFER).items()}

    @cached_property
    def forwards(self) -> list[Event]:
        """Of models, and no recomputations."""
        forwards = self.rank.of_kind(Kind.FORWARD)
        return [each for each in forwards if each.subject and not each.inside(Kind.BACKWARD)]

    @cached_property
    def early_forwards(self) -> list[Event]:
        """The first few of each kind: from each line, and in each mode."""
        kinds: dict[object, list[Event]] = {}
        for each in self.forwards:
            mode = [each.details[name] for name in ("module", "grad", "autocast", "training")]
            kinds.setdefault((each.subject, each.stack, *mode), []).append(each)
        early = (each for calls in kinds.values() for each in calls[:_CALLS_OF_A_KIND])
        return sorted(early, key=lambda each: each.seq)

    @cached_property
    def dataset_lengths(self) -> set[int | None]:
        passes = loader_passes(self.rank)
        return {each.start.details.get("length") for each in passes if each.is_training}

    @cached_property
    def is_resumed(self) -> bool:
        """Whether it began with the optimizer or the scheduler of an earlier run."""
        first = next(self.events(Kind.BACKWARD), None)
        before = first.seq if first else float("inf")
        states = state_loads(self.rank, "optimizer", before=before)
        is_trained = any(load.details.get("updates") != 0 for load in states)
        return is_trained or bool(state_loads(self.rank, "scheduler", before=before))

    @cached_property
    def sharding(self) -> set[str]:
        """Signs of the framework that divides the weights or the optimizer, if one does."""
        layouts = [tensor.layout for tensor, _ in self.weights.values()]
        classes = [model.details["class"] for model in self.events(Kind.MODEL)]
        steps = self.rank.of_kind(Kind.OPTIMIZER_STEP)[:8]
        return (
            {sign for layout in layouts for sign in ("offsets", "start") if sign in layout}
            | {"FSDP" for name in classes if name.startswith("FSDP")}
            | {each.subject for each in steps if each.subject.startswith(("Zero", "DeepSpeed"))}
        )

    @property
    def first_seed(self) -> int | None:
        seeds = (each for each in self.events(Kind.SEED) if each.subject == "torch")
        return next((each.details["seed"] for each in seeds), None)

    @cached_property
    def devices(self) -> set[str]:
        models = self.rank.of_kind(Kind.MODEL)
        return {each.partition(":")[0] for model in models for each in model.details["devices"]}

    def events(self, kind: Kind) -> Iterator[Event]:
        return iter(self.rank.of_kind(kind))
