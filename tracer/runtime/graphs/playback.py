"""Writes a graph's captured calls into the trace at each of its replays, and reads their tensors.

The calls up to the last reading of what the graph finds, such as the weights, are written before
the graph is launched. The others are written while it runs, and their readings queue behind it.
"""

from collections.abc import Callable, Container, Iterable
from typing import cast

import torch

from ranktrace._tracer.format.event_details import CollectiveDetails, GraphReplayOutcome
from ranktrace._tracer.format.schema import NO_EVENT
from ranktrace._tracer.format.vocabulary import Kind, Phase, Role
from ranktrace._tracer.runtime.collectives.device_progress import device_progress_of
from ranktrace._tracer.runtime.graphs.capture import (
    CapturedEvent,
    CapturedItem,
    GraphCapture,
    PostponedCount,
)
from ranktrace._tracer.runtime.graphs.readings import CapturedReading
from ranktrace._tracer.runtime.models.weights import read_changed_weights
from ranktrace._tracer.runtime.patching import Observation
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.spans import Span
from ranktrace._tracer.torch_private.autograd import inside_autograd_engine

# Details and outcomes that an eager call has only the first time, or only in the first steps.
_FIRST_TIME_KEYS = ("new_optimizer", "wider_state", "called")
_KINDS_THAT_TRAIN = (Kind.BACKWARD, Kind.OPTIMIZER_STEP, Kind.STEP_MARK)
# What the probes read at an eager call, and never at a captured one.
_ROLES_NEVER_READ: dict[Kind, tuple[Role, ...]] = {
    Kind.FORWARD: (Role.RNG_BEFORE, Role.RNG_AFTER),
    Kind.BACKWARD: (Role.RNG_BEFORE, Role.RNG_AFTER),
    Kind.COLLECTIVE: (Role.SENT, Role.RECEIVED),
}


class CapturedGraph:
    """What a finished capture holds."""

    def __init__(self, capture: GraphCapture, event: int) -> None:
        self.event = event  # the `graph_capture`
        self.calls = capture.calls
        self.items = capture.items
        self.kinds = {call.kind for call in self.calls.values()}
        self.trains = not self.kinds.isdisjoint(_KINDS_THAT_TRAIN)
        self.followed = _first_collectives(self.calls.values())
        self._is_new = True

    def readings(self) -> list[CapturedReading]:
        return [item for item in self.items if isinstance(item, CapturedReading)]

    def drop_first_time_events(self) -> None:
        """Leave out from now on what only the first replay is to record."""
        if not self._is_new:
            return
        self._is_new = False
        kept = []
        for item in self.items:
            if isinstance(item, CapturedEvent):
                if not self.calls.get(item.link, item).is_repeated:
                    continue
                for key in _FIRST_TIME_KEYS:
                    item.details.pop(key, None)
            kept.append(item)
        self.items = kept


