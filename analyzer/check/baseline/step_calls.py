"""The calls that make up a training step, under names that are the same in both runs."""

from collections import Counter
from collections.abc import Iterator

from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.steps import Step
from ranktrace._tracer.format.vocabulary import Kind, Role

BACKWARD, CLIPPING = "backward pass", "gradient clipping"


def named_calls(side: MatchedRank, step: Step) -> Iterator[tuple[str, Event]]:
    updates = {update.outermost_step for update in step.updates if not update.skipped}
    # Reentrant checkpointing calls a module without gradients, and again inside backward.
    again = {side.callee(each) for each in step.of_kind(Kind.FORWARD) if each.inside(Kind.BACKWARD)}
    for event in step.events:
        if event.kind == Kind.FORWARD and event.subject and not event.inside(Kind.BACKWARD):
            has_grad = event.details["grad"] or side.callee(event) in again
            kind = "forward pass" if has_grad else "no-grad forward pass"
            yield f"{kind} of {side.callee(event)}", event
        elif event.kind == Kind.DDP_FORWARD and event.parent and not event.parent.subject:
            yield from _through_a_wrapper(side, event, event.parent)
        elif event.kind == Kind.BACKWARD:
            yield BACKWARD, event
        elif event.kind == Kind.CLIP:
            yield CLIPPING, event
        elif event in updates:
            owners = {side.model(each.owner) for each in event.readings_of(Role.UPDATED_WEIGHT)}
            yield from ((f"update of {owner}", event) for owner in sorted(owners))


def _through_a_wrapper(side: MatchedRank, call: Event, outer: Event) -> Iterator[tuple[str, Event]]:
    """A module around DDP that is no model itself, as Fabric's is in a first release's trace."""
    for wrap in side.events(Kind.DDP_WRAP):
        if wrap.subject == call.subject and outer.kind == Kind.FORWARD:
            kind = "forward pass" if outer.details["grad"] else "no-grad forward pass"
            path = filter(None, [side.model(wrap.details["model"]), wrap.details["module"]])
            yield f"{kind} of {'.'.join(path)}", outer


def call_counts(side: MatchedRank, step: Step) -> Counter[str]:
    """But for what a closure repeats as it pleases."""
    return Counter(
        call
        for call, event in named_calls(side, step)
        if not call.startswith(("no-grad", "update")) and not event.inside(Kind.OPTIMIZER_STEP)
    )


def usual_call_counts(side: MatchedRank) -> dict[str, int]:
    """The largest count of each call, if at least half of the steps have it."""
    by_step = [call_counts(side, step) for step in side.steps]
    most = {call: max(each[call] for each in by_step) for call in set().union(*by_step)}
    return {
        call: count
        for call, count in most.items()
        if 2 * sum(each[call] == count for each in by_step) >= len(by_step)
        and len({each[call] for each in by_step}) <= 2
    }
