"""Records the `scheduler_attached` event, without which a scheduler that never steps is unseen.

The probe `schedulers` notes each scheduler as it is made, and the probe `optimizers` records the
event when that scheduler's optimizer steps. An optimizer that is made and dropped leaves no event.
"""

from ranktrace._tracer.format.event_details import SchedulerAttachedDetails
from ranktrace._tracer.format.vocabulary import Kind
from ranktrace._tracer.runtime.identity import IdentityMap
from ranktrace._tracer.runtime.process.stacks import Stack
from ranktrace._tracer.runtime.recorder import Recorder

_by_optimizer: IdentityMap[object, tuple[SchedulerAttachedDetails, Stack | None]] = IdentityMap()


def note_attached_scheduler(
    optimizer: object, details: SchedulerAttachedDetails, origin: Stack | None
) -> None:
    """Remember an optimizer's latest scheduler. One that chains others is made after its parts."""
    _by_optimizer[optimizer] = (details, origin)


def declare_attached_scheduler(recorder: Recorder, label: str, optimizer: object) -> None:
    """Record the event once for each optimizer that has a scheduler."""
    attached = _by_optimizer.get(optimizer)
    if attached and recorder.is_first_time((Kind.SCHEDULER_ATTACHED, label)):
        details, origin = attached
        recorder.event(Kind.SCHEDULER_ATTACHED, label, details, stack=origin)
