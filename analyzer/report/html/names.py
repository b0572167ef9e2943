"""Calls as the user wrote them, and short enough for a bar."""

from ranktrace._analyzer.report.content.describe import describe_event
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.training.loss_scaling import scale_call_of
from ranktrace._tracer.format.vocabulary import Kind

_NAMES: dict[str, str] = {
    Kind.LOADER_PASS: "iter(loader)",
    Kind.BATCH: "batch",
    Kind.FRAMEWORK_BACKWARD: "{}()",
    Kind.OPTIMIZER_STEP: "{}.step()",
    Kind.SCHEDULER_STEP: "{}.step()",
    Kind.FRAMEWORK_SCHEDULER_STEP: "{}.step()",
    Kind.ZERO_GRAD: "zero_grad()",
    Kind.CLIP: "{}()",
    Kind.FRAMEWORK_CLIP: "{}()",
    Kind.SCALE_LOSS: "scaler.scale()",
    Kind.UNSCALE: "scaler.unscale_()",
    Kind.SCALER_STEP: "scaler.step()",
    Kind.SCALER_UPDATE: "scaler.update()",
    Kind.WAIT: "wait",
    Kind.NO_SYNC: "no_sync()",
    Kind.DDP_WRAP: "wrap in DDP",
    Kind.DDP_FORWARD: "DDP",
    Kind.PARAMETERS_CHANGED: "parameters changed",
    Kind.MODE: "mode",
    Kind.TAKE_STATE: "{}.state_dict()",
    Kind.LOAD_STATE: "{}.load_state_dict()",
    Kind.SAVE_FILE: "save",
    Kind.LOAD_FILE: "load",
    Kind.WARNING: "{}",
    Kind.EXCEPTION: "{}",
    Kind.SNAPSHOT: "ranktrace takes a snapshot",
    Kind.RESTORE: "ranktrace restores a snapshot",
    Kind.WATCH: "ranktrace watches ops",
    Kind.BLACK_BOX: "ranktrace saves the last batches",
}


def short_name(event: Event) -> str:
    if event.kind == Kind.OP:
        return event.subject.removeprefix("aten.").removesuffix(".default")
    return _NAMES[event.kind].format(event.subject) if event.kind in _NAMES else event.name


def remark(step: Step, events: list[Event]) -> str:
    """On one call, or on a row of like calls."""
    first, *others = dict.fromkeys(map(describe_event, events))
    if (
        events[0].kind == Kind.BACKWARD
        and first.startswith("loss")
        and scale_call_of(step, events[0])
    ):
        first = f"scaled {first}"
    return f"{first} … {describe_event(events[-1])}" if others else first
