"""Names and counts the calls that make up a training step, for the rule `calls-changed`.

The names, such as "forward pass of Net.encoder", are the same in a run and in its good run.
"""

from collections import Counter
from collections.abc import Iterator

from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.trace.events import Event, is_kind
from ranktrace._analyzer.trace.steps import Step
from ranktrace._tracer.format.vocabulary import Kind, Role

BACKWARD = "backward pass"
CLIPPING = "gradient clipping"

# A call has a usual count only if the steps show at most this many different counts, as when the
# last step of an epoch has fewer micro-batches than the others.
_MAX_DISTINCT_COUNTS = 2


def named_calls(side: MatchedRank, step: Step) -> Iterator[tuple[str, Event]]:
    """Yield a step's forward passes, backward passes, clippings and updates, each with its name."""
    updates = {update.outermost_step for update in step.updates if not update.skipped}
    # Reentrant checkpointing calls a module without gradients, and again inside backward.
    forwards = step.of_kind(Kind.FORWARD)
    recomputed = {side.callee(forward) for forward in forwards if forward.inside(Kind.BACKWARD)}
    for event in step.events:
        if is_kind(event, Kind.FORWARD) and event.subject and not event.inside(Kind.BACKWARD):
            callee = side.callee(event)
            has_grad = event.details["grad"] or callee in recomputed
            yield _forward_name(callee, has_grad=has_grad), event
        elif event.kind == Kind.DDP_FORWARD:
            yield from _calls_of_a_wrapper(side, event)
        elif event.kind == Kind.BACKWARD:
            yield BACKWARD, event
        elif event.kind == Kind.CLIP:
            yield CLIPPING, event
        elif event in updates:
            readings = event.readings_of(Role.UPDATED_WEIGHT)
            for model in sorted({side.model(reading.owner) for reading in readings}):
                yield f"update of {model}", event


def _forward_name(callee: str, *, has_grad: bool) -> str:
    return f"forward pass of {callee}" if has_grad else f"no-grad forward pass of {callee}"


def _calls_of_a_wrapper(side: MatchedRank, ddp_forward: Event) -> Iterator[tuple[str, Event]]:
    """Name the call of a module around DDP after the model inside, if it is no model itself.

    Fabric's wrapper is such a module in a trace of the first release.
    """
    outer = ddp_forward.parent
    if outer is None or outer.subject or not is_kind(outer, Kind.FORWARD):
        return
    for wrap in side.rank.of_kind(Kind.DDP_WRAP):
        if wrap.subject == ddp_forward.subject:
            path = [side.model(wrap.details["model"]), wrap.details["module"]]
            callee = ".".join(part for part in path if part)
            yield _forward_name(callee, has_grad=outer.details["grad"]), outer


def call_counts(side: MatchedRank, step: Step) -> Counter[str]:
    """Count a step's training forward passes, backward passes and clippings, by name.

    Calls inside an optimizer's closure are left out, since it repeats them as often as it needs.
    """
    counts: Counter[str] = Counter()
    for name, event in named_calls(side, step):
        if not name.startswith(("no-grad", "update")) and not event.inside(Kind.OPTIMIZER_STEP):
            counts[name] += 1
    return counts


def usual_call_counts(side: MatchedRank) -> dict[str, int]:
    """Return each call's largest count in a step, if at least half of the steps have that count."""
    by_step = [call_counts(side, step) for step in side.steps]
    usual = {}
    for name in set().union(*by_step):
        counts = [step_counts[name] for step_counts in by_step]
        largest = max(counts)
        if counts.count(largest) >= len(counts) / 2 and len(set(counts)) <= _MAX_DISTINCT_COUNTS:
            usual[name] = largest
    return usual
