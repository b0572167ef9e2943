import math
from collections.abc import Iterator
from itertools import pairwise

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.distributed.ddp.backward_passes import wraps_of
from ranktrace._analyzer.distributed.replicas.sync_points import SyncPoint, sync_points
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.training.models import running_statistics
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.reading.reader import RecordedTensor
from ranktrace._tracer.format.vocabulary import Kind, Role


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
    reported = set()
    for replicas, history in sync_points(run).items():
        forwards = [point for point in history if point.role == Role.WEIGHT]
        found = _first_lasting(forwards) if replicas.model not in reported else None
        if found is None:
            continue
        reported.add(replicas.model)
        point, names = found
        rank, event, reading = point.first
        wraps = wraps_of(rank, reading.owner)
        remedy = "All-reduce what goes into the buffer."
        if any(call.subject == "all_reduce" for call in event.descendants(Kind.COLLECTIVE)):
            remedy = "This forward pass has an all-reduce. Update the buffer from its result alone."
        if wraps:
            remedy += " Or let DDP broadcast buffers."
        yield Fault(
            step=point.step,
            ranks=list(point.by_rank),
            tensors=names,
            message=f"The buffer {some_of(names)} changes differently on each rank, and "
            "nothing makes it equal again.",
            sites=site(event) + site(next(reversed(wraps), None), "does not broadcast it"),
            remedy=remedy,
        )


def _first_lasting(forwards: list[SyncPoint]) -> tuple[SyncPoint, list[str]] | None:
    """The forward after which some buffers part, never to be equal again."""
    rejoined: set[str] = set()
    for index, (earlier, point) in enumerate(pairwise(forwards), start=1):
        names = [name for name in _parted(earlier, point) if name not in rejoined]
        rejoined.update(n for n in names if any(_agree(m, n) for m in forwards[index:]))
        if lasting := [name for name in names if name not in rejoined]:
            return earlier, lasting
    return None


def _buffers(point: SyncPoint) -> list[dict[str, RecordedTensor]]:
    """Of each rank."""
    return [
        {name: tensor for (_, name), tensor in event.tensors(Role.BUFFER, reading.owner).items()}
        for _, event, reading in point.by_rank.values()
    ]


def _agree(point: SyncPoint, name: str) -> bool:
    hashes = [each[name].hash for each in _buffers(point) if name in each]
    return len(hashes) > 1 and len(set(hashes)) == 1


def _parted(earlier: SyncPoint, point: SyncPoint) -> list[str]:
    if point.has_equal_buffers:
        return []
    rank, owner = point.holder
    wraps = wraps_of(rank, owner)
    if any(wrap.details["broadcast_buffers"] for wrap in wraps):
        return []
    statistics = running_statistics(rank, owner)
    before, everyones = _buffers(earlier)[0], _buffers(point)
    return [
        name
        for name, tensor in everyones[0].items()
        if name not in statistics
        and "float" in tensor.layout["dtype"]
        and math.prod(tensor.layout["shape"]) > 1
        and before.get(name, tensor).hash != tensor.hash
        and all(name in each and each[name].layout == tensor.layout for each in everyones)
        and not _agree(point, name)
    ]
