from collections.abc import Iterator

from tracer.format.vocabulary import Kind

from .. import needs
from ..events import Event
from ..finding import Category, Fault, Severity, site
from ..randomness import drawn_inside
from ..rank import Rank
from ..rule import rule
from ..run import Run


@rule("recomputation-draws-anew", Category.DETERMINISM, Severity.ERROR, needs=[needs.backward])
def check(run: Run) -> Iterator[Fault]:
    """A forward pass that is recomputed inside backward draws new random numbers.

    **Why it matters.** Backward then uses another dropout mask than the loss did, so the gradient
    is that of a different function.

    ```python
    checkpoint(block, x, preserve_rng_state=False)
    ```

    **Fix.** Leave `preserve_rng_state` on. A checkpoint written by hand must save and restore the
    generators' state.

    **Not reported.** torch's default checkpointing, and hooks that draw with no forward pass.
    """
    for rank in run.ranks.values():
        for backward in rank.of_kind(Kind.BACKWARD):
            recomputed = list(backward.descendants(Kind.FORWARD))
            if (
                recomputed
                and drawn_inside(backward) & {"torch", "cuda"}
                and not _has_a_hook(rank, backward)
            ):
                again = next(
                    (each for each in recomputed if each.details["dropout"][0]), recomputed[0]
                )
                yield Fault(
                    step=backward.step,
                    ranks=[rank.number],
                    message="This backward computes "
                    f"{again.details['module'] or again.details['class']} again, with other "
                    "random numbers than the first time.",
                    sites=site(backward) + site(again, "is recomputed"),
                    remedy="Leave preserve_rng_state on, or restore the generators' state before "
                    "recomputing.",
                )
                break


def _has_a_hook(rank: Rank, backward: Event) -> bool:
    """One that compresses gradients may draw too."""
    call = rank.steps[backward.step].last_before(backward, Kind.DDP_FORWARD)
    return call is not None and call.details["hook"] is not None
