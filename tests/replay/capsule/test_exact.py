"""What is taped runs again bit for bit, and the result says what was left out."""

import json

import numpy as np
import pytest

from ranktrace._replay.render.capsule import capsule_json
from tests.replay.capsule.support import (
    ALONE,
    ON_RANKS,
    ORDINARY,
    SAMPLE,
    crafting,
    entries,
    parts_of,
    text_of,
)

ALL = [(name, 0) for name in ALONE] + [(name, rank) for name in ON_RANKS for rank in (0, 1)]


@pytest.mark.parametrize(("name", "rank"), ALL)
def test_taping_changes_no_bit_and_the_capsule_is_exact(taped, run, name, rank):
    path = taped(name, rank)
    untaped, with_tape = json.loads((path.parent / f"bits{rank or ''}.json").read_text())[name]
    assert untaped == with_tape
    result = run(path)
    assert (result.match, result.details.first, result.step, result.ranks) == (
        "exact",
        None,
        1,
        [rank],
    )
    assert result.details.compared > 10


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_step_is_computed_in_full_from_its_first_state(taped, run, name):
    answer = capsule_json(run(taped(name)))
    assert (answer["as_data"], list(answer["data_bytes"]), answer["notes"]) == ([], ["state"], [])
    assert list(answer["results"]) == ["loss", "gradient", "weight"]
    assert all(each["recomputed"] == each["total"] for each in answer["results"].values())


def test_the_sample_of_version_1_still_runs(run):
    result = run(SAMPLE)
    assert result.is_exact or (
        result.match == "close" and result.details.taped_on != result.details.run_on
    )
    assert [(each.role, each.recomputed) for each in result.details.results] == [
        ("loss", 1),
        ("gradient", 4),
        ("weight", 4),
    ]


def test_a_changed_weight_shows_at_the_first_op_that_reads_it(taped, run, tmp_path):
    with crafting(taped("batchnorm"), tmp_path / "changed.h5") as parts:
        (load,) = entries(parts.index, "load", "weight 4.weight")
        np.frombuffer(parts.data, np.float32, 8, load["blob"][0])[:] = 3
    result = run(tmp_path / "changed.h5")
    first = capsule_json(result)["first"]
    assert (result.match, first["op"], first["module"]) == (
        "different",
        "aten.convolution.default",
        "4",
    )
    assert "9.weight" in capsule_json(result)["results"]["gradient"]["differing"]
    assert "return F.cross_entropy(model(" in text_of(result)


def test_writes_through_numpy_are_data(taped, run):
    result = run(taped("aliasing"))
    assert result.details.data["unseen"] >= 16 * 8 * 4
    assert "past torch's dispatcher" in text_of(result)


def test_custom_and_sparse_ops_are_data_and_are_counted(taped, run):
    answer = capsule_json(run(taped("foreign_ops")))
    assert {"op": "taped.halve.default", "cause": "not-allowed", "count": 1} in answer["as_data"]
    assert {"op": "aten.add_.Tensor", "cause": "not-encodable", "count": 1} in answer["as_data"]
    assert answer["ops"]["as_data"] == sum(each["count"] for each in answer["as_data"])
    assert answer["results"]["weight"] == {"total": 3, "recomputed": 2, "differing": []}


@pytest.mark.parametrize("name", ["ddp", "ddp_bucket_views", "fsdp2"])
def test_reduced_gradients_are_data_and_the_update_is_not(taped, run, name):
    result = run(taped(name, 1))
    assert {each.cause for each in result.details.skipped} == {"collective"}
    assert {each.role: each.recomputed for each in result.details.results} == {
        "loss": 1,
        "gradient": 0,
        "weight": 4,
    }
    assert "communication with other ranks" in text_of(result)


def test_a_dataset_in_memory_stays_out_of_the_capsule(taped, run):
    path = taped("dataset_in_memory")
    assert path.stat().st_size < 100_000
    assert [(each.op, each.cause) for each in run(path).details.skipped] == [
        ("aten.index.Tensor", "lookup")
    ]


def test_uninitialised_memory_stays_out_of_the_capsule(taped):
    causes = {load["cause"] for load in entries(parts_of(taped("gpt2")).index, "load")}
    assert causes == {"state"}


@pytest.mark.matrix
def test_compiled_kernels_are_said_not_to_be_covered(taped, run):
    path = taped("compiled")
    untaped, with_tape = json.loads((path.parent / "bits.json").read_text())["compiled"]
    result = run(path, precision=True)
    assert (untaped, result.match, result.details.compiled_calls) == (with_tape, "exact", 2)
    assert "Not covered: the kernels that torch.compile generated, in 2 calls" in text_of(result)
    assert "What torch.compile fused is not judged" in text_of(result)
