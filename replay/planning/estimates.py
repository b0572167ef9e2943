"""Estimates from the recording's times how long a replay will take on the same kind of machine."""

from collections.abc import Sequence
from itertools import pairwise

from ranktrace._analyzer.trace.cuda_graphs import captures_calls
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._replay.result import ReplayMethod
from ranktrace._tracer.format.tensor_files import FIRST_USABLE_SNAPSHOT
from ranktrace._tracer.format.vocabulary import Kind, Note

_SKIPPED_IN_DRY_STEPS = (Kind.FORWARD, Kind.BACKWARD, Kind.OPTIMIZER_STEP, Kind.CLIP)
_SAVES = (Kind.SAVE_FILE, Kind.SAVE_TENSORS)
# To fake one of the calls above, and to run the script's own lines around it.
_SECONDS_FOR_A_DRY_CALL = 0.001


def seconds_to_rerun(rank: Rank, last_call: Event) -> float:
    """Return how long the rank's process took from its start to the end of a call.

    The time in a scheduler's queue and in earlier attempts of a restarted job does not count.
    """
    events = [event for event in rank.events if event.seq <= last_call.seq]
    start_up = max(_start(events[0]) - rank.process["started"], 0.0)
    return start_up + _duration(events) + _end(last_call) - _start(last_call)


def warm_up_steps(rank: Rank, last_skipped_seq: int) -> int:
    """Return how many steps must really run before a shortcut to the event with this number.

    They create what a snapshot fills, and capture the program's CUDA graphs. A graph that
    `torch.compile` captures inside a pass is captured again whenever it is needed.
    """
    steps = FIRST_USABLE_SNAPSHOT
    for capture in rank.of_kind(Kind.GRAPH_CAPTURE):
        is_programs = captures_calls(capture) and not capture.inside(Kind.FORWARD, Kind.BACKWARD)
        if is_programs and capture.seq < last_skipped_seq:
            steps = max(steps, capture.predicted_step + 1)
    return steps


def seconds_saved(rank: Rank, method: ReplayMethod, last_skipped_seq: int) -> float:
    """Return how much quicker than a re-run a shortcut gets to the event with this number."""
    skipped = []
    warm_up = warm_up_steps(rank, last_skipped_seq)
    for event in rank.events:
        if event.predicted_step >= warm_up and event.seq < last_skipped_seq:
            skipped.append(event)
    if not skipped:
        return 0.0
    recorded = _duration(skipped) + _end(skipped[-1]) - _start(skipped[-1])
    if method == ReplayMethod.SPLICE:
        return recorded
    calls = []
    for event in skipped:
        if event.kind in _SKIPPED_IN_DRY_STEPS and not event.inside(*_SKIPPED_IN_DRY_STEPS):
            calls.append(event)
    in_calls = sum(_end(call) - _start(call) for call in calls)
    if not rank.file.named_notes(Note.DEVICE):
        return in_calls
    # Calls only queue work for a GPU. Its time shows wherever the script waits, as at
    # `loss.item()`, so what dry steps still do is added up instead.
    dry = _seconds_of_input_and_output(skipped) + len(calls) * _SECONDS_FOR_A_DRY_CALL
    return max(recorded - dry, in_calls)


def _seconds_of_input_and_output(events: Sequence[Event]) -> float:
    """Return the time spent on batches and checkpoints. A save is recorded when it is over."""
    seconds = 0.0
    for event in events:
        if event.kind == Kind.BATCH and not event.inside(Kind.BATCH):
            seconds += _end(event) - _start(event)
    for before, event in pairwise(events):
        if event.kind in _SAVES:
            seconds += max(_start(event) - _end(before), 0.0)
    return seconds


def _duration(events: Sequence[Event]) -> float:
    """A trace that `trace replay -o` saved jumps from the recording's time to the replay's."""
    seconds = 0.0
    for before, event in pairwise(events):
        if event.kind != Kind.RESTORE:
            seconds += _start(event) - _start(before)
    return seconds


def _start(event: Event) -> float:
    return event.start_ns / 1e9


def _end(event: Event) -> float:
    return (event.end_ns or event.start_ns) / 1e9
