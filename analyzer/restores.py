"""Loads of saved state."""

from tracer.format.vocabulary import Kind

from .events import Event
from .rank import Rank


def loads(rank: Rank, of: str, after: float = -1, before: float = float("inf")) -> list[Event]:
    """`of` is `module`, `optimizer`, `scheduler` or `scaler`; the bounds are sequence numbers."""
    events = rank.of_kind(Kind.LOAD_STATE)
    return [event for event in events if event.details["of"] == of and after < event.seq < before]


def restarts_between(rank: Rank, after: int, before: int) -> bool:
    """Whether training was resumed, or begun anew, in a stretch."""
    events = rank.of_kind(Kind.LOAD_STATE) + rank.of_kind(Kind.OPTIMIZER)
    return any(after < event.seq < before for event in events)
