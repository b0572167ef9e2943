from collections.abc import Iterator

from ranktrace._analyzer.check.baseline.change import Change, ChangeEvidence, baseline_rule
from ranktrace._analyzer.check.baseline.divergence import DivergenceStage
from ranktrace._analyzer.check.baseline.operations import (
    StepOperations,
    changed_operations,
    comparable_operations,
)
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.finding import Category, site
from ranktrace._analyzer.words import percent, some_of
from ranktrace._tracer.format.vocabulary import Kind


@baseline_rule(
    "computation-changed",
    Category.DETERMINISM,
    explained_by=[
        "update",
        "mode",
        "loss",
        "precision",
        "gather-cuts-gradient",
        "backward-through-collective",
        "parameters-changed",
        "ties-changed",
        "trained-parameters-changed",
        "calls-changed",
        "loss-changed",
        "mode-changed",
        "precision-changed",
        "synchronisation-changed",
        "collectives-changed",
        "randomness-changed",
        "inputs-changed",
    ],
)
def check(pair: RankPair) -> Iterator[Change]:
    """The model computes something else than in the good run.

    Its autograd graph has other operations, or connects them otherwise. With the same seed and
    data, any other output from the same weights and inputs counts, and any other gradient of the
    same loss.

    **Why it matters.** A lost mask, residual, scale or `detach()`, a softmax over the wrong axis
    and a faulty kernel all give a model that trains, but worse.

    **Fix.** Record that step of both runs with `--level op`, and `trace diff` names the operation.

    **Not reported.** Rounding, views and copies, and operations that come and go with the data.
    Graphs are not compared when the devices or the releases of torch differ, or only one run is
    compiled.
    """
    if pair.runs.same_kernels and (both := comparable_operations(pair)):
        ours, theirs = ([each.of_model for each in side] for side in both)
        found = changed_operations(pair, ours, theirs, counts=pair.has_same_shapes)
        if how := str(found) if found else _rewiring(pair, *both):
            step = both[0][0].backward.step
            yield Change(
                topic="operations",
                step=step,
                message=f"Beside that of the good run, this forward pass {how}.",
                sites=pair.landmarks(step, Kind.FORWARD, Kind.BACKWARD),
                remedy="Compare the model's forward method and its settings with the good run's.",
            )
    if parting := pair.parting_at(DivergenceStage.OUTPUT, DivergenceStage.GRADIENT):
        step, apart = parting.event.step, percent(parting.distance, estimate=True)
        is_output = parting.stage == DivergenceStage.OUTPUT
        yield Change(
            topic="result",
            step=step,
            tensors=[] if is_output else parting.tensors,
            message="This call has the same weights and inputs as in the good run, but its output "
            f"differs by {apart}."
            if is_output
            else f"The loss is the same as in the good run, but the gradients differ by {apart}, "
            f"most in {some_of(parting.tensors)}.",
            sites=site(parting.event) + pair.landmarks(step, Kind.FORWARD, Kind.BACKWARD),
            remedy=f"Record both runs with --level op --steps {step}, and compare them with trace "
            "diff.",
            evidence=ChangeEvidence.LOCKSTEP,
        )


def _rewiring(pair: RankPair, ours: list[StepOperations], theirs: list[StepOperations]) -> str:
    """Only where both have the same operations in all steps."""
    is_fixed = all(
        (e.of_model, e.of_loss) == (ours[0].of_model, ours[0].of_loss) for e in ours + theirs
    )
    if not (is_fixed and pair.runs.same_layout):
        return ""
    always = set.intersection(*(each.wiring for each in ours))
    new = sorted(always.difference(*(each.wiring for each in theirs)))
    return "feeds {} into {}".format(*new[0]) if new else ""
