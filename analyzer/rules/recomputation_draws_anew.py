from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, site
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.autograd_graphs import autograd_graphs, node_operation
from ranktrace._analyzer.training.rng import generators_drawn_in
from ranktrace._tracer.format.vocabulary import Kind


@rule("recomputation-draws-anew", Category.DETERMINISM, Severity.ERROR, needs=[needs.backward])
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """A forward pass that is recomputed inside backward draws new random numbers.

    **Why it matters.** Backward then uses another dropout mask than the loss did, so the gradient
    is that of a different function.

    ```python
    checkpoint(block, x, preserve_rng_state=False)
    ```

    **Fix.** Leave `preserve_rng_state` on. A checkpoint written by hand must save and restore the
    generators' state. Draw with torch, since NumPy's and Python's generators are never rewound.

    **Not reported.** torch's default checkpointing, hooks that draw with no forward pass, and a
    backward in which the state is set at least once.
    """
    # A checkpointed function that calls no module shows only in the graph.
    with_checkpoints = {
        graph.backward
        for graph in autograd_graphs(rank)
        if any(node_operation(node) == "CheckpointFunction" for node in graph.nodes)
    }
    for backward in rank.of_kind(Kind.BACKWARD):
        recomputed = list(backward.descendants(Kind.FORWARD))
        if not recomputed and backward not in with_checkpoints:
            continue
        drawn = generators_drawn_in(backward)
        others = [f for f in recomputed if drawn.intersection(f.outcome.get("drew", ()))]
        is_excused = backward.outcome.get("rewound") or _has_a_hook(rank, backward)
        if others or (drawn & {"torch", "cuda"} and not is_excused):
            with_dropout = [each for each in recomputed if each.details["dropout"][0]]
            again = next(iter(others or with_dropout or recomputed), None)
            name = again.details["module"] or again.details["class"] if again else "a function"
            yield Fault(
                step=backward.step,
                ranks=[rank.number],
                message=f"This backward computes {name} again, with other random numbers than "
                "the first time.",
                sites=site(backward) + site(again, "is recomputed"),
                remedy="Draw with torch, whose generators a checkpoint rewinds."
                if others
                else "Leave preserve_rng_state on, or restore the generators' state before "
                "recomputing.",
            )
            break


def _has_a_hook(rank: Rank, backward: Event) -> bool:
    """One that compresses gradients may draw too."""
    call = rank.steps[backward.step].last_before(backward, Kind.DDP_FORWARD)
    return call is not None and call.details["hook"] is not None
