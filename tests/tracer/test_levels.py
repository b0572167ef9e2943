"""Levels, whole tensors, snapshots, the black box and the size limit, on real recordings."""

import json

import numpy as np
import pytest

from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.trace.opening import open_run
from ranktrace._analyzer.trace.stored import stored_steps, tensor_files_of
from ranktrace._analyzer.training.step_metrics import quick_step_metrics
from ranktrace._tracer.format.dtypes import storage_dtype
from ranktrace._tracer.format.vocabulary import DEEP_KINDS
from tests.commands import PROGRAMS, ask, trace


@pytest.fixture
def rank(ran):
    def opened(name):
        run = open_run(ran("depths").folder / name)
        assert run.warnings == []
        return run.rank(0)

    return opened


@pytest.fixture
def truth(ran):
    return json.loads(ran("depths").stdout)


def contents(bundle, entries):
    return {entry["name"]: bundle.load(entry["dataset"]) for entry in entries}


def test_the_module_level_keeps_to_its_steps_and_its_modules(rank):
    deep = [event for event in rank("module").events if event.kind in DEEP_KINDS]
    assert {event.step for event in deep} == {1, 2}
    calls = [(e.kind, e.subject, *(r.role for r in e.readings)) for e in deep if e.step == 1]
    assert sorted(calls) == [
        ("module", "encoder.0", "inner_input", "inner_output"),
        ("module", "encoder.1", "inner_input", "inner_output"),
        ("module_backward", "encoder.0", "inner_output_gradient"),
        ("module_backward", "encoder.1", "inner_input_gradient"),
        ("module_backward", "encoder.1", "inner_output_gradient"),
    ]


def test_the_op_level_gives_a_backward_op_the_module_and_line_of_its_forward(rank):
    ops = rank("op").of_kind("op")
    assert {op.step for op in ops} == {1}
    lines = (PROGRAMS / "depths.py").read_text().splitlines()
    forward, backward = (op for op in ops if op.subject.startswith("aten.tanh"))
    assert backward.details["node"] == "TanhBackward0"
    assert all("the forward line" in lines[op.stack[0].line - 1] for op in (forward, backward))
    products = [op.details["module"] for op in ops if op.subject.endswith("mm.default")]
    assert products == ["encoder.0", "head", "head", "head", "encoder.0"]


def test_kept_tensors_are_those_that_the_program_had(rank, truth):
    (bundle,) = tensor_files_of(rank("kept"))
    entries = bundle.read_index()["tensors"]

    def kept(role):
        return contents(bundle, [entry for entry in entries if entry["role"] == role])

    step, before = truth["kept"][2], truth["kept"][1]
    assert kept("weight")["head.weight"].tolist() == before["weight"]
    assert kept("updated_weight")["head.weight"].tolist() == step["weight"]
    assert kept("applied_gradient")["head.weight"].tolist() == step["gradient"]
    assert kept("optimizer_state")["head.weight:exp_avg"].tolist() == step["moment"]
    assert kept("input")["0"].tolist() == step["x"]
    assert kept("output")["0"].tolist() == step["output"]
    assert sum(entry["role"] == "inner_output" for entry in entries) == 4


def test_every_dtype_is_kept_bit_for_bit_and_tiny_tensors_are_in_the_trace(rank):
    (bundle,) = tensor_files_of(rank("dtypes"))
    entries = {entry["name"]: entry for entry in bundle.read_index()["tensors"]}
    tiny = {name: t for e in rank("dtypes").events for (_, name), t in e.tensors("logged").items()}
    bits = np.roll(np.repeat(np.arange(256, dtype=np.uint8), 8), 3)
    dtypes = [name.removeprefix("tiny ") for name in entries if name.startswith("tiny")]
    assert {"bfloat16", "float8_e4m3fn", "complex64"} < set(dtypes)
    for name in dtypes:
        expected = bits.view(storage_dtype(name)).reshape(2, -1).T
        assert bundle.load(entries[name]["dataset"]).tobytes() == expected.tobytes(), name
        assert tiny[f"tiny {name}"].tiny[:16] == bits[-16:].tobytes(), name
        assert tiny[name].values is None
    assert bundle.load(entries["a/b.flag"]["dataset"]).item() is True
    assert bundle.load(entries["a/b.none"]["dataset"]).shape == (0, 3)
    assert [bundle.load(path).tolist() for path in entries["sparse"]["parts"]][-1] == [1.0, 1.0]


