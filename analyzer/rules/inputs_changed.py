import math
from collections.abc import Iterator

from ranktrace._analyzer.check.baseline.change import Change, ChangeEvidence, baseline_rule
from ranktrace._analyzer.check.baseline.divergence import DivergenceStage
from ranktrace._analyzer.check.baseline.invariants import factor_apart, split_ranks, times
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.finding import Category, Severity, Site, site
from ranktrace._analyzer.compare.sketches import root_mean_square
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.training.data_loading import loader_passes
from ranktrace._analyzer.words import percent, some_of
from ranktrace._tracer.format.reading.reader import RecordedTensor
from ranktrace._tracer.format.vocabulary import Kind, Role

Calls = list[tuple[Event, dict[str, RecordedTensor]]]
_PARTINGS = {
    DivergenceStage.SAMPLES: "Until here the run equals the good run, but this call gets "
    "other samples.",
    DivergenceStage.INPUT: "From the same samples as in the good run, this call gets inputs "
    "that differ "
    "by {}.",
    DivergenceStage.TARGET: "The model's input is the same as in the good run, but the rest "
    "of the batch is "
    "not, and neither is the loss.",
}
_LEAST_FACTOR, _FEWEST_ELEMENTS, _MOST_STEPS = 3, 32, 64


@baseline_rule("inputs-changed", Category.DATA, explained_by=["data", "loading-changed"])
def check(pair: RankPair) -> Iterator[Change]:
    """A model is given other arguments, axes or scales of input than in the good run.

    Inputs that repeat, and ranks that no longer share a batch, count too. With the same seed and
    dataset, so does any other input or target that is made of the same samples.

    **Why it matters.** A lost normalisation or attention mask, swapped axes and misaligned labels
    raise no error.

    **Fix.** Compare the preprocessing, for training and for evaluation, with the good run's.

    **Not reported.** Other data of about the same scale, within a factor of three. Other sizes of
    an axis are `info`.
    """
    ours, theirs = _calls(pair.ours), _calls(pair.theirs)
    is_stage = not pair.runs.same_layout and pair.ours.weights.keys() != pair.theirs.weights.keys()
    for callee in (each for each in ours if each in theirs and not is_stage):
        forward = ours[callee][0][0]
        for topic, message, severity in _differences(ours[callee], theirs[callee]):
            yield Change(
                topic=f"{topic} {callee}",
                step=forward.step,
                message=f"This call of {callee[0]} {message}.",
                sites=_sites(pair, forward),
                remedy="Prepare and pass the inputs as the good run does.",
                severity=severity,
                evidence=ChangeEvidence.SCALE
                if topic == "scale" and not _comes_first(pair.ours, forward)
                else ChangeEvidence.HABIT,
            )
    yield from _rows(pair)
    yield from _repeats(pair)
    for _, step, is_apart in split_ranks(pair, _first_input):
        yield Change(
            topic="ranks",
            step=step,
            ranks=tuple(pair.runs.run.ranks),
            message=f"The ranks are given {'different' if is_apart else 'the same'} inputs. In "
            f"the good run they {'share theirs' if is_apart else 'each have their own'}.",
            sites=_sites(pair, pair.ours.rank.steps[step].training_forwards[0]),
            remedy="Divide the data by the data-parallel rank, and by no other.",
        )
    found = pair.parting_at(*_PARTINGS)
    # Held-out data can be exchanged by itself, if somebody asks for that.
    is_held_out = (
        found and found.stage == DivergenceStage.SAMPLES and not found.event.details["grad"]
    )
    if found and not (is_held_out and not pair.runs.same_request):
        yield Change(
            topic="values",
            step=found.event.step,
            message=_PARTINGS[found.stage].format(percent(found.distance, estimate=True)),
            sites=_sites(pair, found.event) + pair.landmarks(found.event.step, Kind.FORWARD),
            remedy="Compare the transforms, the collation and the labels with the good run's.",
            evidence=ChangeEvidence.LOCKSTEP,
        )


def _sites(pair: RankPair, call: Event) -> list[Site]:
    batch = pair.ours.rank.steps[call.step].last_before(call, Kind.BATCH)
    origins = [e for e in pair.ours.events(Kind.SAMPLER) if batch and e.subject == batch.subject]
    backward = [] if batch else pair.landmarks(call.step, Kind.BACKWARD)
    return site(call) + site(batch) + site(next(iter(origins), None)) + backward


def _comes_first(side: MatchedRank, forward: Event) -> bool:
    """Later models are given what earlier ones have made."""
    return side.callee(forward) == side.callee(side.forwards[0])


def _calls(side: MatchedRank) -> dict[tuple[str, bool], Calls]:
    found: dict[tuple[str, bool], Calls] = {}
    for forward in side.early_forwards:
        inputs = {name: tensor for (_, name), tensor in forward.tensors(Role.INPUT).items()}
        if inputs:
            found.setdefault((side.callee(forward), forward.details["grad"]), []).append(
                (forward, inputs)
            )
    return found


