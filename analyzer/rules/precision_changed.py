"""Compares dtypes, loss scaling and casts with those of a good run."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ranktrace._analyzer.check.baseline.change import Change, ChangeEvidence, baseline_rule
from ranktrace._analyzer.check.baseline.divergence import DivergenceStage
from ranktrace._analyzer.check.baseline.invariants import (
    NewValue,
    ObservedValue,
    changed_step_facts,
    new_values,
)
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.operations import StepOperations, comparable_operations
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.finding import Category
from ranktrace._analyzer.distributed.collectives import MAX_METRIC_ELEMENTS, REDUCING
from ranktrace._analyzer.trace.events import CollectiveEvent, Event, ForwardEvent, names_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import Site, site, site_of_last
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.words import counted, some_of
from ranktrace._tracer.format.vocabulary import Kind, Role

# The dtypes of the loss and of the gradients' reduction are the same in every step.
_STEPS_COMPARED = 2
_TF32_SETTINGS = ("matmul_precision", "convolution_precision")


class _Quantity(NamedTuple):
    """Something that has a dtype, such as the `output` of `Net`, or the `weight` `fc.bias`."""

    sort: str
    name: str = ""


_Dtype = ObservedValue[_Quantity, str]


@baseline_rule("precision-changed", Category.PRECISION, explained_by=["precision"])
def check(pair: RankPair) -> Iterator[Change]:
    """Something is stored or computed in another dtype than in the good run.

    This covers weights, buffers, autocast, inputs and outputs, the loss, the reduction of
    gradients, loss scaling, TF32, and the casts inside the model.

    **Why it matters.** Less precision loses small updates, positions and probabilities. More of it
    costs speed and memory, and shows that autocast does not reach an operation.

    **Fix.** Look for a `.to()`, `.half()` or `.float()` that is new or gone, and at what the
    autocast region encloses. A custom function needs `torch.amp.custom_fwd`.

    **Not reported.** Casts inside the model when the devices or the releases of torch differ.
    """
    dtype_changes = list(_changed_dtypes(pair))
    yield from dtype_changes
    yield from _lost_loss_scaling(pair)
    if change := _changed_loss_scale(pair):
        yield change
    # Another dtype changes the casts too, and says more.
    if not dtype_changes and (change := _changed_casts(pair)):
        yield change


def _changed_dtypes(pair: RankPair) -> Iterator[Change]:
    """Yield one change for all quantities of a sort that went from one dtype to another."""
    grouped: dict[tuple[str, str, str], list[NewValue[_Quantity, str]]] = defaultdict(list)
    for new in new_values(pair, _dtypes):
        grouped[new.subject.sort, new.value, new.good_value].append(new)
    for (sort, dtype, good_dtype), changes in grouped.items():
        names = [change.subject.name for change in changes]
        event = changes[0].event
        is_stored = sort in ("weight", "buffer")
        sites = site(event)
        if is_stored:
            what = f"{sort} {some_of(names)}"
            sites = _last_conversion(pair.current.rank, before=event) + sites
        elif names[0]:
            what = f"{sort} of {some_of(names)}"
        else:
            what = sort
        yield Change(
            topic=sort,
            step=event.step,
            tensors=names if is_stored else [],
            message=f"The {what} is {dtype}, and {good_dtype} in the good run.",
            sites=sites
            + pair.call_sites(event.step, Kind.FORWARD, Kind.BACKWARD, Kind.OPTIMIZER_STEP),
            remedy="Look for a cast that is new or gone, and at what autocast encloses.",
        )


def _last_conversion(rank: Rank, before: Event) -> list[Site]:
    conversions = [call for call in rank.of_kind(Kind.CONVERT) if call.seq < before.seq]
    return site_of_last(conversions, "converts the model")


def _dtypes(matched: MatchedRank) -> Iterator[_Dtype]:
    """Yield the dtype of each quantity, causes before their effects."""
    for forward in matched.early_forwards:
        autocast = forward.details["autocast"] or "off"
        yield ObservedValue(_Quantity("autocast", _call_name(matched, forward)), autocast, forward)
    for sort, tensors in (("weight", matched.weights), ("buffer", matched.buffers)):
        for (_, name), first in tensors.items():
            yield ObservedValue(_Quantity(sort, name), first.tensor.layout["dtype"], first.event)
    for forward in matched.early_forwards:
        yield from _input_and_output_dtypes(matched, forward)
    for step in matched.steps[:_STEPS_COMPARED]:
        yield from _loss_and_reduction_dtypes(step)
    if matched.devices - {"cpu"}:
        for event in matched.rank.of_kind(Kind.SETTINGS):
            for name in _TF32_SETTINGS:
                yield ObservedValue(_Quantity("setting", name), event.details[name], event)


def _call_name(matched: MatchedRank, forward: ForwardEvent) -> str:
    callee = matched.callee(forward)
    return callee if forward.details["grad"] else f"{callee} without gradients"


def _input_and_output_dtypes(matched: MatchedRank, forward: ForwardEvent) -> Iterator[_Dtype]:
    for role in (Role.INPUT, Role.OUTPUT):
        dtypes = {tensor.layout["dtype"] for tensor in forward.tensors(role).values()}
        floats = sorted(dtype for dtype in dtypes if "float" in dtype)
        if floats:
            quantity = _Quantity(str(role), _call_name(matched, forward))
            yield ObservedValue(quantity, " and ".join(floats), forward)


def _loss_and_reduction_dtypes(step: Step) -> Iterator[_Dtype]:
    for backward in step.of_kind(Kind.BACKWARD):
        for loss in backward.tensors(Role.LOSS).values():
            yield ObservedValue(_Quantity("loss"), loss.layout["dtype"], backward)
    for call in step.of_kind(Kind.COLLECTIVE):
        if _reduces_gradients(step, call):
            quantity = _Quantity("reduction", "the gradients")
            yield ObservedValue(quantity, call.details["dtype"], call)


def _reduces_gradients(step: Step, call: CollectiveEvent) -> bool:
    return (
        call.subject in REDUCING
        and step.last_before(call, Kind.BACKWARD) is not None
        and call.details.get("elements", 0) > MAX_METRIC_ELEMENTS
        and "float" in call.details["dtype"]
    )


def _lost_loss_scaling(pair: RankPair) -> Iterator[Change]:
    def scaling_of(_: MatchedRank, step: Step) -> dict[str, Event]:
        calls = step.of_kind(Kind.SCALE_LOSS)
        return {"scaling": calls[-1]} if calls else {}

    for change in changed_step_facts(pair, scaling_of):
        if change.is_lost:
            yield Change(
                topic="scaling",
                step=change.step,
                message="The loss is not scaled. In the good run it is"
                f"{pair.good_location(change.event)}.",
                sites=pair.call_sites(
                    change.step, Kind.BACKWARD, Kind.OPTIMIZER_STEP, Kind.FORWARD
                ),
                remedy="Use an enabled GradScaler wherever backward runs in float16.",
            )


def _changed_loss_scale(pair: RankPair) -> Change | None:
    """Report runs that are equal value by value until the loss scale differs."""
    divergence = pair.divergence_at(DivergenceStage.LOSS_SCALE)
    if divergence is None:
        return None
    step = divergence.event.step
    scalers = [scaler for scaler in pair.current.rank.of_kind(Kind.SCALER) if scaler.step <= step]
    return Change(
        topic="loss scale",
        step=step,
        message="Until here the run equals the good run, but this loss has another scale.",
        sites=site(divergence.event) + site_of_last(scalers),
        remedy="Keep one scaler, with the good run's settings, and update it once in a step.",
        evidence=ChangeEvidence.RESULT,
    )


def _changed_casts(pair: RankPair) -> Change | None:
    """Find casts in the autograd graph that are new or gone."""
    if not pair.runs.same_kernels:
        return None
    graphs = comparable_operations(pair)
    if graphs is None:
        return None
    current, good = graphs
    return (
        _changed_parameter_casts(pair, current[0], good[0], now_cast=False)
        or _changed_parameter_casts(pair, current[0], good[0], now_cast=True)
        or _changed_cast_count(pair, current, good)
    )


def _changed_parameter_casts(
    pair: RankPair, current: StepOperations, good: StepOperations, *, now_cast: bool
) -> Change | None:
    """Find parameters that are cast before their use in only one of the runs."""
    keys = []
    for key, is_cast in current.is_cast.items():
        if is_cast == now_cast and key in good.is_cast and good.is_cast[key] != is_cast:
            keys.append(key)
    if not keys:
        return None
    names = names_of(keys)
    autocast = _autocast_dtype(pair.current)
    cast = f"cast to {autocast}" if autocast else "cast"
    not_cast = f"used in {pair.current.weights[keys[0]].tensor.layout['dtype']}"
    if now_cast:
        comparison = f"{cast}, and in the good run {not_cast}"
        remedy = "Keep that layer outside autocast, as the good run does."
    else:
        comparison = f"{not_cast}, and in the good run {cast}"
        remedy = (
            "See that autocast reaches that layer. A custom function, or an operation with out=, "
            "must cast its inputs itself."
        )
    verb = "are" if len(names) > 1 else "is"
    step = current.backward.step
    return Change(
        topic="cast",
        step=step,
        tensors=names,
        message=f"In this forward pass {some_of(names)} {verb} {comparison}.",
        sites=pair.call_sites(step, Kind.FORWARD, Kind.BACKWARD),
        remedy=remedy,
    )


def _autocast_dtype(matched: MatchedRank) -> str | None:
    for forward in matched.forwards:
        if dtype := forward.details["autocast"]:
            return dtype
    return None


def _changed_cast_count(
    pair: RankPair, current: list[StepOperations], good: list[StepOperations]
) -> Change | None:
    """Find graphs with the same operations but another number of casts, in every step."""
    if current[0].of_model != good[0].of_model or current[0].of_loss != good[0].of_loss:
        return None
    counts = {step.casts for step in current}
    good_counts = {step.casts for step in good}
    if len(counts) > 1 or len(good_counts) > 1 or counts == good_counts:
        return None
    step = current[0].backward.step
    return Change(
        topic="cast",
        step=step,
        message=f"The same operations lead to this loss with {counted(current[0].casts, 'cast')}, "
        f"and in the good run with {good[0].casts}. So some run in another dtype.",
        sites=pair.call_sites(step, Kind.FORWARD, Kind.BACKWARD),
        remedy="Look for a .float() or a .to() that is new or gone, as around a softmax, a "
        "normalisation or the loss.",
    )