def test_a_snapshot_holds_all_the_state_of_its_moment(rank, truth):
    recording = rank("snapshots")
    assert [event.step for event in recording.of_kind("snapshot")] == [2, 4]
    bundle = tensor_files_of(recording)[-1]
    index, step = bundle.read_index(), truth["snapshots"][3]
    assert contents(bundle, index["weights"])["head.weight"].tolist() == step["weight"]
    assert contents(bundle, index["buffers"])["encoder.1.num_batches_tracked"] == 4
    assert bundle.load("optimizers/Adam/Net/head.weight/state/exp_avg").tolist() == step["moment"]
    assert dict(index["schedulers"]["StepLR"]["dict"])["last_epoch"] == 3
    assert bundle.load("scalers/GradScaler/_scale") == 8
    assert {"torch", "python", "numpy"} <= dict(index["rng"]["dict"]).keys()
    variables = contents(bundle, index["variables"])
    assert variables["x"].tolist() == step["x"]
    assert variables["average.0"].shape == (8, 4)


def test_the_first_nan_writes_the_last_batches_and_pins_the_snapshot_before(rank, truth):
    recording = rank("nan")
    held = stored_steps(recording)
    assert held.black_boxes == [11]
    assert {10, 11, 39, 40} <= set(held.snapshots)
    assert len(held.snapshots) <= 8
    assert sorted(held.snapshots + held.dropped_snapshots) == list(range(1, 41))
    (box,) = (bundle for bundle in tensor_files_of(recording) if bundle.purpose == "blackbox")
    batches = box.read_index()["batches"]
    assert [batch["step"] for batch in batches] == list(range(12))
    assert contents(box, batches[-1]["tensors"])["0"].tolist() == truth["nan"][11]["x"]
    assert "torch" in dict(batches[-1]["rng"]["dict"])


def test_an_exception_writes_the_black_box(rank):
    (box,) = tensor_files_of(rank("raised"))
    assert (box.read_index()["cause"], len(box.read_index()["batches"])) == ("ValueError", 3)


def test_a_size_limit_drops_old_detail_and_says_so(rank, ran):
    recording = rank("bounded")
    held = stored_steps(recording)
    assert (recording.step_count, held.snapshots) == (400, [300, 400])
    assert held.dropped_detail[0] == 5
    assert 300 < held.dropped_detail[-1] < 398
    for step in recording.steps[:-1]:
        assert step.updates[0].inner_steps[0].readings_of("updated_weight")[0].rollup
        assert quick_step_metrics(recording, step).loss > 0
    folder = ran("depths").folder
    assert sum(path.stat().st_size for path in (folder / "bounded").rglob("*.h5")) < 10**6
    assert check(open_run(folder / "bounded")).alarms == []
    assert ask("diff", "bounded", "bounded", cwd=folder)["equal"]
    assert (
        "all but the calls and roll-up hashes of steps 5-"
        in trace("show", "bounded", cwd=folder).stdout
    )


def test_a_job_in_which_no_snapshot_fits_is_told_at_once_and_at_the_end(ran):
    warning, at_the_end = [
        line for line in ran("depths").stderr.splitlines() if line.startswith("trace:")
    ]
    assert "no snapshots are taken: one needs 1.0" in warning
    assert at_the_end.endswith(warning.partition("taken: ")[2])


@pytest.mark.matrix
def test_deterministic_settings_are_recorded_and_only_the_flag_changes_them(recorded):
    for options, expected in [((), False), (("--deterministic",), True)]:
        recording = recorded(PROGRAMS / "ranks.py", options=options)
        (settings,) = open_run(recording.run).rank(0).of_kind("settings")
        assert settings.details["deterministic"] is expected
