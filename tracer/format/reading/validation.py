"""What the JSON in a trace must look like. A crafted file is then refused where it is read.

A form is a type or a tuple of types, a range of whole numbers, `[form]` for a list of such,
a longer list for one item each, or a dict. Keys that a value lacks, or has besides, are fine.
"""

from types import NoneType
from typing import Any

from ranktrace._tracer.format.vocabulary import Note

MOST_RANKS = 1 << 20
_NUMBER = (int, float)
_SIZES = [range(1 << 63)]

RANKS = [range(MOST_RANKS)]
DETAILS: dict[str, Any] = {}
STACK = [[str, (int, NoneType), str]]
LAYOUT = {"dtype": str, "shape": _SIZES, "whole_shape": _SIZES, "offsets": [int], "start": int}
NOTES: dict[str, Any] = {
    Note.RANK: {
        "rank": range(MOST_RANKS),
        "world_size": range(MOST_RANKS + 1),
        "from_process_group": bool,
        "restarts": int,
    },
    Note.PROCESS: {"host": str, "started": _NUMBER, "versions": {}, "environment": {}},
    Note.LAUNCH: {
        "id": str,
        "job": str,
        "host": str,
        "pid": int,
        "started": _NUMBER,
        "command": [str],
        "cwd": str,
        "environment": {},
        "settings": {},
        "exit_status": (int, NoneType),
    },
    Note.ALIVE: _NUMBER,
    Note.DROPPED: {},
    Note.REPLAY: {},
    Note.GROUP: {"ranks": RANKS},
    Note.PACKED: {"left_out": [str], "warnings": [str], "damage": [str]},
    Note.SOURCE: {"text": str, "comments": {}, "modified": _NUMBER},
    Note.LIBRARY: {"text": str},
}


def fits(value: Any, form: Any) -> bool:
    if isinstance(form, dict):
        return isinstance(value, dict) and all(
            fits(value[key], each) for key, each in form.items() if key in value
        )
    if isinstance(form, list):
        if not isinstance(value, list):
            return False
        forms = form * len(value) if len(form) == 1 else form
        return len(forms) == len(value) and all(map(fits, value, forms))
    if isinstance(form, range):
        return isinstance(value, int) and value in form
    return isinstance(value, form)


def form_of_note(key: str) -> Any:
    """Any value fits a note that this release does not know."""
    kind, colon, _ = key.partition(":")
    return NOTES.get(kind + colon, object)
