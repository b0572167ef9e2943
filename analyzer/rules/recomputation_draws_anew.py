"""Finds activation checkpointing whose recomputation leaves a random generator advanced."""

from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.events import BackwardEvent
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.training.autograd_graphs import autograd_graphs
from ranktrace._analyzer.training.forward_passes import ForwardPass
from ranktrace._analyzer.training.rng import TORCH_GENERATORS, generators_drawn_in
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
    graphs = autograd_graphs(rank)
    checkpointed = {graph.backward for graph in graphs if graph.has_operation("CheckpointFunction")}
    for backward in rank.of_kind(Kind.BACKWARD):
        recomputed = [ForwardPass(event) for event in backward.descendants(Kind.FORWARD)]
        if not recomputed and backward not in checkpointed:
            continue
        drawn = generators_drawn_in(backward)
        # The outcome `drew` lists the generators that a checkpoint never rewinds, such as NumPy's.
        not_torch = [f for f in recomputed if drawn.intersection(f.event.outcome.get("drew", ()))]
        if not_torch:
            remedy = "Draw with torch, whose generators a checkpoint rewinds."
            yield _fault(rank, backward, not_torch, remedy)
            return
        if drawn & TORCH_GENERATORS and not _may_draw_for_another_reason(rank, backward):
            with_dropout = [f for f in recomputed if f.dropout_layers_in_train_mode]
            remedy = (
                "Leave preserve_rng_state on, or restore the generators' state before recomputing."
            )
            yield _fault(rank, backward, with_dropout or recomputed, remedy)
            return


def _may_draw_for_another_reason(rank: Rank, backward: BackwardEvent) -> bool:
    """Return whether the state was set inside a backward pass, or DDP has a communication hook.

    A hook that compresses gradients may draw too.
    """
    if backward.outcome.get("rewound"):
        return True
    ddp_forward = rank.steps[backward.step].last_before(backward, Kind.DDP_FORWARD)
    return ddp_forward is not None and ddp_forward.details["hook"] is not None


def _fault(rank: Rank, backward: BackwardEvent, suspects: list[ForwardPass], remedy: str) -> Fault:
    name = "a function"
    sites = site(backward)
    if suspects:
        name = suspects[0].module_path or suspects[0].class_name
        sites += site(suspects[0].event, "is recomputed")
    return Fault(
        step=backward.step,
        ranks=[rank.number],
        message=f"This backward computes {name} again, with other random numbers than the first "
        "time.",
        sites=sites,
        remedy=remedy,
    )
