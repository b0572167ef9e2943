"""A trace names its source files, and those are looked at before the user is asked."""

import os

import pytest

from ranktrace._replay.planning.sources import has_changed
from ranktrace._tracer.runtime.process.stacks import read_source


@pytest.mark.parametrize("data", [b"", b"\xef\xbb\xbf", b"\r\n" * 50, "# 😀😀\n".encode()])
def test_a_source_is_unchanged_however_its_text_is_stored(tmp_path, data):
    (file := tmp_path / "train.py").write_bytes(data)
    source = read_source(str(file))
    assert not has_changed(str(file), source)
    file.write_bytes(data + b"#")
    assert has_changed(str(file), source)


def test_a_huge_file_a_pipe_or_a_folder_is_not_read(tmp_path):
    (huge := tmp_path / "huge").touch()
    os.truncate(huge, 1 << 40)
    os.mkfifo(tmp_path / "pipe")
    for file in (huge, tmp_path / "pipe", tmp_path, tmp_path / "gone", "a\0b"):
        assert has_changed(str(file), {"text": "pass", "sha256": "0" * 64})
