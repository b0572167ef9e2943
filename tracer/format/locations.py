"""Lines of source, and when a stack gives an installed package's line beside the user's.

The recorder puts the innermost frame of an installed package in front of the user's frames. Only
later does it learn whether that package runs the training loop, so the choice is made on reading.
"""

from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple


class Location(NamedTuple):
    file: str
    line: int
    function: str


class LibraryLocation(Location):
    """A line of an installed package that runs the training loop."""

    caller: Location | None = None  # the user's line that it runs under


def loop_name(frame: Sequence[Any]) -> str:
    """Of the note that marks a user's line as the caller of a package's loop."""
    return f"{frame[0]}:{frame[1]}"


def shown_stack(
    frames: Iterable[Sequence[Any]], libraries: Container[str], loops: Container[str]
) -> tuple[Location, ...]:
    """Where the loop is the user's own, the user's line is the one to act on."""
    stack = tuple(Location(*frame) for frame in frames)
    if not stack or stack[0].file not in libraries:
        return stack
    users = stack[1:]
    if users and loop_name(users[0]) not in loops:
        return users
    library = LibraryLocation(*stack[0])
    if users:
        library.caller = users[0]
    return (library, *users)


def users_line(stack: Sequence[Location]) -> Location | None:
    for location in stack:
        if not isinstance(location, LibraryLocation):
            return location
    return None


def at_line(location: Location, line: int, function: str) -> Location:
    """Another line of the same file. A package's line keeps its caller."""
    moved = location._replace(line=line, function=function)
    if isinstance(moved, LibraryLocation) and isinstance(location, LibraryLocation):
        moved.caller = location.caller
    return moved
