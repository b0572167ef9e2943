"""Compares the names and shapes of the models' parameters with those of a good run."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ranktrace._analyzer.check.baseline.change import Change, baseline_rule
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.baseline.run_pair import RunPair
from ranktrace._analyzer.check.finding import Category, Severity
from ranktrace._analyzer.compare.match_parameters import model_shapes
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.vocabulary import Kind


class _ShapePair(NamedTuple):
    current: list[int]
    good: list[int]


@baseline_rule(
    "parameters-changed",
    Category.UPDATE,
    explained_by=["ties-changed", "parameter-not-optimized", "parameter-added-after-wrap"],
)
def check(pair: RankPair) -> Iterator[Change]:
    """A model has other parameters than in the good run.

    **Why it matters.** A layer that is not registered, an adapter whose pattern fits too few
    modules, or a setting that does not reach the model gives another model, which trains as well.

    **Fix.** Compare `trace show --parameters` of both runs, and see how the model is built.

    **Not reported.** Parameters that were only renamed. Other sizes are `info`, as they may follow
    from the data.
    """
    runs = pair.runs
    # Parameters are collected from all ranks, so a missing rank would look like missing ones.
    if not pair.is_first or runs.current.missing_ranks or runs.good.missing_ranks:
        return

    lost = _unmatched(runs.good, runs.match.models.keys(), set(runs.match.parameters.keys()))
    if names := _without_late_additions(lost, runs.good_ranks, other_run=runs.current):
        message = f"The model lacks {some_of(names)}, unlike the good run's."
        yield _change(pair, "gone", names, message)

    new = _unmatched(runs.current, runs.match.models.values(), set(runs.match.parameters.values()))
    if names := _without_late_additions(new, runs.current_ranks, other_run=runs.good):
        message = f"The model has {some_of(names)}, unlike the good run's."
        yield _change(pair, "new", names, message)

    if resized := _resized(runs):
        names = list(resized)
        shapes = resized[names[0]]
        message = f"{names[0]} is {shapes.current}, and {shapes.good} in the good run."
        if len(names) > 1:
            message += f" {len(names) - 1} more have other sizes."
        yield _change(pair, "resized", names, message, Severity.INFO)


def _change(
    pair: RankPair, topic: str, names: list[str], message: str, severity: Severity | None = None
) -> Change:
    return Change(
        topic=topic,
        step=pair.first_step,
        ranks=pair.all_ranks,
        tensors=names,
        message=message,
        sites=pair.call_sites(0, Kind.FORWARD)
        + pair.first_site(Kind.OPTIMIZER)
        + pair.call_sites(0, Kind.OPTIMIZER_STEP),
        remedy="Build the model as the good run did.",
        severity=severity,
    )


def _unmatched(run: Run, models: Iterable[str], matched: set[TensorKey]) -> list[str]:
    """Return the parameters of some of a run's models that have no counterpart in the other run."""
    shapes = model_shapes(run)
    names = []
    for model in models:
        names += [name for name in shapes[model] if (model, name) not in matched]
    return names


def _without_late_additions(
    names: list[str], ranks: list[MatchedRank], other_run: Run
) -> list[str]:
    """Leave out parameters that a model gained in a step that the other run never reached."""
    unreached_step = max(other_run.step_count, 1)
    late = set()
    for matched in ranks:
        for (_, name), weight in matched.weights.items():
            if weight.event.step >= unreached_step:
                late.add(name)
    return [name for name in names if name not in late]


def _resized(runs: RunPair) -> dict[str, _ShapePair]:
    current = model_shapes(runs.current)
    good = model_shapes(runs.good)
    shapes = {}
    for (good_model, good_name), (model, name) in runs.match.parameters.items():
        shapes[name] = _ShapePair(list(current[model][name]), list(good[good_model][good_name]))
    return {name: pair for name, pair in shapes.items() if pair.current != pair.good}
