"""What is committed stays readable and right, whatever happens to the writer or the file."""

import os
import random
import signal
import sys
import time

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ranktrace._tracer.fingerprint import reference
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.maintenance.compact import compact
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.reading.tables import Tables
from ranktrace._tracer.format.vocabulary import Phase
from ranktrace._tracer.format.writing.writer import Writer
from tests.commands import ROOT, run

SMALL_SEGMENTS = 10_000
LAYOUT = '{"dtype":"float32","shape":[1]}'


def add(writer, number):
    values = np.array([number], np.float32)
    event = writer.add_event("kind", Phase.INSTANT, time_ns=number, subject=f"subject {number}")
    rows = np.array([reference.fingerprint(values)])
    writer.add_reading(event, "loss", [("x", LAYOUT)], rows, values={0: values.tobytes()})
    writer.commit()


def written(folder, count):
    writer = Writer(folder, SMALL_SEGMENTS)
    for number in range(count):
        add(writer, number)
    writer.close()
    return folder


def verified_count(path):
    file = TraceFile(path)
    subjects = [record.subject for record in file.records()]
    assert subjects == [f"subject {number}" for number in range(len(subjects))]
    assert [each.tensors()["x"].value for each in file.readings()] == list(range(len(subjects)))
    return len(subjects)


def test_segments_and_their_compacted_file_read_alike(tmp_path):
    folder = written(tmp_path / "live", 100)
    assert len(list(folder.iterdir())) > 3
    compact(Tables(folder), tmp_path / "rank0.h5", {"last": [1]})
    assert verified_count(folder) == verified_count(tmp_path / "rank0.h5") == 100
    assert TraceFile(tmp_path / "rank0.h5").note("last") == [1]
    with h5py.File(tmp_path / "rank0.h5") as file:
        assert file["events"]["time_ns"].tolist() == list(range(100))


@given(st.lists(st.text(st.characters(), max_size=3000), min_size=1, max_size=5))
def test_any_text_survives(tmp_path_factory, texts):
    writer = Writer(folder := tmp_path_factory.mktemp("texts") / "live", SMALL_SEGMENTS)
    for text in texts:
        writer.add_event("kind", Phase.INSTANT, time_ns=0, subject=text)
        writer.add_note("note", text)
        writer.commit()
    writer.close()
    assert [record.subject for record in TraceFile(folder).records()] == texts


@pytest.mark.parametrize("seed", range(12))
def test_a_kill_at_any_moment_loses_no_commit(tmp_path, seed):
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            writer = Writer(tmp_path / "live", SMALL_SEGMENTS)
            for number in range(60_000):
                add(writer, number)
                os.write(writing, b".")
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as reports:
        committed = len(reports.read(1))
        time.sleep(random.Random(seed).uniform(0, 0.05))
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        committed += len(reports.read())
    assert verified_count(tmp_path / "live") in (committed, committed + 1)
    assert Tables(tmp_path / "live").damage is None


def test_damage_costs_only_what_follows_it_and_is_reported(tmp_path):
    folder = written(tmp_path / "live", 100)
    segment = sorted(folder.iterdir())[2]
    with h5py.File(segment) as file:
        offset, before = file["events"].id.get_offset(), file.attrs["origin"][0]
        offset += 3 * file["events"].dtype.itemsize
    with segment.open("r+b") as stream:
        stream.seek(offset)
        stream.write(b"\xff")
    assert verified_count(folder) == before + 3
    assert "fails its checksum" in Tables(folder).damage
    segment.unlink()
    assert verified_count(folder) == before
    assert "is missing" in Tables(folder).damage


def test_a_table_that_leads_to_another_file_is_refused(tmp_path):
    compact(Tables(written(tmp_path / "live", 1)), path := tmp_path / "rank0.h5", {})
    with h5py.File(path, "r+") as file:
        del file["heap"]
        file["heap"] = h5py.ExternalLink("other.h5", "heap")
    with pytest.raises(TraceError, match="leads out of the file"):
        Tables(path)


def test_a_full_disk_stops_the_recording_and_not_the_training(tmp_path):
    program = """
import resource, signal, torch
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters())
for step in range(10):
    if step == 4:
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, -1))
    optimizer.zero_grad()
    model(torch.randn(2)).sum().backward()
    optimizer.step()
print("trained")
"""
    done = run("trace", "record", "-o", "run", "--", sys.executable, "-c", program, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "trained\n")
    assert done.stderr.count("recording has stopped, and training goes on") == 1
    assert "recorded run (1 rank, 4 steps" in done.stderr


def test_the_sample_of_format_version_1_still_reads(cli):
    sample = ROOT / "traces/sample-v1"
    assert cli("show", sample).out.startswith(f"{sample}: 2 ranks, 24 steps, complete")
    checked = cli("check", sample).out
    assert "error[ddp-wrapper-bypassed] step 0, ranks 0-1" in checked
    assert "train.py:23 |  loss = nn.functional.mse_loss(ddp.module(x), y)" in checked
    assert "differs by about 76%" in cli("diff", "rank0", "rank1", "--run", sample).out
    assert "aten.tanh_backward" in cli("show", sample, "--step", 1).out
    with h5py.File(sample / "rank1.tensors/kept-000001.h5") as file:
        assert file.attrs["version"] == 1
