"""What the first divergence of two runs comes from, and in which module."""

from collections.abc import Iterator
from dataclasses import replace

from ranktrace._analyzer.diff.layouts.step_view import RunScope
from ranktrace._analyzer.diff.result import CHECKPOINT, PARAMETER, DiffResult, Divergence, RankEvent
from ranktrace._analyzer.diff.sections import DivergenceOrigin, EditKind, LearningRatePair
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import Step, StepEnding
from ranktrace._analyzer.training.rng import generators_drawn_in
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.vocabulary import DEEP_ROLES, Kind, Role

_BY_ROLE: dict[str, DivergenceOrigin] = {
    "": DivergenceOrigin.CALLS,
    PARAMETER: DivergenceOrigin.MODEL,
    CHECKPOINT: DivergenceOrigin.CHECKPOINT,
    Role.LOADED: DivergenceOrigin.CHECKPOINT,
    Role.RNG_BEFORE: DivergenceOrigin.RNG,
    Role.RNG_AFTER: DivergenceOrigin.RNG,
    Role.BATCH: DivergenceOrigin.DATA,
    Role.INPUT: DivergenceOrigin.DATA,
    Role.SAMPLE: DivergenceOrigin.DATA,
    Role.HYPERPARAMETER: DivergenceOrigin.HYPERPARAMETERS,
    Role.LOSS_SCALE: DivergenceOrigin.HYPERPARAMETERS,
    Role.RECEIVED: DivergenceOrigin.COMMUNICATION,
    Role.UPDATED_WEIGHT: DivergenceOrigin.UPDATE,
    Role.OPTIMIZER_STATE: DivergenceOrigin.UPDATE,
}
_JUMP = 5  # a fault makes the gap leap, and rounding makes it creep


def find_origin(
    comparison: DiffResult, ours: RunScope, theirs: RunScope, *, is_split: bool
) -> None:
    """`is_split` says that the sides divide the work differently."""
    _compare_rates(comparison, ours, theirs)
    if (first := comparison.first) is None:
        return
    rank = next(rank for rank in ours.ranks if rank.number == first.rank)
    origin = _BY_ROLE.get(first.role, DivergenceOrigin.COMPUTATION)
    if first.role in (Role.WEIGHT, Role.BUFFER, Role.LOADED):
        origin = _origin_of_weights(comparison, first, rank, ours.start)
    if origin in (DivergenceOrigin.COMPUTATION, DivergenceOrigin.UPDATE) and _has_crept(
        comparison, first
    ):
        origin = DivergenceOrigin.DRIFT
    if origin == DivergenceOrigin.COMPUTATION and is_split:
        origin = _blame_the_split(comparison, rank.steps[first.step]) or origin
    if origin == DivergenceOrigin.COMPUTATION and _is_frozen_on_one_side(first, rank):
        origin = DivergenceOrigin.MODEL
        comparison.remarks.append(f"{first.name} is frozen in only one of the runs.")
    comparison.origin = origin
    comparison.remarks += _modes(comparison, first)
    if first.role in DEEP_ROLES:
        comparison.module = _module_of(first, rank)


def date_by_order(comparison: DiffResult, ours: Rank, theirs: Rank) -> None:
    """Calls that changed places are harmless, unless values differ from there on."""
    if (first := comparison.first) is None or first.rank != ours.number:
        return
    edits = (
        edit for hunk in comparison.order if hunk.steps[0] == first.step for edit in hunk.edits
    )
    moved = [edit for edit in edits if edit.change in (EditKind.MOVED_FROM, EditKind.MOVED_TO)]
    own = next((edit.event for edit in moved if not edit.side), None)
    if own and own.seq < first.order[1] and own.kind != Kind.COLLECTIVE:
        other = next(edit.event for edit in moved if edit.side and edit.event.name == own.name)
        when = ("earlier", "later") if not moved[0].side else ("later", "earlier")
        comparison.add_calls(ours.number, own, *(f"called {each}" for each in when))
        comparison.divergences[-1] = replace(
            comparison.divergences[-1], other=RankEvent(theirs, other), side=1
        )


def _origin_of_weights(
    comparison: DiffResult, first: Divergence, rank: Rank, start: int
) -> DivergenceOrigin:
    if first.step == start:
        is_other_model = any(
            each.topic == "parameter" and each.name != "frozen" for each in comparison.setup
        )
        return DivergenceOrigin.MODEL if is_other_model else DivergenceOrigin.INITIAL_WEIGHTS
    if first.role == Role.LOADED:
        return DivergenceOrigin.CHECKPOINT
    if rank.steps[first.step - 1].ending == StepEnding.BY_HAND:
        return DivergenceOrigin.UPDATE
    return (
        DivergenceOrigin.OVERWRITTEN if first.role == Role.WEIGHT else DivergenceOrigin.COMPUTATION
    )


