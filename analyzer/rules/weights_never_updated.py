"""Finds a loop that computes and clears gradients, and in which no weight ever changes."""

from collections.abc import Iterator
from itertools import pairwise

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, per_rank, rule
from ranktrace._analyzer.trace.events import between
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site, site_of_first
from ranktrace._analyzer.training.autograd_graphs import autograd_graphs
from ranktrace._tracer.format.step_boundaries import reaches_inputs
from ranktrace._tracer.format.vocabulary import Kind, Role

# A program may try a few passes before it trains, as to find the largest batch that fits.
_MIN_ERASED_PASSES = 6


@rule(
    "weights-never-updated",
    Category.UPDATE,
    Severity.WARNING,
    needs=[needs.backward],
    silence_needs=[needs.gradient_values, needs.forward],
    also_reads=[Probe.MODULES],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """Gradients are computed and cleared again and again, and no weight ever changes.

    **Why it matters.** The model is not trained. `optimizer.step()` is missing or lies in a branch
    that is never taken, or an update by hand binds a new tensor.

    ```python
    loss.backward()
    optimizer.step  # is not called
    optimizer.zero_grad()
    ```

    **Fix.** Call `optimizer.step()` after backward, or update the parameters in place.

    **Not reported.** Models in eval mode, gradients of inputs, as for saliency or an attack, a long
    accumulation, and sharded models. It is `info` if no optimizer clears the gradients, since the
    program may only measure them.
    """
    if rank.updates or _keeps_gradients(rank):
        return
    backwards = [each for each in rank.of_kind(Kind.BACKWARD) if each.nonzero(Role.GRADIENT)]
    erased = 0
    for earlier, later in pairwise(backwards):
        is_same_model = not earlier.nonzero(Role.GRADIENT).isdisjoint(later.nonzero(Role.GRADIENT))
        if is_same_model and not later.nonzero(Role.CARRIED_GRADIENT):
            erased += 1
    if erased < _MIN_ERASED_PASSES or not _is_in_train_mode(rank) or _changes_weights(rank):
        return
    if any(reaches_inputs(graph.nodes) for graph in autograd_graphs(rank)):
        return
    clears = between(rank.of_kind(Kind.ZERO_GRAD), backwards[0].seq)
    yield Fault(
        step=backwards[0].step,
        ranks=[rank.number],
        message="These gradients are cleared again and again, and no weight changes.",
        sites=site(backwards[0], "is followed by no update") + site_of_first(clears, "clears them"),
        consequence=f"As a result {len(backwards):,} backward passes trained nothing.",
        remedy="Call optimizer.step() after backward, or update the parameters in place.",
        severity=None if clears else Severity.INFO,
    )


def _is_in_train_mode(rank: Rank) -> bool:
    for forward in rank.of_kind(Kind.FORWARD):
        if forward.subject and forward.details["grad"] and forward.details["training"]:
            return True
    return False


def _changes_weights(rank: Rank) -> bool:
    """Return whether any model has other weights at one forward pass than at an earlier one."""
    first_rollups: dict[object, int] = {}
    for forward in rank.of_kind(Kind.FORWARD):
        for reading in forward.readings_of(Role.WEIGHT):
            if first_rollups.setdefault(reading.slot, reading.rollup) != reading.rollup:
                return True
    return False


def _keeps_gradients(rank: Rank) -> bool:
    """Return whether a framework may accumulate gradients somewhere else than in `.grad`."""
    backwards = rank.of_kind(Kind.BACKWARD)
    if backwards and any(each.contents.has_shards for each in backwards[0].digests(Role.GRADIENT)):
        return True
    calls = rank.of_kind(Kind.FRAMEWORK_BACKWARD)
    return any(call.details.get("keeps_gradients") for call in calls)
