"""Finds parameters and buffers that a model uses with whatever their memory happened to hold."""

from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, merge_across_shards, per_rank, rule
from ranktrace._analyzer.trace.events import Event, keys_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site, site_and_caller, site_of_last
from ranktrace._analyzer.training.checkpoints import state_loads
from ranktrace._analyzer.training.models import running_statistics
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.event_details import CallOutcome, UnwrittenDetails
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.tensor import RecordedTensor
from ranktrace._tracer.format.vocabulary import Kind, Role

# No initialisation and no checkpoint has a trainable tensor whose largest element lies outside
# this range, unless it is all zeros. Pointers and text, read as floats, mostly do.
_SMALLEST_PLAUSIBLE = 1e-30
_LARGEST_PLAUSIBLE = 1e15
# One update seldom takes a weight further from zero. An initialisation from the first batch does.
_LARGEST_FIRST_UPDATE = 0.05

_UnwrittenEvent = Event[UnwrittenDetails, CallOutcome]


@rule(
    "state-never-written",
    Category.CHECKPOINT,
    Severity.ERROR,
    needs=[needs.backward],
    silence_needs=[needs.watched_models, needs.gradient_values],
    explained_by=["weights-not-loaded"],
    explains=[
        "non-finite",
        "exploding-gradients",
        "vanishing-gradients",
        "dead-units",
        "loss-scale-collapsed",
        "loss-spike",
        "replicas-diverged",
        "update-has-no-effect",
        "updates-round-away",
        "all-gradients-zero",
        "layer-gradients-zero",
        "weights-never-updated",
        "update-size-wrong",
    ],
    also_reads=[Probe.ALLOCATIONS],
)
@merge_across_shards
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """A model uses a parameter or buffer that was allocated without values and never given any.

    **Why it matters.** `to_empty`, `skip_init` and `torch.empty` leave whatever the memory held:
    often zeros, so that nothing fails, and on another day NaN. No checkpoint holds a non-persistent
    buffer, and `reset_parameters` knows only its own layer's tensors.

    ```python
    model.to_empty(device="cuda")
    model.load_state_dict(state)  # rotary frequencies are not in it
    ```

    **Fix.** Initialise or load every parameter and buffer, after the call that allocates it.

    **Not reported.** Tensors that are not used in the first two steps, that the first forward pass
    fills, or that were written in part; frozen parameters; buffers that their module's `forward`
    does not read; and buffers that are written later, as caches and queues are. A buffer that a
    constructor left empty is `info`.
    """
    unwritten = [event for event in rank.of_kind(Kind.UNWRITTEN) if _is_unwritten(rank, event)]
    certain = [event for event in unwritten if _is_surely_read(rank, event)]
    buffers = [event for event in unwritten if _has_elements(event)]
    if certain:
        yield _report(rank, certain, None)
    elif fault := _report_garbage(rank):
        yield fault
    elif buffers and rank.ended_well:
        yield _report(rank, buffers, Severity.INFO)


def _has_elements(event: _UnwrittenEvent) -> bool:
    """A buffer of a single element may be there only to be asked for its device."""
    return all(each.value is None for each in event.tensors(Role.ALLOCATED).values())


def _is_unwritten(rank: Rank, event: _UnwrittenEvent) -> bool:
    """Return whether the tensor kept its bits until it was used, and is no cache to be filled."""
    allocated = list(event.hashes(Role.ALLOCATED).values())
    if not allocated or allocated != list(event.hashes(Role.INSPECTED).values()):
        return False
    if _is_read_before_each_write(rank, event):
        return True
    key = (event.subject, event.details["name"])
    for call in reversed([*rank.of_kind(Kind.FORWARD), *rank.of_kind(Kind.EXIT)]):
        hashes = call.hashes(Role.BUFFER) | call.hashes(Role.WEIGHT)
        if key in hashes:
            return call.seq < event.seq or hashes[key] in allocated
    return True


