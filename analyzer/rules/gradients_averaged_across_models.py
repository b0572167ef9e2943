from collections import defaultdict
from collections.abc import Iterator

from tracer.format.reader import Key
from tracer.format.vocabulary import Kind, Role

from .. import needs
from ..finding import Category, Fault, Severity, Site, site
from ..rank import Rank
from ..rule import rule
from ..run import Run
from ..words import some_of, span_of_ranks

_STEPS_LOOKED_AT = 8


@rule(
    "gradients-averaged-across-models",
    Category.SYNC,
    Severity.ERROR,
    needs=[needs.two_ranks, needs.optimizer],
    explained_by=[
        "replicas-diverged",
        "hyperparameters-differ",
        "update-skipped-on-some-ranks",
        "gradients-differ",
        "async-collective-not-awaited",
    ],
)
def check(run: Run) -> Iterator[Fault]:
    """Gradients are averaged among ranks whose weights for them differ.

    **Why it matters.** A gradient belongs to the weights that it was computed at. Either the
    group is wrong and different shards are blended, or the replicas never started equal.

    ```python
    dist.all_reduce(parameter.grad)  # over the whole world, tensor-parallel peers included
    ```

    **Fix.** Reduce over the data-parallel group, and broadcast the initial weights within it.

    **Not reported.** All-reduces of activations, reduce-scatters, and replicas that a framework
    declares, which `replicas-diverged` covers.
    """
    for number in range(min(run.step_count, _STEPS_LOOKED_AT)):
        sharers: dict[tuple[str, str, int], dict[int, tuple[int, int]]] = defaultdict(dict)
        for rank in run.ranks.values():
            for key, own in _gradients(rank, number):
                sharers[key][rank.number] = own
        blended = {
            name: list(by_rank)
            for (_, name, _), by_rank in sharers.items()
            if all(len(set(values)) > 1 for values in zip(*by_rank.values(), strict=True))
        }
        if blended:
            ranks = sorted({rank for each in blended.values() for rank in each})
            step = run.ranks[ranks[0]].steps[number]
            update = step.updates[0].call
            calls = [c for c in step.of_kind(Kind.COLLECTIVE) if c.subject == "all_reduce"]
            backward = step.of_kind(Kind.BACKWARD)[-1]
            call = next(
                (each for each in calls if each.seq > backward.last_seq),
                calls[-1] if calls else None,
            )
            yield Fault(
                step=number,
                ranks=ranks,
                tensors=list(blended),
                message=f"The gradients of {some_of(list(blended))} are averaged over "
                f"{span_of_ranks(ranks)}, whose weights for them differ.",
                sites=[Site(frame) for frame in (call.stack[:2] if call else ())]
                + site(update, "applies them"),
                remedy="Reduce over the ranks that hold the same weights. If these should, "
                "broadcast the initial weights.",
            )
            return


def _gradients(rank: Rank, number: int) -> Iterator[tuple[tuple[str, str, int], tuple[int, int]]]:
    """A parameter with its applied gradient's hash, then its weight's and its local gradient's."""
    step = rank.steps[min(number, rank.step_count)]
    weights: dict[Key, int] = {}
    for forward in reversed(step.of_kind(Kind.FORWARD)):
        for reading in forward.read_as(Role.WEIGHT):
            weights |= {} if reading.replicas else reading.column("hash")
    for update in step.updates if step.number == number else ():
        backward = step.last_before(update.call, Kind.BACKWARD)
        local, norms = (
            backward.column(Role.LOCAL_GRADIENT, "hash") if backward else {},
            update.gradients("norm"),
        )
        sizes = update.gradients("max_abs")
        for key, applied in update.gradients("hash").items():
            # A gradient of one number, clipped, may be equal by chance.
            if key in weights and key in local and norms[key] > sizes[key] > 0:
                yield (rank.shared_name(key[0]), key[1], applied), (weights[key], local[key])
