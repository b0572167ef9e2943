"""Tells what CUDA graphs hide.

A graph's replay encloses the calls that were captured, as if they had run eagerly. But their ops
cannot be watched, and tensors that the graph frees or overwrites have no reading.
"""

from collections.abc import Iterable

from ranktrace._analyzer.trace.events import Event, is_kind
from ranktrace._tracer.format.vocabulary import Kind, Role


def is_hidden_by_graph(call: Event, role: Role) -> bool:
    """Return whether a call had tensors of a role, which its graph left no way to read."""
    graph = call.inside(Kind.GRAPH_REPLAY)
    if graph is None or call.readings_of(role):
        return False
    return role in graph.outcome.get("unread", ())


def captures_calls(event: Event) -> bool:
    """Return whether an event is the capture of a graph with any recorded call in it."""
    return is_kind(event, Kind.GRAPH_CAPTURE) and bool(event.outcome.get("calls"))


def use_a_graph(events: Iterable[Event]) -> bool:
    """Return whether some of a step's work is captured, or done by a graph's replay."""
    return any(event.kind == Kind.GRAPH_REPLAY or captures_calls(event) for event in events)