def _has_crept(comparison: DiffResult, first: Divergence) -> bool:
    """Whether the steps before were nearly as far apart, and the tensor does not stand out."""
    if comparison.tolerance.is_exact or not first.tensors:
        return False
    column = 2 if first.kind == "weight" else 1
    before = [row[column] or 0.0 for row in comparison.measured if row.step < first.step]
    size = first.tensors.distance if first.kind == "weight" else first.distance
    return len(before) > 1 and size < _JUMP * max(before)


def _blame_the_split(comparison: DiffResult, step: Step) -> DivergenceOrigin | None:
    forwards = step.training_forwards
    if any(forward.details["norm"][0] for forward in forwards):
        comparison.remarks.append(
            "The model normalises by the statistics of each rank's or micro-batch's own samples, "
            "so it computes something else when the batch is split differently."
        )
    if any(map(generators_drawn_in, forwards)):
        comparison.remarks.append(
            "The forward pass draws random numbers, as dropout does, and other layouts draw other "
            "ones. Turn that off to compare the rest."
        )
        return DivergenceOrigin.RNG
    return None


def _is_frozen_on_one_side(first: Divergence, rank: Rank) -> bool:
    if first.kind != "gradient" or first.other is None:
        return False
    answers = set()
    for side in (rank, first.other.rank):
        models = side.of_kind(Kind.MODEL)
        answers.add(any(first.name in model.details["frozen"] for model in models))
    return len(answers) > 1


def _modes(comparison: DiffResult, first: Divergence) -> Iterator[str]:
    """A forward pass depends on these as it does on its inputs."""

    def modes(call: Event) -> list[str]:
        details = (call.inside(Kind.FORWARD) or call).details
        return [
            "in training mode" if details["training"] else "in eval mode",
            f"under autocast to {details['autocast']}"
            if details["autocast"]
            else "without autocast",
            f"with {counted(details['dropout'][0], 'dropout layer')} on",
        ]

    if first.other and first.role in (Role.OUTPUT, Role.INNER_OUTPUT):
        calls = (first.event, first.other.event)
        if all(call.kind == Kind.FORWARD or call.inside(Kind.FORWARD) for call in calls):
            (a, b), pairs = comparison.sides, zip(*map(modes, calls), strict=True)
            for ours, theirs in [pair for pair in pairs if pair[0] != pair[1]][:1]:
                yield f"The forward pass runs {ours} in {a}, and {theirs} in {b}."


def _module_of(first: Divergence, rank: Rank) -> str:
    """What goes into a module, or comes back to it, was made by the one around it."""
    event = first.event
    if event.kind == Kind.OP:
        return str(event.details["module"])
    if first.role in (Role.INNER_OUTPUT, Role.INNER_INPUT_GRADIENT):
        return event.subject
    step = rank.steps[event.step]
    if first.role == Role.INNER_OUTPUT_GRADIENT:  # unless it is the next module's result
        same = set(event.column(first.role, "hash").values())
        for later in reversed(step.of_kind(Kind.MODULE_BACKWARD)):
            if same & set(later.column(Role.INNER_INPUT_GRADIENT, "hash").values()):
                return later.subject
    inner: Event = event.link or event
    return next((e.subject for e in reversed(step.of_kind(Kind.MODULE)) if e.spans(inner)), "")


def _compare_rates(comparison: DiffResult, ours: RunScope, theirs: RunScope) -> None:
    a, b = (scope.ranks[0].steps[scope.start : -1] for scope in (ours, theirs))
    pairs = list(zip(a, b, strict=False))
    rates = {x.number: (x.learning_rate, y.learning_rate) for x, y in pairs}
    known = {
        step: LearningRatePair(x, y)
        for step, (x, y) in rates.items()
        if x is not None and y is not None
    }
    if not any(each.kind == "hyperparameter" for each in comparison.divergences):
        return
    if all(each.a == each.b for each in known.values()):
        return
    comparison.rates = known
    counts = [sum(len(pair[n].of_kind(Kind.SCHEDULER_STEP)) for pair in pairs[1:]) for n in (0, 1)]
    if counts[0] != counts[1]:
        slow, fast = sorted((0, 1), key=counts.__getitem__)
        pace = f": {counts[fast] / counts[slow]:.3g} times as fast" if counts[slow] else ""
        comparison.remarks.append(
            f"In {len(pairs) - 1} updates, {comparison.sides[fast]} steps its scheduler "
            f"{counts[fast]} times and {comparison.sides[slow]} {counts[slow]} times{pace}."
        )