def _differences(ours: Calls, theirs: Calls) -> Iterator[tuple[str, str, Severity | None]]:
    always, ever = (
        [join(*(set(inputs) for _, inputs in calls)) for calls in (ours, theirs)]
        for join in (set.intersection, set.union)
    )
    if len(ever[0]) < len(always[1]):
        lost = some_of([_argument(name) for name in sorted(always[1] - ever[0])])
        yield "arguments", f"lacks {lost}, which the good run passes", None
    for name in sorted(always[0] & always[1]):
        own, good = ([inputs[name] for _, inputs in calls] for calls in (ours, theirs))
        shapes = [{tuple(each.layout["shape"]) for each in tensors} for tensors in (own, good)]
        first, usual = own[0].layout["shape"], good[0].layout["shape"]
        is_swapped = first != usual and sorted(first) == sorted(usual)
        is_fixed = all(len({shape[1:] for shape in each}) == 1 for each in shapes)
        if is_fixed and (first[1:] != usual[1:] or len(first) != len(usual)):
            message = f"gets {_argument(name)} as {first}, and in the good run as {usual}"
            is_wrong = is_swapped or len(first) != len(usual)
            yield "shape", message, None if is_wrong else Severity.INFO
        if factor := factor_apart(_scales(own), _scales(good), _LEAST_FACTOR):
            yield "scale", f"gets {_argument(name)} {times(factor)} in the good run", None


def _argument(name: str) -> str:
    return f"argument {name}" if name[:1].isdigit() else name


def _scales(tensors: list[RecordedTensor]) -> list[float]:
    sizes = [math.prod(tensor.layout["shape"]) for tensor in tensors]
    if min(sizes) < _FEWEST_ELEMENTS or not all("float" in t.layout["dtype"] for t in tensors):
        return []
    return [root_mean_square(tensor) for tensor in tensors]


def _first_input(_side: MatchedRank, step: Step) -> dict[str, tuple[int, ...]]:
    forwards = step.training_forwards
    rollups = forwards[0].rollups(Role.INPUT) if forwards else ()
    return {"input": rollups} if rollups else {}


def _rows(pair: RankPair) -> Iterator[Change]:
    ours, theirs = (
        {
            tuple(tensor.layout["shape"][:1])
            for step in side.steps[:2]
            for forward in step.training_forwards[:1]
            for tensor in list(forward.tensors(Role.INPUT).values())[:1]
        }
        for side in (pair.ours, pair.theirs)
    )
    # Without a batch size, the rows are the dataset's, or are tokens or nodes.
    sizes = [
        {e.outcome.get("samples") for e in s.rank.of_kind(Kind.BATCH)[:2]}
        for s in (pair.ours, pair.theirs)
    ]
    is_batched = (
        bool(sizes[0])
        and sizes[0] == sizes[1]
        and sizes[1] == {rows for each in theirs for rows in each}
    )
    if (
        is_batched
        and len(ours) == len(theirs) == 1
        and ours != theirs
        and all(ours)
        and pair.has_same_shapes
    ):
        forward = next(f for step in pair.ours.steps for f in step.training_forwards)
        yield Change(
            topic="rows",
            step=forward.step,
            message=f"Of {min(theirs)[0]} samples, this call gets {min(ours)[0]} rows. In "
            "the good run it gets one for each.",
            sites=_sites(pair, forward),
            remedy="See what the collation and the preprocessing do to the batch axis.",
        )


def _repeats(pair: RankPair) -> Iterator[Change]:
    """A smaller dataset comes round sooner, so this needs one of the same size."""
    length = min(len(pair.ours.steps), len(pair.theirs.steps), _MOST_STEPS)
    ours, theirs = (
        [_first_input(side, step).get("input") for step in side.steps[:length]]
        for side in (pair.ours, pair.theirs)
    )
    distinct = len(set(ours))
    is_plain = bool(loader_passes(pair.ours.rank)) or distinct == 1 or pair.runs.same_plan
    is_alike = pair.runs.same_data_size and pair.runs.same_layout and is_plain
    if is_alike and len(set(theirs)) == length > 3 and 3 * distinct <= 2 * length and all(ours):
        index = next(n for n, each in enumerate(ours) if each in ours[:n])
        earlier, step = (pair.ours.steps[n] for n in (ours.index(ours[index]), index))
        yield Change(
            topic="repeats",
            step=step.number,
            message=f"This call gets the input of step {earlier.number} again, and {length} steps "
            f"have only {distinct} different ones. In the good run each has its own.",
            sites=_sites(pair, step.training_forwards[0]),
            remedy="Fetch, shuffle and augment anew, and do not cache what is random.",
        )