class Playback:
    """One replay of a captured graph. `span` is its open `graph_replay` call."""

    def __init__(
        self, recorder: Recorder, graph: CapturedGraph, span: Span[GraphReplayOutcome]
    ) -> None:
        self._recorder = recorder
        self._graph = graph
        self._span = span
        self._outer_spans = list(recorder.thread.spans)
        self._spans: dict[int, Span] = {}  # by the number of the captured call
        self._open_spans: dict[int, Span] = {}
        self._unread: set[Role] = set()

    def observe(self) -> Observation:
        """Record the replay. The graph is launched at the `yield`."""
        items = _without_enclosing_calls(self._recorder, self._graph.items)
        launch = _launch_position(items, self._graph.followed)
        try:
            waiting = self._play_before_launch(items[:launch])
            followers = self._prepare_to_follow()
            self._enter(())
            yield
            for follow in followers:
                follow(None)
            for item in waiting + items[launch:]:
                self._play(item)
        except GeneratorExit:
            for span in self._open_spans.values():
                span.note_exception()
            raise
        finally:
            self._enter(())
            for span in reversed(self._open_spans.values()):
                span.end()
        if self._unread:
            self._span.outcome["unread"] = sorted(map(str, self._unread))
        if self._graph.trains:
            self._recorder.catalog.generation += 1
        self._graph.drop_first_time_events()

    def _play_before_launch(self, items: list[CapturedItem]) -> list[CapturedItem]:
        """Play the first items, and return the readings among them that must follow the launch."""
        waiting: list[CapturedItem] = []
        for item in items:
            if isinstance(item, CapturedReading) and not item.is_read_before:
                waiting.append(item)
            else:
                self._play(item)
        return waiting

    def _prepare_to_follow(self) -> list[Callable[[None], bool]]:
        """Treat the whole graph as one synchronous call of each followed collective."""
        if not self._graph.followed or self._recorder.is_muted:
            return []
        progress = device_progress_of(self._recorder.log)
        progress.poll()
        followers: list[Callable[[None], bool]] = []
        for number, device in self._graph.followed.items():
            details = cast(CollectiveDetails, self._graph.calls[number].details | {"async": False})
            followers.append(progress.prepare(self._spans[number], device, details))
        return followers

    def _play(self, item: CapturedItem) -> None:
        if isinstance(item, CapturedReading):
            self._read(item)
        elif isinstance(item, PostponedCount):
            if item.call == NO_EVENT or item.call in self._spans:
                item.apply(self._recorder.pauses > 0)
        elif item.phase == Phase.END:
            self._end(item)
        else:
            self._begin(item)

    def _begin(self, event: CapturedEvent) -> None:
        recorder = self._recorder
        link = NO_EVENT
        if event.link in self._spans:
            link = self._spans[event.link].seq
        self._enter(event.parents)
        seq = recorder.emit(
            event.kind, event.phase, event.subject, event.details, event.stack, link
        )
        span = Span(recorder, event.kind, event.subject, seq, event.stack)
        self._spans[event.number] = span
        if event.phase == Phase.BEGIN:
            self._open_spans[event.number] = span
        self._unread.update(_ROLES_NEVER_READ.get(event.kind, ()))
        if event.reads_weights:
            self._enter((*event.parents, event.number))
            _read_weights(recorder, event, seq)
        if event.number in self._graph.followed:
            span.outcome["queued"] = True

    def _end(self, event: CapturedEvent) -> None:
        span = self._open_spans.pop(event.link, None)
        if span is not None:
            self._enter(self._graph.calls[event.link].parents)
            span.outcome |= event.details
            span.end()

    def _read(self, reading: CapturedReading) -> None:
        span = self._spans.get(reading.call)
        if span is None:
            return
        tensors = None
        if reading.is_read_before or not reading.is_overwritten:
            tensors = reading.tensors()
        if tensors is None:
            self._unread.add(reading.role)
            return
        self._enter((*self._graph.calls[reading.call].parents, reading.call))
        span.read(reading.role, tensors)
        if reading.role is Role.CARRIED_GRADIENT:
            self._recorder.carries_gradients = True

    def _enter(self, calls: Iterable[int]) -> None:
        """Make these captured calls the open ones, from which events and hooks take their place."""
        spans = self._recorder.thread.spans
        spans[:] = self._outer_spans
        for number in calls:
            if number in self._spans:
                spans.append(self._spans[number])


def is_inside_a_pass(recorder: Recorder) -> bool:
    """Return whether this thread is in a forward or backward pass that is observed for real."""
    return recorder.thread.in_forward or inside_autograd_engine()


def _without_enclosing_calls(recorder: Recorder, items: list[CapturedItem]) -> list[CapturedItem]:
    """Leave out the passes that are being recorded already.

    `make_graphed_callables` and `torch.compile` replay their graphs inside a real pass.
    """
    if not is_inside_a_pass(recorder):
        return items
    left_out: tuple[Kind, ...] = (Kind.FORWARD,)
    if inside_autograd_engine():
        left_out = (Kind.FORWARD, Kind.BACKWARD, Kind.AUTOGRAD_GRAD, Kind.GRAPH)
    kept = []
    for item in items:
        if not isinstance(item, CapturedEvent) or item.kind not in left_out:
            kept.append(item)
    return kept


def _first_collectives(calls: Iterable[CapturedEvent]) -> dict[int, torch.device]:
    """Return the first collective for each group and peer, by number, with its device.

    Only the progress of the whole graph can be known, so these stand for the later ones.
    """
    queues = set()
    first = {}
    for call in calls:
        if call.device is not None:
            queue = (call.details["group"], call.details.get("peer"))
            if queue not in queues:
                queues.add(queue)
                first[call.number] = call.device
    return first


def _launch_position(items: list[CapturedItem], followed: Container[int]) -> int:
    """Return how many items must be played before the launch."""
    position = 0
    for index, item in enumerate(items):
        if isinstance(item, CapturedReading) and item.is_read_before:
            position = index + 1
        if isinstance(item, CapturedEvent) and (item.reads_weights or item.number in followed):
            position = index + 1
    return position


def _read_weights(recorder: Recorder, call: CapturedEvent, event: int) -> None:
    """Read the weights that the probe of an eager forward or backward pass would."""
    for model in recorder.catalog.models():
        if call.kind == Kind.BACKWARD and model.has_hidden_calls:
            read_changed_weights(recorder, event, model, grad=True)
        elif call.kind == Kind.FORWARD and model.label == call.subject:
            for each in (model, *model.nested):
                read_changed_weights(recorder, event, each, grad=call.details["grad"])
