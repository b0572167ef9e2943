"""Decides whether JSON from a trace is checked, and checks it against json_schemas.py.

A training process reads only the files of its own run, and may lack msgspec. So those files are
taken as they are, and all others are checked.
"""

from pathlib import Path
from typing import Any

from ranktrace._tracer.format.hdf5.metadata_process import is_own_file


def is_valid(value: Any, schema: str, source: Path) -> bool:
    """Return whether parsed JSON from the file `source` fits the schema of that name."""
    if is_own_file(source):
        return True
    from ranktrace._tracer.format.reading.json_schemas import fits_schema

    return fits_schema(value, schema)


def note_schema(key: str) -> str:
    """Return the name of a note's schema: `note source:` for the key `source:/a/train.py`."""
    prefix, colon, _ = key.partition(":")
    return f"note {prefix}{colon}"
