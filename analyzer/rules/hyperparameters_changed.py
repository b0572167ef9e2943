import math
from collections.abc import Iterator

from ranktrace._analyzer.check.baseline.change import Change, baseline_rule
from ranktrace._analyzer.check.baseline.param_groups import ParamGroupHistory, paired_histories
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.finding import Category, site
from ranktrace._analyzer.compare.hyperparameters import hyperparameter_changes
from ranktrace._analyzer.trace.events import names_of
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.vocabulary import Kind

_IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable")
_Difference = tuple[str, str, str, int]  # the name, both values, and the step
_NEAR = 0.1  # a warm-up of another length comes near its peak in other steps


@baseline_rule(
    "hyperparameters-changed",
    Category.SCHEDULE,
    explained_by=["schedule", "hyperparameters-differ", "hyperparameter-set-after-update"],
)
def check(pair: RankPair) -> Iterator[Change]:
    """Parameters have another optimizer, learning rate, weight decay or momentum than before.

    **Why it matters.** A setting that no longer reaches the optimizer, or a name filter that puts
    biases and norms into the wrong group, leaves a default in its place.

    **Fix.** See how the parameter groups are built. If the change is meant, ignore this rule.

    **Not reported.** A learning rate that is scaled with the number of ranks or with its root, and
    the choice of a fused or a `foreach` implementation.
    """
    found: dict[_Difference, tuple[ParamGroupHistory, list[str]]] = {}
    paired = paired_histories(pair)
    for (ours, theirs), keys in paired.items():
        for each in list(_differences(pair, ours, theirs))[:2]:
            found.setdefault(each, (ours, []))[1].extend(names_of(keys))
    for (name, value, usual, step), (history, names) in found.items():
        is_all = len(names) == sum(map(len, paired.values()))
        yield Change(
            topic=name,
            step=step,
            tensors=names,
            message=f"The {name}{'' if is_all else f' of {some_of(names)}'} is {value}, and "
            f"{usual} in the good run.",
            sites=site(history.origin) + pair.landmarks(step, Kind.OPTIMIZER_STEP),
            remedy="Give the optimizer the settings and the parameter groups of the good run.",
        )


def _differences(
    pair: RankPair, ours: ParamGroupHistory, theirs: ParamGroupHistory
) -> Iterator[_Difference]:
    step = min(ours.settings)
    classes = [each.origin.details["class"] for each in (ours, theirs)]
    if classes[0] != classes[1]:
        yield "optimizer", classes[0], classes[1], step
        return
    if not pair.runs.same_start:
        return
    if rates := _base_rates(pair, ours, theirs):
        yield "learning rate", f"{rates[0]:g}", f"{rates[1]:g}", step
    sync_points = {step: (ours.first, theirs.first)}
    if pair.runs.same_plan:
        sync_points |= {
            n: (s, theirs.settings[n]) for n, s in ours.settings.items() if n in theirs.settings
        }
    seen = set(_IMPLEMENTATION)
    for step, (own, good) in sync_points.items():
        for name, usual, value, distance in hyperparameter_changes([good], [own]):
            if name not in seen and not (distance < 1e-6 or isinstance(own[name], str)):
                seen.add(name)
                # What an optimizer keeps in its groups, or a schedule sets, varies in both runs.
                is_fixed = any(_is_constant(each, name) for each in (ours, theirs))
                if is_fixed and name != "lr" and not name.endswith("_lr"):
                    yield name, value, usual, step


def _is_constant(history: ParamGroupHistory, name: str) -> bool:
    return all(each.get(name) == history.first.get(name) for each in history.settings.values())


def _base_rates(
    pair: RankPair, ours: ParamGroupHistory, theirs: ParamGroupHistory
) -> tuple[float, float] | None:
    """None if any sign of the rate that was asked for is the same."""
    if not (ours.rates and theirs.rates):
        return None
    growth = pair.ours.rank.world_size / pair.theirs.rank.world_size
    name = next((n for n in ("max_lr", "initial_lr") if n in ours.first and n in theirs.first), "")
    signs = [(max(ours.rates.values()), max(theirs.rates.values()))]
    is_scheduled = any(len(set(each.rates.values())) > 1 for each in (ours, theirs))
    if name and all(isinstance(each.first[name], int | float) for each in (ours, theirs)):
        signs, is_scheduled = [(ours.first[name], theirs.first[name])], False
    elif is_scheduled:
        firsts = [next(filter(None, each.rates.values()), 0.0) for each in (ours, theirs)]
        signs += [(firsts[0], firsts[1])]
        if "initial_lr" in ours.first | theirs.first:
            asked = [each.first.get("initial_lr", each.first["lr"]) for each in (ours, theirs)]
            signs += [(asked[0], asked[1])]
    is_same = any(
        math.isclose(rate, usual * factor, rel_tol=_NEAR if is_scheduled else 1e-3)
        for rate, usual in signs
        for factor in (1, growth, math.sqrt(growth))
    )
    return None if is_same else signs[0]
