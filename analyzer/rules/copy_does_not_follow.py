"""Finds an average, a target network or a rollout model that stays behind the model it copies."""

from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, rule
from ranktrace._analyzer.check.stale_copies.local import MIN_STEPS_UNCHANGED, stale_local_copies
from ranktrace._analyzer.check.stale_copies.other_ranks import stale_copies_on_other_ranks
from ranktrace._analyzer.check.stale_copies.restored import restored_initial_weights
from ranktrace._analyzer.trace.cache import rank_summary
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run


@rule(
    "copy-does-not-follow",
    Category.UPDATE,
    Severity.WARNING,
    needs=[needs.backward],
    silence_needs=[needs.watched_models, needs.update_values, needs.steps(MIN_STEPS_UNCHANGED)],
    explained_by=["parameter-not-optimized", "weights-not-loaded"],
    explains=["trained-weights-not-saved"],
    also_reads=[Probe.MODULES, Probe.CHECKPOINTS, Probe.COLLECTIVES, Probe.UNTRAINED],
)
def check(run: Run) -> Iterator[Fault]:
    """A copy of a trained model is refreshed or used in its place, but keeps its first weights.

    **Why it matters.** The loss falls as usual, while targets, rollouts, evaluations or the export
    come from a model that never learned. A copy that follows in part is a model that never existed.

    ```python
    ema = MovingAverage(model.parameters())
    ...  # the loop never calls ema.step()
    ema.copy_to(model.parameters())
    ```

    **Fix.** Update the copy from the trained model, in place, with every parameter and buffer that
    training changes. Merge an adapter into the weights that are sent to a rollout engine.

    **Not reported.** A reference or teacher that is pretrained or gets the same inputs as the
    model; a copy that has been refreshed, however rarely, or may yet be in a run of under 16 steps;
    and initial weights from which training starts again. What may be a baseline is `info`.
    """
    for rank in run.ranks.values():
        yield from _gravest_on(rank)
    yield from stale_copies_on_other_ranks(run)


@rank_summary
def _gravest_on(rank: Rank) -> list[Fault]:
    """One forgotten update leaves all of an agent's copies behind, so only one is reported."""
    faults = [*stale_local_copies(rank), *restored_initial_weights(rank)]
    faults.sort(key=lambda fault: fault.severity == Severity.INFO)
    return faults[:1]
