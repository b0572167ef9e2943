from collections.abc import Iterator

from ranktrace._analyzer.check.baseline.change import Change, baseline_rule
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.finding import Category, Severity
from ranktrace._analyzer.compare.match_parameters import model_shapes
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.vocabulary import Kind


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
    if not pair.leads:
        return
    runs = pair.runs
    ours, theirs, paired = model_shapes(runs.run), model_shapes(runs.good), runs.match.parameters
    if runs.run.missing_ranks or runs.good.missing_ranks:
        return
    known = set(paired.values())
    gone = [n for model in runs.match.models for n in theirs[model] if (model, n) not in paired]
    new = [
        n for model in runs.match.models.values() for n in ours[model] if (model, n) not in known
    ]
    resized = {b: (ours[a][b], theirs[x][y]) for (x, y), (a, b) in paired.items()}
    resized = {name: shapes for name, shapes in resized.items() if shapes[0] != shapes[1]}
    sites = pair.landmarks(0, Kind.FORWARD) + pair.first_site(Kind.OPTIMIZER)
    sites += pair.landmarks(0, Kind.OPTIMIZER_STEP)

    def change(topic: str, names: list[str], message: str, severity: Severity | None) -> Change:
        return Change(
            topic=topic,
            step=pair.first_step,
            ranks=tuple(runs.run.ranks),
            tensors=names,
            message=message,
            sites=sites,
            remedy="Build the model as the good run did.",
            severity=severity,
        )

    if gone := _from_the_start(pair, gone, is_ours=False):
        yield change("gone", gone, f"The model lacks {some_of(gone)}, unlike the good run's.", None)
    if new := _from_the_start(pair, new, is_ours=True):
        yield change("new", new, f"The model has {some_of(new)}, unlike the good run's.", None)
    for name, (shape, usual) in list(resized.items())[:1]:
        more = f" {len(resized) - 1} more have other sizes." if len(resized) > 1 else ""
        message = f"{name} is {list(shape)}, and {list(usual)} in the good run.{more}"
        yield change("resized", list(resized), message, Severity.INFO)


def _from_the_start(pair: RankPair, names: list[str], *, is_ours: bool) -> list[str]:
    """A model may grow in a step that the other run never reached."""
    sides, other = (
        (pair.runs.ours, pair.runs.good) if is_ours else (pair.runs.theirs, pair.runs.run)
    )
    late = {
        name
        for side in sides
        for (_, name), (_, event) in side.weights.items()
        if event.step >= max(other.step_count, 1)
    }
    return [name for name in names if name not in late]
