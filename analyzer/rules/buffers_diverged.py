"""Finds buffers of replicated models that come to differ between ranks, and stay different."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.distributed.ddp.backward_passes import wraps_of
from ranktrace._analyzer.distributed.replicas.sync_points import SyncPoint, sync_points
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site, site_of_last
from ranktrace._analyzer.training.models import running_statistics
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.tensor import RecordedTensor
from ranktrace._tracer.format.vocabulary import Kind, Role


class _BufferDrift(NamedTuple):
    forward: SyncPoint  # the forward pass that changes the buffers differently
    names: list[str]


@rule(
    "buffers-diverged",
    Category.REPLICA,
    Severity.WARNING,
    needs=[needs.two_replicas],
    explained_by=[
        "replicas-diverged",
        "ddp-wrapper-bypassed",
        "update-after-no-sync",
        "gradients-differ",
    ],
)
def check(run: Run) -> Iterator[Fault]:
    """A buffer of a replicated model changes in training, and differently on each rank.

    **Why it matters.** Each rank then runs a model of its own under the same weights, and a
    checkpoint holds one rank's buffer.

    ```python
    self.codebook.lerp_(centres_of_this_ranks_batch, 0.01)
    ```

    **Fix.** All-reduce the statistics before they go into the buffer.

    **Not reported.** Normalisation statistics, buffers that DDP broadcasts before each forward pass
    or that the program makes equal later, single numbers such as meters, and caches whose shapes
    differ.
    """
    reported_models = set()
    for replicas, points in sync_points(run).items():
        if replicas.model in reported_models:
            continue
        forwards = [point for point in points if point.role == Role.WEIGHT]
        if drift := _first_lasting_drift(forwards):
            reported_models.add(replicas.model)
            yield _report(drift)


def _report(drift: _BufferDrift) -> Fault:
    rank, forward, reading = drift.forward.first
    wraps = wraps_of(rank, reading.owner)
    remedy = "All-reduce what goes into the buffer."
    if any(call.subject == "all_reduce" for call in forward.descendants(Kind.COLLECTIVE)):
        remedy = "This forward pass has an all-reduce. Update the buffer from its result alone."
    if wraps:
        remedy += " Or let DDP broadcast buffers."
    return Fault(
        step=drift.forward.step,
        ranks=drift.forward.ranks,
        tensors=drift.names,
        message=f"The buffer {some_of(drift.names)} changes differently on each rank, and "
        "nothing makes it equal again.",
        sites=site(forward) + site_of_last(wraps, "does not broadcast it"),
        remedy=remedy,
    )


def _first_lasting_drift(forwards: list[SyncPoint]) -> _BufferDrift | None:
    """Find the first forward pass after which some buffers differ, never to be equal again."""
    equal_again: set[str] = set()
    for index, (previous, forward) in enumerate(pairwise(forwards), start=1):
        lasting = []
        for name in _changed_differently(previous, forward):
            if name in equal_again or any(_is_equal(later, name) for later in forwards[index:]):
                equal_again.add(name)
            else:
                lasting.append(name)
        if lasting:
            return _BufferDrift(previous, lasting)
    return None


def _changed_differently(previous: SyncPoint, forward: SyncPoint) -> list[str]:
    """Return the buffers that have changed since the previous forward pass, and now differ."""
    if forward.has_equal_buffers:
        return []
    rank, owner = forward.holder
    if any(wrap.details["broadcast_buffers"] for wrap in wraps_of(rank, owner)):
        return []
    statistics = running_statistics(rank, owner)
    before = _buffers_of_each_rank(previous)[0]
    of_each_rank = _buffers_of_each_rank(forward)
    names = []
    for name, tensor in of_each_rank[0].items():
        has_changed = name in before and before[name].hash != tensor.hash
        if not has_changed or name in statistics or _is_meter(tensor):
            continue
        layouts = [buffers[name].layout for buffers in of_each_rank if name in buffers]
        has_one_layout = layouts.count(tensor.layout) == len(of_each_rank)
        if has_one_layout and not _is_equal(forward, name):
            names.append(name)
    return names


def _is_meter(buffer: RecordedTensor) -> bool:
    """Return whether a buffer holds integers or a single number.

    Such buffers count or log something, and each rank may have its own.
    """
    return "float" not in buffer.layout["dtype"] or math.prod(buffer.layout["shape"]) <= 1


def _buffers_of_each_rank(forward: SyncPoint) -> list[dict[str, RecordedTensor]]:
    of_each_rank = []
    for _, event, reading in forward.by_rank.values():
        buffers = event.tensors(Role.BUFFER, reading.owner)
        of_each_rank.append({name: tensor for (_, name), tensor in buffers.items()})
    return of_each_rank


def _is_equal(forward: SyncPoint, name: str) -> bool:
    hashes = [buffers[name].hash for buffers in _buffers_of_each_rank(forward) if name in buffers]
    return len(hashes) > 1 and len(set(hashes)) == 1
