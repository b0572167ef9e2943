"""Works out what each forward pass is for: training, a teacher, generation or evaluation.

The purpose comes from the data and the order of calls, and never from `train()` or `eval()`. So a
rule can compare a pass's mode with its purpose:

    for forward, purpose in forward_purposes(rank, step).items():
        if purpose == ForwardPurpose.TEACHER and forward.dropout_layers_in_train_mode:
            ...

It is an inference. Sampling that keeps its input's shape, as diffusion does, counts as evaluation,
and so does a rollout in reinforcement learning.
"""

import math
from enum import StrEnum

from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import BackwardEvent, Event, keys_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.training.data_loading import LoadedBatch, loader_passes
from ranktrace._analyzer.training.forward_passes import ForwardPass, forward_passes_in
from ranktrace._analyzer.training.model_copies import CopyKind, model_copies
from ranktrace._tracer.format.vocabulary import Kind, Role

# Two calls whose lengths differ by one token may be two validation batches, by chance.
_MIN_GENERATION_CALLS = 3


class ForwardPurpose(StrEnum):
    """What a forward pass of a model is for."""

    TRAINING = "training"  # a backward pass follows, and trains this model
    RECOMPUTATION = "recomputation"  # activation checkpointing runs it again inside backward
    TEACHER = "teacher"  # gives targets or features for the loss, and learns nothing from it
    GENERATION = "generation"  # decodes token by token
    EVALUATION = "evaluation"  # any other: its result does not reach a loss


def forward_purposes(rank: Rank, step: Step) -> dict[ForwardPass, ForwardPurpose]:
    """Return the purpose of each forward pass of a model in a step, in order.

    Modules without parameters, such as losses, are left out.
    """
    forwards = [forward for forward in forward_passes_in(step) if forward.model]
    generating = _generating(forwards)
    training = _StepTraining(rank, step, forwards)
    purposes = {}
    for forward in forwards:
        if forward.is_recomputation:
            purposes[forward] = ForwardPurpose.RECOMPUTATION
        elif forward in generating:
            purposes[forward] = ForwardPurpose.GENERATION
        elif forward in training.learning:
            purposes[forward] = ForwardPurpose.TRAINING
        elif training.is_served_by(forward):
            purposes[forward] = ForwardPurpose.TEACHER
        else:
            purposes[forward] = ForwardPurpose.EVALUATION
    return purposes


class _StepTraining:
    """The part of a step that leads to its backward passes."""

    def __init__(self, rank: Rank, step: Step, forwards: list[ForwardPass]) -> None:
        backwards = step.of_kind(Kind.BACKWARD)
        self._end = backwards[-1].seq if backwards else -1
        self._batches = _batches_by_forward(rank)
        self._copies = model_copies(rank)
        self.learning = self._learning(forwards, backwards)
        self._start = min((forward.event.seq for forward in self.learning), default=math.inf)
        self._inputs: set[int] = set()
        for forward in self.learning:
            self._inputs.update(forward.event.hashes(Role.INPUT).values())

    def is_served_by(self, forward: ForwardPass) -> bool:
        """Return whether a pass that learns nothing is likely to feed the step's loss."""
        if not self._may_reach_loss(forward):
            return False
        if forward.event.seq > self._start or forward.event in self._batches:
            return True
        # Before the training pass and without a loader, it may still evaluate the last step.
        if not self._inputs.isdisjoint(forward.event.hashes(Role.INPUT).values()):
            return True
        copy = self._copies.get(forward.model)
        return copy is not None and copy.kind != CopyKind.MOVING_AVERAGE

    def _learning(
        self, forwards: list[ForwardPass], backwards: list[BackwardEvent]
    ) -> set[ForwardPass]:
        with_gradients: set[str] = set()
        for backward in backwards:
            keys = keys_of(backward.digests(Role.GRADIENT), "keys")
            with_gradients.update(owner for owner, _ in keys)
        # Reentrant checkpointing turns gradients off for the first of its two calls.
        recomputed = {(f.model, f.module_path) for f in forwards if f.is_recomputation}
        learning = set()
        for forward in forwards:
            builds_graph = (
                forward.grad_enabled or (forward.model, forward.module_path) in recomputed
            )
            # A framework may keep all gradients where the trace does not show them.
            gets_gradients = forward.model in with_gradients or not with_gradients
            if builds_graph and gets_gradients and self._may_reach_loss(forward):
                learning.add(forward)
        return learning

    def _may_reach_loss(self, forward: ForwardPass) -> bool:
        batch = self._batches.get(forward.event)
        return forward.event.seq < self._end and (batch is None or batch.is_trained_on)


@cached
def _batches_by_forward(rank: Rank) -> dict[Event, LoadedBatch]:
    """Return the batch that each forward pass follows, where one does."""
    batches: dict[Event, LoadedBatch] = {}
    for loader_pass in loader_passes(rank):
        for batch in loader_pass.batches:
            batches |= dict.fromkeys(batch.forwards, batch)
    return batches


def _generating(forwards: list[ForwardPass]) -> set[ForwardPass]:
    """Return the passes that belong to a chain in which each decodes one more token."""
    chains: list[list[ForwardPass]] = []
    for forward in forwards:
        if forward.grad_enabled:
            continue
        if chains and _decodes_next_token(chains[-1], forward):
            chains[-1].append(forward)
        else:
            chains.append([forward])
    generating = set()
    for calls in chains:
        if len(calls) >= _MIN_GENERATION_CALLS:
            generating.update(calls)
    return generating


def _decodes_next_token(earlier: list[ForwardPass], forward: ForwardPass) -> bool:
    """Return whether the input is one token longer, or with a cache one token after a prompt."""
    length = _token_count(forward)
    previous_length = _token_count(earlier[-1])
    if forward.model != earlier[-1].model or not length or not previous_length:
        return False
    return length == previous_length + 1 or (length == 1 and _token_count(earlier[0]) > 1)


def _token_count(forward: ForwardPass) -> int:
    """Return the length of the first input of token ids, shaped (batch, length), or else 0."""
    for digest in forward.event.digests(Role.INPUT):
        for layout in digest.contents.layouts:
            if layout["dtype"] in ("int64", "int32") and len(layout["shape"]) == 2:
                return int(layout["shape"][1])
    return 0