def _is_read_before_each_write(rank: Rank, event: _UnwrittenEvent) -> bool:
    """Return whether the tensor is a trained weight or a running statistic."""
    name = event.details["name"]
    if name in running_statistics(rank, event.subject):
        return True
    return event.inside(Kind.BACKWARD, Kind.OPTIMIZER_STEP) is not None


def _is_surely_read(rank: Rank, event: _UnwrittenEvent) -> bool:
    """A constructor may allocate a buffer as a cache, which this run did not need."""
    return event.details["origin"] == "materialised" or _is_read_before_each_write(rank, event)


def _report(rank: Rank, events: list[_UnwrittenEvent], severity: Severity | None) -> Fault:
    first = events[0]
    names = [event.details["name"] for event in events]
    calls = [call for call in rank.of_kind(Kind.FORWARD) if call.subject == first.subject]
    use = calls[0] if calls else rank.of_kind(Kind.BACKWARD)[0]
    remedy = "Initialise them in the constructor, or load them."
    loads = []
    if first.details["origin"] == "materialised":
        remedy = "Compute, initialise or load them again after this line."
        loads = state_loads(rank, "module", before=first.seq)
    message = f"Nothing has written {some_of(names)}, so the model uses what the memory held."
    if not any(_is_read_before_each_write(rank, each) for each in events):
        # The code may ask only for a buffer's shape, or lie in a branch that did not run.
        severity = severity or Severity.WARNING
        message = (
            f"Nothing has written {some_of(names)}. Where `forward` reads that, it gets whatever "
            "the memory held."
        )
    allocation = site(first, "allocates them")
    callers = site_and_caller(first)[1:]
    return Fault(
        step=min(use.step, first.step),
        ranks=[rank.number],
        tensors=names,
        message=message,
        sites=allocation
        + site_of_last(loads, "leaves them out")
        + site(use, "uses them")
        + callers,
        remedy=remedy,
        severity=severity,
    )


def _report_garbage(rank: Rank) -> Fault | None:
    """Go by the values where the allocation was not seen, as with `torch.FloatTensor(m, n)`."""
    backward = rank.of_kind(Kind.BACKWARD)[0] if rank.of_kind(Kind.BACKWARD) else None
    if backward is None:
        return None
    with_gradient = keys_of(backward.digests(Role.GRADIENT), "keys")
    weights: dict[TensorKey, RecordedTensor] = {}
    forwards = {}
    for forward in rank.steps[backward.step].training_forwards:
        weights |= forward.tensors(Role.WEIGHT)
        forwards[forward.subject] = forward
    garbage = [key for key in weights if key in with_gradient and _is_garbage(weights[key])]
    if not garbage or _is_filled_in_first_pass(rank, garbage[0], weights[garbage[0]]):
        return None
    owner = garbage[0][0]
    names = [name for _, name in garbage]
    declarations = [model for model in rank.of_kind(Kind.MODEL) if model.subject == owner]
    largest = float(weights[garbage[0]].fingerprint["max_abs"])
    return Fault(
        step=backward.step,
        ranks=[rank.number],
        tensors=names,
        message=f"Training starts from what looks like uninitialised memory in {some_of(names)}.",
        sites=site_of_last(declarations, "makes the model")
        + site(forwards.get(owner), "uses them"),
        consequence=f"The largest element of {names[0]} is {largest:.1e}.",
        remedy="Initialise them in the constructor, or load them.",
        severity=Severity.WARNING,
    )


def _is_garbage(tensor: RecordedTensor) -> bool:
    largest = float(tensor.fingerprint["max_abs"])
    return 0 < largest < _SMALLEST_PLAUSIBLE or largest > _LARGEST_PLAUSIBLE


def _is_filled_in_first_pass(rank: Rank, key: TensorKey, before: RecordedTensor) -> bool:
    """Return whether the first update cannot have started from these values."""
    if not rank.updates:
        return False
    after = rank.updates[0].weights("max_abs").get(key)
    largest = float(before.fingerprint["max_abs"])
    if after is None:
        return False
    if largest > _LARGEST_PLAUSIBLE:
        return bool(0 < after < _LARGEST_PLAUSIBLE)
    return bool(after > _LARGEST_FIRST_UPDATE)
