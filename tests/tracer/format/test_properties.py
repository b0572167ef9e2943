"""Whatever a writer is given comes back, from segments of any size and from their finished file."""

import json

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ranktrace._tracer.format.fingerprint import FINGERPRINT
from ranktrace._tracer.format.maintenance.compact import compact
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.reading.tables import Tables
from ranktrace._tracer.format.vocabulary import Phase
from ranktrace._tracer.format.writing.writer import Writer, to_json

WORDS = st.text(max_size=12)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=5,
)
# Few values, so that the writer meets the same fingerprints again.
TENSORS = st.dictionaries(WORDS, st.integers(0, 5), min_size=1, max_size=40)
EVENTS = st.fixed_dictionaries(
    {
        "kind": WORDS,
        "time_ns": st.integers(0, 2**63 - 1),
        "details": st.dictionaries(WORDS, VALUES, max_size=3),
        "readings": st.lists(st.tuples(WORDS, WORDS, TENSORS), max_size=2),
        "commits": st.booleans(),
    }
)
LAYOUT = '{"dtype":"float32","shape":[100]}'


def fingerprints(seeds):
    rows = b"".join(np.random.default_rng(seed).bytes(FINGERPRINT.itemsize) for seed in seeds)
    return np.frombuffer(rows, FINGERPRINT)


def contents(path):
    file = TraceFile(path)
    events = [(each.kind, each.time_ns, each.details) for each in file.records()]
    readings = [
        (each.event, each.role, each.owner, list(each.tensors()), each.fingerprints().tobytes())
        for each in file.readings()
    ]
    return events, readings, file.tables.damage


@settings(max_examples=40)
@given(st.lists(EVENTS, max_size=12), st.integers(1, 8), st.integers(5_000, 50_000))
def test_only_what_was_committed_comes_back(tmp_path_factory, plan, times, segment_bytes):
    folder = tmp_path_factory.mktemp("any")
    writer, events, readings = Writer(folder / "live", segment_bytes), [], []
    writer.add_note("first", None)
    writer.commit()
    committed = [], [], None
    for event in plan * times:
        kind, time_ns, details = event["kind"], event["time_ns"], to_json(event["details"])
        seq = writer.add_event(kind, Phase.INSTANT, time_ns=time_ns, details=details)
        events.append((kind, time_ns, json.loads(details)))
        for role, owner, tensors in event["readings"]:
            rows = fingerprints(tensors.values())
            writer.add_reading(seq, role, [(name, LAYOUT) for name in tensors], rows, owner)
            readings.append((seq, role, owner, list(tensors), rows.tobytes()))
        if event["commits"]:
            writer.commit()
            committed = [*events], [*readings], None
    compact(Tables(folder / "live"), folder / "rank0.h5", {})
    assert contents(folder / "live") == contents(folder / "rank0.h5") == committed
    writer.close()
