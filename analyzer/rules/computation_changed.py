"""Compares the model's autograd graph, outputs and gradients with those of a good run."""

from collections.abc import Iterator, Sequence

from ranktrace._analyzer.check.baseline.change import Change, ChangeEvidence, baseline_rule
from ranktrace._analyzer.check.baseline.divergence import BaselineDivergence, DivergenceStage
from ranktrace._analyzer.check.baseline.operations import (
    StepOperations,
    changed_operations,
    comparable_operations,
)
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.finding import Category
from ranktrace._analyzer.trace.sites import site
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
    if change := _changed_graph(pair):
        yield change
    if divergence := pair.divergence_at(DivergenceStage.OUTPUT, DivergenceStage.GRADIENT):
        yield _changed_result(pair, divergence)


def _changed_graph(pair: RankPair) -> Change | None:
    """Find operations of the model that are new or gone, or else that are connected otherwise."""
    if not pair.runs.same_kernels:
        return None
    graphs = comparable_operations(pair)
    if graphs is None:
        return None
    current, good = graphs
    operations = changed_operations(
        pair,
        [step.of_model for step in current],
        [step.of_model for step in good],
        counts=pair.has_same_shapes,
    )
    description = str(operations) if operations else _new_connection(pair, current, good)
    if not description:
        return None
    step = current[0].backward.step
    return Change(
        topic="operations",
        step=step,
        message=f"Beside that of the good run, this forward pass {description}.",
        sites=pair.call_sites(step, Kind.FORWARD, Kind.BACKWARD),
        remedy="Compare the model's forward method and its settings with the good run's.",
    )


def _new_connection(
    pair: RankPair, current: list[StepOperations], good: list[StepOperations]
) -> str | None:
    """Describe an edge that every current graph has and no good one, if all else is equal."""
    if not pair.runs.same_layout:
        return None
    first = current[0]
    for step in current + good:
        if step.of_model != first.of_model or step.of_loss != first.of_loss:
            return None
    in_every_step = set.intersection(*(step.wiring for step in current))
    new_edges = in_every_step.difference(*(step.wiring for step in good))
    if not new_edges:
        return None
    source, target = min(new_edges)
    return f"feeds {source} into {target}"


def _changed_result(pair: RankPair, divergence: BaselineDivergence) -> Change:
    step = divergence.event.step
    distance = percent(divergence.joint_distance, estimate=True)
    tensors: Sequence[str] = []
    if divergence.stage == DivergenceStage.OUTPUT:
        message = (
            "This call has the same weights and inputs as in the good run, but its output "
            f"differs by {distance}."
        )
    else:
        tensors = divergence.tensor_names
        message = (
            f"The loss is the same as in the good run, but the gradients differ by {distance}, "
            f"most in {some_of(tensors)}."
        )
    return Change(
        topic="result",
        step=step,
        tensors=tensors,
        message=message,
        sites=site(divergence.event) + pair.call_sites(step, Kind.FORWARD, Kind.BACKWARD),
        remedy=f"Record both runs with --level op --steps {step}, and compare them with trace "
        "diff.",
        evidence=ChangeEvidence.RESULT,
    )
