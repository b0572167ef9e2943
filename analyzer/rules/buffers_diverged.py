import math
from collections.abc import Iterator
from itertools import pairwise

from tracer.format.vocabulary import Kind, Role

from .. import needs
from ..finding import Category, Fault, Severity, site
from ..replicas import Moment, moments
from ..rule import rule
from ..run import Run
from ..words import some_of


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

    **Not reported.** Normalisation statistics, buffers that DDP broadcasts before each forward
    pass, single numbers such as meters, and caches whose shapes differ.
    """
    reported = set()
    for replicas, history in moments(run).items():
        sightings = [moment for moment in history if moment.role == Role.WEIGHT]
        for earlier, moment in pairwise(sightings) if replicas.model not in reported else ():
            if names := _parted(earlier, moment):
                reported.add(replicas.model)
                rank, event, reading = earlier.first
                wraps = [
                    w for w in rank.of_kind(Kind.DDP_WRAP) if w.details["model"] == reading.owner
                ]
                yield Fault(
                    step=earlier.step,
                    ranks=list(moment.sightings),
                    tensors=names,
                    message=f"The buffer {some_of(names)} changes differently on each rank, and "
                    "nothing makes it equal again.",
                    sites=site(event) + site(next(reversed(wraps), None), "does not broadcast it"),
                    remedy="All-reduce what goes into the buffer, or let DDP broadcast buffers.",
                )
                break


def _parted(earlier: Moment, moment: Moment) -> list[str]:
    rank, event, reading = moment.first
    owner = reading.owner
    if len({s.event.rollups(Role.BUFFER) for s in moment.sightings.values()}) == 1:
        return []
    if any(
        w.details["broadcast_buffers"]
        for w in rank.of_kind(Kind.DDP_WRAP)
        if w.details["model"] == owner
    ):
        return []
    exempt = {
        n for m in rank.of_kind(Kind.MODEL) if m.subject == owner for n in m.details["statistics"]
    }
    before = earlier.first.event.tensors(Role.BUFFER, earlier.first.reading.owner)
    everyones = [
        {
            name: tensor
            for (_, name), tensor in s.event.tensors(Role.BUFFER, s.reading.owner).items()
        }
        for s in moment.sightings.values()
    ]
    return [
        name
        for (_, name), tensor in event.tensors(Role.BUFFER, owner).items()
        if name not in exempt
        and "float" in tensor.layout["dtype"]
        and math.prod(tensor.layout["shape"]) > 1
        and before.get((owner, name), tensor).hash != tensor.hash
        and all(name in each and each[name].layout == tensor.layout for each in everyones)
        and len({each[name].hash for each in everyones}) > 1
    ]
