"""Generates the reference of event kinds in docs/format.md, from `Kind` and its TypedDicts.

`make docs` runs this module with the path of that page. A test checks that the page is current.
"""

import sys
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NotRequired

from ranktrace._tracer.format import event_details
from ranktrace._tracer.format.vocabulary import KIND_SPECS, KindSpec

BEGIN_MARK = "<!-- Begin of what `make docs` generates from tracer/format/event_details.py -->"
END_MARK = "<!-- End of what `make docs` generates -->"

_JSON_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}
# The objects inside details, which get a table of their own.
_NESTED = {event_details.GraphNode: "node", event_details.ThreadStack: "thread"}
_HEADER = ("| Key | Type | Meaning |", "|---|---|---|")


def with_current_reference(page: str) -> str:
    """Return the text of docs/format.md with a new reference between its two marks."""
    before, _, rest = page.partition(BEGIN_MARK)
    _, _, after = rest.partition(END_MARK)
    lines = []
    for spec in KIND_SPECS.values():
        lines += _section(spec)
    for nested, name in _NESTED.items():
        lines += [f"### A {name}", "", nested.__doc__ or "", "", *_HEADER, *_rows(nested), ""]
    return "\n".join([before + BEGIN_MARK, "", *lines, END_MARK + after])


def _section(spec: KindSpec) -> list[str]:
    summary = [spec.description]
    if spec.subject:
        summary.append(f"Subject: {spec.subject}.")
    if spec.roles:
        roles = ", ".join(f"`{role}`" for role in spec.roles)
        summary.append(f"Roles: {roles}.")
    lines = [f"### `{spec.value}`", "", " ".join(summary), ""]
    rows = [*_rows(spec.details), *_rows(spec.outcome, is_outcome=True)]
    if rows:
        lines += [*_HEADER, *rows, ""]
    return lines


def _rows(typed_dict: Any, *, is_outcome: bool = False) -> Iterator[str]:
    """Yield one row of a Markdown table for each key."""
    if not typing.is_typeddict(typed_dict):  # the settings, whose keys are open
        return
    for key, annotation in typing.get_type_hints(typed_dict, include_extras=True).items():
        if is_outcome and key in event_details.CallOutcome.__annotations__:
            continue  # the page explains it once for all kinds
        if typing.get_origin(annotation) is NotRequired:
            (annotation,) = typing.get_args(annotation)
        assert typing.get_origin(annotation) is Annotated, f"'{key}' has no description"
        value_type, meaning = typing.get_args(annotation)
        name = f"`{key}`"
        if is_outcome:
            name += " (outcome)"
        elif key in typed_dict.__optional_keys__:
            name += " (optional)"
        yield f"| {name} | {_describe_type(value_type)} | {meaning} |"


def _describe_type(annotation: Any) -> str:
    """Return a type in the words of JSON, such as `[string] or null`."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is list:
        return f"[{_describe_type(arguments[0])}]"
    if origin is dict:
        return "object"
    if origin is types.UnionType:
        return " or ".join(map(_describe_type, arguments))
    if annotation is Any:
        return "any"
    return _NESTED.get(annotation) or _JSON_NAMES[annotation]


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_current_reference(path.read_text()))
