"""Works out what each forward pass is for: training, a teacher, generation or evaluation.

The purpose comes from the data and the order of calls, and never from `train()` or `eval()`.
It is an inference. Sampling that keeps its input's shape, as diffusion does, counts as evaluation,
and so does a rollout in reinforcement learning. A copy of the model that is evaluated in every step
on fresh inputs, without a loader, counts as a teacher: a target network looks the same.

`evaluations.py` answers a narrower question: where a trained model surely sees held-out data.
"""

import math
from enum import StrEnum
from typing import NamedTuple

from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import Event, keys_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.training.data_loading import LoadedBatch, LoaderPass, loader_passes
from ranktrace._analyzer.training.forward_passes import ForwardPass, forward_passes_in
from ranktrace._analyzer.training.model_copies import model_copies
from ranktrace._analyzer.training.update_effects import trained_models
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
        elif training.feeds_loss(forward):
            purposes[forward] = ForwardPurpose.TEACHER
        else:
            purposes[forward] = ForwardPurpose.EVALUATION
    return purposes


class _StepTraining:
    """The forward passes of a step that learn, and those that serve them."""

    def __init__(self, rank: Rank, step: Step, forwards: list[ForwardPass]) -> None:
        self._rank = rank
        self._step = step
        self._sources = _data_sources(rank)
        # Gradients from `autograd.grad()` show no backward pass, so updates count too.
        uses = step.of_kind(Kind.BACKWARD, Kind.OPTIMIZER_STEP)
        self._end = uses[-1].seq if uses else -1
        self.learning = self._learning(forwards)
        self._start = min((forward.event.seq for forward in self.learning), default=math.inf)
        self._inputs: set[int] = set()
        for forward in self.learning:
            self._inputs.update(forward.event.hashes(Role.INPUT).values())

    def feeds_loss(self, forward: ForwardPass) -> bool:
        """Return whether a pass that learns nothing is likely to feed the step's loss."""
        if not self._may_reach_loss(forward):
            return False
        if forward.event.seq > self._start:
            return True
        # It precedes the training pass, so it may as well evaluate the previous step.
        if source := self._sources.get(forward.event):
            return not self._is_run_through_beforehand(source.loader_pass)
        if not self._inputs.isdisjoint(forward.event.hashes(Role.INPUT).values()):
            return True
        copies = {each.copy.model.label for each in model_copies(self._rank)}
        return forward.model in copies and self._recurs_with_other_inputs(forward)

    def _learning(self, forwards: list[ForwardPass]) -> set[ForwardPass]:
        models = self._learning_models({forward.model for forward in forwards})
        # Reentrant checkpointing turns gradients off for the first of its two calls.
        recomputed = {forward.event.name for forward in forwards if forward.is_recomputation}
        learning = set()
        for forward in forwards:
            builds_graph = forward.grad_enabled or forward.event.name in recomputed
            if builds_graph and forward.model in models and self._may_reach_loss(forward):
                learning.add(forward)
        return learning

    def _learning_models(self, called: set[str]) -> set[str]:
        """Return the called models that get gradients, and that an optimizer trains.

        If either filter leaves no model, it is ignored: a framework may keep its gradients where
        the trace does not show them, and an optimizer may hold master copies or be missing.
        """
        with_gradients: set[str] = set()
        for backward in self._step.of_kind(Kind.BACKWARD):
            keys = keys_of(backward.digests(Role.GRADIENT), "keys")
            with_gradients.update(owner for owner, _ in keys)
        models = (called & with_gradients) or called
        return (models & trained_models(self._rank)) or models

    def _may_reach_loss(self, forward: ForwardPass) -> bool:
        source = self._sources.get(forward.event)
        return forward.event.seq < self._end and (source is None or source.batch.is_trained_on)

    def _is_run_through_beforehand(self, loader_pass: LoaderPass) -> bool:
        """Return whether a whole pass of several batches lies before the step's training.

        With prefetching, the training pass follows a validation's last batch with no batch between.
        """
        batches = loader_pass.batches
        if not loader_pass.is_exhausted or len(batches) < 2:
            return False
        return loader_pass.start.step == self._step.number and batches[-1].event.seq < self._start

    def _recurs_with_other_inputs(self, forward: ForwardPass) -> bool:
        """Return whether the same line calls the model on other data in a neighbouring step.

        Targets are computed anew for each batch, while an evaluation repeats its inputs.
        """
        number = self._step.number
        call = forward.event
        for step in self._rank.steps[max(number - 1, 0) : number + 2]:
            if step.number == number:
                continue
            for other in step.of_kind(Kind.FORWARD):
                if other.subject == call.subject and other.stack == call.stack:
                    return ForwardPass(other).data_hashes != forward.data_hashes
        return False


class _DataSource(NamedTuple):
    loader_pass: LoaderPass
    batch: LoadedBatch


@cached
def _data_sources(rank: Rank) -> dict[Event, _DataSource]:
    """Return the batch that each forward pass follows, where one does."""
    sources: dict[Event, _DataSource] = {}
    for loader_pass in loader_passes(rank):
        for batch in loader_pass.batches:
            for forward in batch.forwards:
                sources[forward] = _DataSource(loader_pass, batch)
    return sources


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
