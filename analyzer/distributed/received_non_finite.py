"""Tells a rank that made a NaN from one that was handed it with an activation or a gradient.

Under tensor, pipeline and expert parallelism a NaN reaches other ranks within one forward or
backward pass, so the phase in which it shows is the same on all of them.
"""

from ranktrace._analyzer.trace.events import Event, is_kind
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.training.non_finite import NonFiniteOrigin, NonFinitePhase
from ranktrace._tracer.format.vocabulary import Kind, Role


def without_receivers(
    steps: dict[int, Step], origins: dict[int, NonFiniteOrigin]
) -> dict[int, NonFiniteOrigin]:
    """Leave out the ranks that were handed their non-finite values, if another rank made some."""
    makers = {}
    for rank, origin in origins.items():
        if origin.phase <= NonFinitePhase.BACKWARD and not _was_handed_one(steps[rank], origin):
            makers[rank] = origin
    return makers or origins


def _was_handed_one(step: Step, origin: NonFiniteOrigin) -> bool:
    """Return whether a rank received a non-finite value before it sent one or showed its own."""
    first_showing = origin.calls[0]
    if first_showing is None:
        return False
    scatters = []
    for event in step.of_kind(Kind.COLLECTIVE, Kind.STAGE_INPUT):
        if event.seq > first_showing.last_seq:
            break
        if _is_bucket(event):
            if event.subject == "reduce_scatter":
                scatters.append(event)
        elif event.nonfinite(Role.SENT):
            return False
        elif event.nonfinite(Role.RECEIVED):
            return True
    # Under FSDP a rank's own gradients show only in what it sends to be reduced.
    if origin.phase != NonFinitePhase.BACKWARD or any(s.nonfinite(Role.SENT) for s in scatters):
        return False
    return any(scatter.nonfinite(Role.RECEIVED) for scatter in scatters)


def _is_bucket(event: Event) -> bool:
    """Flat buffers hold parameters or their gradients, from which backward computes no others."""
    return is_kind(event, Kind.COLLECTIVE) and len(event.details.get("shape", ())) < 2
