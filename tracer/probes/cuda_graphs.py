"""Records the capture and the replays of CUDA graphs. `runtime/graphs/` says how."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ranktrace._tracer.format.event_details import GapDetails, GraphCaptureOutcome
from ranktrace._tracer.format.schema import NO_EVENT
from ranktrace._tracer.format.vocabulary import Kind
from ranktrace._tracer.runtime.graphs.capture import GraphCapture, PostponedCount
from ranktrace._tracer.runtime.graphs.playback import CapturedGraph, Playback, is_inside_a_pass
from ranktrace._tracer.runtime.identity import IdentityMap
from ranktrace._tracer.runtime.models.weights import gradients_of
from ranktrace._tracer.runtime.patching import Observation, intercept, observed
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.spans import Span
from ranktrace._tracer.runtime.tensors.swapping import before_swaps
from ranktrace._tracer.torch_private.distributed import has_process_group
from ranktrace._tracer.torch_private.dynamo import hide_from_dynamo


def install(recorder: Recorder) -> None:
    """Observe `CUDAGraph`, through which `torch.cuda.graph` and `torch.compile` work too."""
    probe = _GraphProbe(recorder)
    classes: list[Any] = [torch.cuda.CUDAGraph]
    if hasattr(torch.accelerator, "Graph"):  # it has the same methods, and torch 2.11 lacks it
        classes.append(torch.accelerator.Graph)
    for graph_class in classes:
        intercept(recorder, graph_class, "capture_begin", probe.capture_begin)
        intercept(recorder, graph_class, "capture_end", probe.capture_end)
        launch = probe.unless_skipped(graph_class.replay)
        graph_class.replay = observed(recorder, launch, probe.replay)
    intercept(recorder, torch.cuda.graphs, "make_graphed_callables", probe.make_graphed_callables)
    torch.cuda.make_graphed_callables = torch.cuda.graphs.make_graphed_callables
    recorder.hooks.on_trace_opened.append(probe.reset)
    before_swaps(probe.release)


class _OpenCapture(NamedTuple):
    graph_id: int
    span: Span[GraphCaptureOutcome]
    capture: GraphCapture


class _GraphProbe:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.reset()

    def reset(self) -> None:
        self._graphs: IdentityMap[object, CapturedGraph] = IdentityMap()
        self._open: _OpenCapture | None = None

    def capture_begin(self, graph: object, /, *_args: Any, **_kwargs: Any) -> Observation:
        recorder = self._recorder
        if recorder.capture is not None:  # torch supports one capture at a time
            return
        span = recorder.span(Kind.GRAPH_CAPTURE, recorder.labels.of(graph))
        try:
            yield
        except GeneratorExit:
            span.note_exception()
            span.end()
            raise
        capture = GraphCapture(gradients_of(recorder.catalog.all_parameters()))
        self._open = _OpenCapture(id(graph), span, capture)
        recorder.thread.spans.append(span)
        recorder.capture = capture
        recorder.counter.postpone = functools.partial(self._postpone, capture)
        recorder.pauses += 1

    def capture_end(self, graph: object, /) -> Observation:
        recorder = self._recorder
        if recorder.capture is None or self._open is None or self._open.graph_id != id(graph):
            return
        _, span, capture = self._open
        try:
            yield
        except GeneratorExit:
            span.note_exception()
            raise
        finally:
            self._open = None
            recorder.pauses -= 1
            recorder.counter.postpone = None
            recorder.capture = None
            recorder.counts.subtract(capture.counts)
            if span in recorder.thread.spans:
                recorder.thread.spans.remove(span)
            span.outcome["calls"] = len(capture.calls)
            span.end()
        capture.end()
        self._graphs[graph] = CapturedGraph(capture, span.seq)

    def replay(self, graph: object, /) -> Observation:
        recorder = self._recorder
        label = recorder.labels.of(graph)
        captured = self._graphs.get(graph) if recorder.has_started else None
        link = captured.event if captured else NO_EVENT
        if captured and Kind.FORWARD in captured.kinds and not is_inside_a_pass(recorder):
            recorder.expect_batch_or_forward()
        with recorder.span(Kind.GRAPH_REPLAY, label, link=link) as span:
            if captured:
                yield from Playback(recorder, captured, span).observe()
                return
            yield
            _report_unknown_graph(recorder)

    def unless_skipped(self, replay: Callable[[object], None]) -> Callable[[object], None]:
        """Return `replay`, made to leave out a graph that trains while `trace replay` skips steps.

        The probe still runs, so that the skipped steps are counted.
        """

        @functools.wraps(replay)
        def launch(graph: object) -> None:
            if self._recorder.is_muted and not is_inside_a_pass(self._recorder):
                captured = self._graphs.get(graph)
                if captured and captured.trains:
                    return
            replay(graph)

        hide_from_dynamo(launch, callees_too=False)
        return launch

    def make_graphed_callables(self, *_args: Any, **_kwargs: Any) -> Observation:
        """Read nothing of its warm-up, which differentiates with uninitialised gradients."""
        self._recorder.pauses += 1
        try:
            yield
        finally:
            self._recorder.pauses -= 1

    def release(self, tensors: list[torch.Tensor]) -> None:
        for _, captured in self._graphs.items():
            for reading in captured.readings():
                reading.release(tensors)

    def _postpone(self, capture: GraphCapture, count: Callable[[bool], None]) -> None:
        span = self._recorder.innermost()
        call = span.seq if span and span.seq in capture.calls else NO_EVENT
        capture.items.append(PostponedCount(call, count))


def _report_unknown_graph(recorder: Recorder) -> None:
    """Record a gap for a graph that was captured before recording began, or beside another."""
    cause = "the capture of a CUDA graph was not recorded, so the calls in it are unknown"
    details = GapDetails(cause=cause)
    if is_inside_a_pass(recorder):  # which is recorded, so that only collectives can be missing
        if not has_process_group():
            return
        details["probe"] = "collectives"
    if recorder.is_first_time((Kind.GAP, Kind.GRAPH_REPLAY, details.get("probe"))):
        recorder.event(Kind.GAP, details=details)
        recorder.warn(f"the trace has a gap, because {cause}")
