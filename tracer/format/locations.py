"""Lines of source, and which of a recorded stack's lines are shown to the user.

The recorder puts the innermost frame of an installed package in front of the user's frames. That
frame is only worth showing if the package runs the training loop. The recorder learns this later,
so the choice is made when the stack is read.
"""

from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple


class Location(NamedTuple):
    """One frame of a stack."""

    file: str
    line: int
    function: str


class LibraryLocation(Location):
    """A line of an installed package that runs the training loop."""

    caller: Location | None = None  # the user's line that it runs under


def loop_name(frame: Sequence[Any]) -> str:
    """Return the name of the `loop:` note, which says that this line calls a package's loop."""
    return f"{frame[0]}:{frame[1]}"


def shown_stack(
    frames: Iterable[Sequence[Any]], libraries: Container[str], loops: Container[str]
) -> tuple[Location, ...]:
    """Return a recorded stack, without the package's frame if the loop is the user's own.

    `libraries` and `loops` hold the names of the trace's `library:` and `loop:` notes.
    """
    stack = tuple(Location(*frame) for frame in frames)
    if not stack or stack[0].file not in libraries:
        return stack
    user_frames = stack[1:]
    if user_frames and loop_name(user_frames[0]) not in loops:
        return user_frames
    library_frame = LibraryLocation(*stack[0])
    if user_frames:
        library_frame.caller = user_frames[0]
    return (library_frame, *user_frames)


def users_line(stack: Sequence[Location]) -> Location | None:
    """Return the innermost line of a stack that is in the user's own code."""
    for location in stack:
        if not isinstance(location, LibraryLocation):
            return location
    return None


def at_line(location: Location, line: int, function: str) -> Location:
    """Return another line of the same file. A package's line keeps its caller."""
    moved = location._replace(line=line, function=function)
    if isinstance(moved, LibraryLocation) and isinstance(location, LibraryLocation):
        moved.caller = location.caller
    return moved
