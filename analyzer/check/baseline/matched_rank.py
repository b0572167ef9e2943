"""One rank of the current or the good run, seen under the current run's names.

The two runs may name a model or a parameter differently, as when one of them wraps it. With the
names translated, the `-changed` rules can extract the same facts from both and compare them.
"""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ranktrace._analyzer.compare.match_parameters import (
    FirstReading,
    ParameterMatch,
    first_readings,
    first_weights,
)
from ranktrace._analyzer.trace.events import Event, ForwardEvent
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.steps import Step, StepEnding
from ranktrace._analyzer.training.checkpoints import is_empty_optimizer_load, state_loads
from ranktrace._analyzer.training.data_loading import training_passes
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.tensor import RecordedTensor
from ranktrace._tracer.format.vocabulary import Kind, Role

# Reading inputs is costly, and a few calls of one module, line and mode show their shapes,
# dtypes and scales.
_EARLY_FORWARDS_PER_SIGNATURE = 8
# An optimizer that shards its state is among the first to be stepped.
_OPTIMIZER_STEPS_SEARCHED = 8


@dataclass(frozen=True, eq=False)
class MatchedRank:
    """A rank, with the facts about it that several `-changed` rules use."""

    run: Run
    rank: Rank
    match: ParameterMatch  # from this run's names to the current run's; empty for the current run

    def model(self, owner: str) -> str:
        """Return the current run's name for what this rank calls `owner`."""
        shared = self.rank.shared_name(owner)  # the label on which the ranks of its run agree
        return self.match.models.get(shared, shared)

    def key(self, key: TensorKey) -> TensorKey:
        """Return the current run's model and name for one of this rank's tensors."""
        owner, name = key
        shared = (self.rank.shared_name(owner), name)
        return self.match.parameters.get(shared) or (self.model(owner), name)

    def tensors(self, event: Event, role: Role) -> dict[TensorKey, RecordedTensor]:
        """Return `event.tensors(role)` under the current run's names."""
        return {self.key(key): tensor for key, tensor in event.tensors(role).items()}

    def column(self, event: Event, role: Role, field: str) -> dict[TensorKey, Any]:
        """Return `event.column(role, field)` under the current run's names."""
        return {self.key(key): value for key, value in event.column(role, field).items()}

    def callee(self, forward: ForwardEvent) -> str:
        """Return the name of the module that a forward pass calls, as `Autoencoder.encoder`."""
        return ".".join(filter(None, [self.model(forward.subject), forward.details["module"]]))

    @cached_property
    def steps(self) -> list[Step]:
        """The steps that trained, and whose trace has no gap.

        Those are the steps with a backward pass and an update. Failing that, they are the steps
        with an update, and failing that the unfinished last step, if it has a backward pass.
        """
        *finished, tail = self.rank.steps
        applied = [step for step in finished if step.ending != StepEnding.SKIPPED]
        steps = [step for step in applied if step.of_kind(Kind.BACKWARD)] or applied
        if not steps and self.rank.ended_well and tail.of_kind(Kind.BACKWARD):
            steps = [tail]  # a script that runs backward and never updates
        return [step for step in steps if not self.rank.has_gap_in(step.number)]

    @cached_property
    def weights(self) -> dict[TensorKey, FirstReading]:
        """Each weight as it was first read."""
        return {self.key(key): first for key, first in first_weights(self.rank).items()}

    @cached_property
    def buffers(self) -> dict[TensorKey, FirstReading]:
        """Each buffer as it was first read."""
        readings = first_readings(self.rank, Role.BUFFER)
        return {self.key(key): first for key, first in readings.items()}

    @cached_property
    def forwards(self) -> list[ForwardEvent]:
        """The forward passes of models, without the recomputations of activation checkpointing."""
        calls = self.rank.of_kind(Kind.FORWARD)
        return [call for call in calls if call.subject and not call.inside(Kind.BACKWARD)]

    @cached_property
    def early_forwards(self) -> list[ForwardEvent]:
        """The first few forward passes of each module, from each line and in each mode."""
        seen: Counter[object] = Counter()
        early = []
        for forward in self.forwards:
            details = forward.details
            mode = (details["grad"], details["autocast"], details["training"])
            signature = (forward.subject, details["module"], forward.stack, mode)
            seen[signature] += 1
            if seen[signature] <= _EARLY_FORWARDS_PER_SIGNATURE:
                early.append(forward)
        return early

    @cached_property
    def dataset_lengths(self) -> set[int | None]:
        """The lengths of the training datasets; None for one that has no length."""
        return {each.start.details.get("length") for each in training_passes(self.rank)}

    @cached_property
    def is_resumed(self) -> bool:
        """Whether training began with the optimizer or scheduler state of an earlier run."""
        backwards = self.rank.of_kind(Kind.BACKWARD)
        start = backwards[0].seq if backwards else math.inf
        optimizer_loads = state_loads(self.rank, "optimizer", before=start)
        if not all(map(is_empty_optimizer_load, optimizer_loads)):
            return True
        return bool(state_loads(self.rank, "scheduler", before=start))

    @cached_property
    def sharding(self) -> set[str]:
        """Signs of the framework that divides the weights or the optimizer. Empty if none does.

        The strings mean nothing by themselves: they only tell whether two runs are sharded alike.
        """
        signs: set[str] = set()
        for weight in self.weights.values():
            signs.update(name for name in ("offsets", "start") if name in weight.tensor.layout)
        for model in self.rank.of_kind(Kind.MODEL):
            if model.details["class"].startswith("FSDP"):
                signs.add("FSDP")
        for call in self.rank.of_kind(Kind.OPTIMIZER_STEP)[:_OPTIMIZER_STEPS_SEARCHED]:
            if call.subject.startswith(("Zero", "DeepSpeed")):
                signs.add(call.subject)
        return signs

    @property
    def first_seed(self) -> int | None:
        """The first seed that torch was given, if any."""
        for call in self.rank.of_kind(Kind.SEED):
            if call.subject == "torch":
                seed: int | None = call.details["seed"]
                return seed
        return None

    @cached_property
    def devices(self) -> set[str]:
        """The kinds of device that the models are on, such as `cuda`."""
        kinds: set[str] = set()
        for model in self.rank.of_kind(Kind.MODEL):
            kinds.update(device.partition(":")[0] for device in model.details["devices"])
        return kinds
