"""Finds a rank's evaluations, their data, and what it does before it shares their results."""

from itertools import takewhile
from typing import NamedTuple

from ranktrace._analyzer.distributed.collectives import MAX_METRIC_ELEMENTS
from ranktrace._analyzer.trace.events import Event, ForwardEvent, between
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.training.data_loading import LoaderPass, content_hashes, loader_passes
from ranktrace._tracer.format.vocabulary import Kind

# After any of these, one rank may know what all have measured.
_COMBINING = ("all_reduce", "reduce", "all_gather", "gather", "all_to_all", "send", "recv")
# A decision shows within so many evaluations, and the summary of a rank stays small.
_MAX_EVALUATIONS = 256


class Validation(NamedTuple):
    """The forward passes without gradients between two training steps, and what follows them."""

    forwards: list[ForwardEvent]
    loader_pass: LoaderPass | None
    aftermath: list[Event]  # from the first of them to the next training forward pass

    @property
    def before_reduction(self) -> list[Event]:
        """The part of the aftermath in which a rank knows only its own result."""
        return list(takewhile(lambda event: not _may_combine_a_metric(event), self.aftermath))

    @property
    def step(self) -> int:
        return self.forwards[0].step

    @property
    def data(self) -> int:
        """A hash of all its inputs, in any order of the batches."""
        return hash(frozenset(content_hashes(forward) for forward in self.forwards))

    @property
    def has_distributed_sampler(self) -> bool:
        if self.loader_pass is None:
            return False
        return self.loader_pass.start.details.get("num_replicas", 1) > 1


def validations(rank: Rank) -> list[Validation]:
    """Return the evaluations that follow an update, in order."""
    passes: dict[int, LoaderPass] = {}
    for loader_pass in loader_passes(rank):
        if not loader_pass.is_training and loader_pass.batches:
            passes.setdefault(loader_pass.start.step, loader_pass)
    found = []
    for step in rank.steps[1:]:
        events = _before_training(step)
        forwards = []
        for forward in between(step.of_kind(Kind.FORWARD), before=_end_of(events)):
            if forward.subject and not forward.details["grad"]:
                forwards.append(forward)
        if not forwards:
            continue
        aftermath = list(between(events, forwards[0].seq))
        found.append(Validation(forwards, passes.get(step.number), aftermath))
        if len(found) == _MAX_EVALUATIONS:
            break
    return found


def _before_training(step: Step) -> list[Event]:
    training = [*step.training_forwards, *step.of_kind(Kind.BACKWARD)]
    if not training:
        return step.events
    return list(between(step.events, before=training[0].seq))


def _end_of(events: list[Event]) -> int:
    return events[-1].seq + 1 if events else 0


def _may_combine_a_metric(event: Event) -> bool:
    if event.kind != Kind.COLLECTIVE or event.subject not in _COMBINING:
        return False
    is_small: bool = event.details.get("elements", 0) <= MAX_METRIC_ELEMENTS
    # Inside a forward pass, FSDP gathers its weights.
    return is_small or not event.inside(Kind.FORWARD)
