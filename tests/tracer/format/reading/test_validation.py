"""Stored JSON is checked where it is read, but for a training process's own files."""

import json
import math
import sys

import pytest

from ranktrace._tracer.format.errors import Unreadable
from ranktrace._tracer.format.maintenance.compact import compact
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.reading.tables import Tables
from ranktrace._tracer.format.writing.writer import Writer
from tests.commands import run


def with_note(folder, key, value):
    writer = Writer(folder / "live")
    writer.add_note(key, value)
    writer.commit()
    writer.close()
    compact(Tables(folder / "live"), folder / "rank0.h5", {})
    return folder / "rank0.h5"


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("alive", math.nan),
        ("alive", 3),
        ("rank", {}),
        ("rank", {"rank": 0, "from a later release": [None]}),
        ("launch", {"command": ["caf\udce9.py"], "environment": {"\udce9": "\udce9"}}),
        ("source:/a:b.py", {"text": "", "modified": 1}),
        ("from a later release", [1, "two"]),
    ],
)
def test_what_any_release_may_write_is_read_as_it_is(tmp_path, key, value):
    assert json.dumps(TraceFile(with_note(tmp_path, key, value)).note(key)) == json.dumps(value)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("alive", "1"),
        ("rank", []),
        ("rank", {"rank": -1}),
        ("rank", {"world_size": 10**30}),
        ("group:0", {"ranks": [0, 1.5]}),
        ("launch", {"command": "python train.py"}),
        ("source:/a.py", {"text": None}),
    ],
)
def test_a_note_of_another_shape_is_refused(tmp_path, key, value):
    with pytest.raises(Unreadable, match=f"is damaged: text 1 is not a note '{key}'"):
        TraceFile(with_note(tmp_path, key, value)).note(key)


def test_a_training_process_reads_its_own_files_without_msgspec(tmp_path):
    program = """
import sys
sys.modules["msgspec"] = None
from pathlib import Path
from ranktrace._tracer.format.hdf5.metadata_process import skip_below
from ranktrace._tracer.format.reading.reader import TraceFile
skip_below(".")
print(TraceFile(Path("rank0.h5")).note("rank"))
"""
    with_note(tmp_path, "rank", {"rank": 3})
    assert run(sys.executable, "-c", program, cwd=tmp_path).stdout == "{'rank': 3}\n"
