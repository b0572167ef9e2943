from collections.abc import Iterator

from ranktrace._analyzer.check.baseline.change import Change, ChangeEvidence, baseline_rule
from ranktrace._analyzer.check.baseline.divergence import DivergenceStage
from ranktrace._analyzer.check.baseline.invariants import broken_habits, new_values
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.operations import comparable_operations
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.finding import Category, Site, site
from ranktrace._analyzer.distributed.collectives import MAX_METRIC_ELEMENTS, REDUCING
from ranktrace._analyzer.trace.events import Event, names_of
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.words import counted, some_of
from ranktrace._tracer.format.vocabulary import Kind, Role

_SETTINGS = ("matmul_precision", "convolution_precision")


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
    found: dict[tuple[str, str, str], tuple[Event, list[str]]] = {}
    for (what, name), dtype, event, usual in new_values(pair, _dtypes):
        found.setdefault((what, dtype, usual), (event, []))[1].append(name)
    for (what, dtype, usual), (event, names) in found.items():
        is_stored = what in ("weight", "buffer")
        yield Change(
            topic=what,
            step=event.step,
            tensors=names if is_stored else [],
            message=f"The {what}{' ' if is_stored else ' of ' * bool(names[0])}{some_of(names)} is "
            f"{dtype}, and {usual} in the good run.",
            sites=(_conversion(pair, event) if is_stored else [])
            + site(event)
            + pair.landmarks(event.step, Kind.FORWARD, Kind.BACKWARD, Kind.OPTIMIZER_STEP),
            remedy="Look for a cast that is new or gone, and at what autocast encloses.",
        )
    for _, is_lost, step, event, _ in broken_habits(pair, _scaling):
        if is_lost:
            yield Change(
                topic="scaling",
                step=step,
                message=f"The loss is not scaled. In the good run it is{pair.place(event)}.",
                sites=pair.landmarks(step, Kind.BACKWARD, Kind.OPTIMIZER_STEP, Kind.FORWARD),
                remedy="Use an enabled GradScaler wherever backward runs in float16.",
            )
    if parting := pair.parting_at(DivergenceStage.LOSS_SCALE):
        step = parting.event.step
        scalers = [each for each in pair.ours.events(Kind.SCALER) if each.step <= step]
        yield Change(
            topic="loss scale",
            step=step,
            message="Until here the run equals the good run, but this loss has another scale.",
            sites=site(parting.event) + site(next(reversed(scalers), None)),
            remedy="Keep one scaler, with the good run's settings, and update it once in a step.",
            evidence=ChangeEvidence.LOCKSTEP,
        )
    if not found and pair.runs.same_kernels:
        yield from _casts(pair)


def _dtypes(side: MatchedRank) -> Iterator[tuple[tuple[str, str], str, Event]]:
    for forward in side.early_forwards:
        name = side.callee(forward) + " without gradients" * (not forward.details["grad"])
        yield ("autocast", name), forward.details["autocast"] or "off", forward
    for what, seen in (("weight", side.weights), ("buffer", side.buffers)):
        for (_, name), (tensor, event) in seen.items():
            yield (what, name), tensor.layout["dtype"], event
    for forward in side.early_forwards:
        name = side.callee(forward) + " without gradients" * (not forward.details["grad"])
        for role in (Role.INPUT, Role.OUTPUT):
            dtypes = {each.layout["dtype"] for each in forward.tensors(role).values()}
            if floats := sorted(each for each in dtypes if "float" in each):
                yield (str(role), name), " and ".join(floats), forward
    for step in side.steps[:2]:
        for backward in step.of_kind(Kind.BACKWARD):
            for tensor in backward.tensors(Role.LOSS).values():
                yield ("loss", ""), tensor.layout["dtype"], backward
        for call in step.of_kind(Kind.COLLECTIVE):
            is_of_gradients = step.last_before(call, Kind.BACKWARD) and call.subject in REDUCING
            if is_of_gradients and call.details.get("elements", 0) > MAX_METRIC_ELEMENTS:
                dtype = call.details["dtype"]
                yield from [(("reduction", "the gradients"), dtype, call)] * ("float" in dtype)
    for event in side.events(Kind.SETTINGS) if side.devices - {"cpu"} else ():
        yield from ((("setting", name), event.details[name], event) for name in _SETTINGS)


def _conversion(pair: RankPair, seen_at: Event) -> list[Site]:
    calls = [each for each in pair.ours.events(Kind.CONVERT) if each.seq < seen_at.seq]
    return site(calls[-1], "converts the model") if calls else []


def _scaling(_side: MatchedRank, step: Step) -> dict[str, Event]:
    return {call.kind: call for call in step.of_kind(Kind.SCALE_LOSS)}


def _casts(pair: RankPair) -> Iterator[Change]:
    if not (both := comparable_operations(pair)):
        return
    ours, theirs = both[0][0], both[1][0]
    step = ours.backward.step
    sites = pair.landmarks(step, Kind.FORWARD, Kind.BACKWARD)
    autocast = next(filter(None, (each.details["autocast"] for each in pair.ours.forwards)), None)
    for is_cast in (False, True):
        keys = [k for k, c in ours.is_cast.items() if c == is_cast != theirs.is_cast.get(k, c)]
        if names := names_of(keys):
            how = f"cast{f' to {autocast}' if autocast else ''}"
            own = f"used in {pair.ours.weights[keys[0]][0].layout['dtype']}"
            yield Change(
                topic="cast",
                step=step,
                tensors=names,
                message=f"In this forward pass {some_of(names)} {'are' if len(names) > 1 else 'is'}"
                f" {how if is_cast else own}, and in the good run {own if is_cast else how}.",
                sites=sites,
                remedy="Keep that layer outside autocast, as the good run does."
                if is_cast
                else "See that autocast reaches that layer. A custom function, or an operation "
                "with out=, must cast its inputs itself.",
            )
            return
    counts = [{each.casts for each in side} for side in both]
    is_same_otherwise = (ours.of_model, ours.of_loss) == (theirs.of_model, theirs.of_loss)
    if is_same_otherwise and len(counts[0]) == len(counts[1]) == 1 and counts[0] != counts[1]:
        yield Change(
            topic="cast",
            step=step,
            message=f"The same operations lead to this loss with {counted(ours.casts, 'cast')}, "
            f"and in the good run with {theirs.casts}. So some run in another dtype.",
            sites=sites,
            remedy="Look for a .float() or a .to() that is new or gone, as around a softmax, a "
            "normalisation or the loss.",
        )
