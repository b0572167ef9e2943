"""The probes for the laws change no result, hold no memory, and give away none of the data."""

import json

import numpy as np
import pytest

from ranktrace._analyzer.trace.opening import open_run
from ranktrace._tracer.format.sample_statistics import LABEL_BITS
from tests.sharing import all_bytes, unpacked

EXPECTED = {
    "torch_function_tables": [True] * 9,
    "compilations": 2,
    "swapped_batches": 32,
    "replaced_weights": [True] * 3,
    "saved_memory_map": True,
    "shards_with_a_parent": True,
    "long_texts": True,
    "dataset_with_its_iterator": True,
}


@pytest.fixture
def done(ran):
    return ran("undisturbed")


def events(run, kind):
    return open_run(run).rank(0).of_kind(kind)


def saved_names(run):
    (save,) = events(run, "save_tensors")
    return [name for _, name in save.tensors("saved")]


@pytest.mark.parametrize("case", EXPECTED)
def test_a_program_does_the_same_with_the_recorder(done, case):
    assert json.loads(done.stdout)[case] == [EXPECTED[case]] * 2
    assert events(done.folder / case, "gap") == []


def test_what_an_object_may_leave_out_of_a_save_is_not_read(done):
    run = done.folder / "saved_memory_map"
    assert saved_names(run) == ["2"]
    assert not events(run, "save_tensors")[0].details["complete"]


def test_keys_and_numbers_of_the_programs_dicts_are_not_recorded(done):
    run = done.folder / "private_data"
    assert saved_names(run) == ["model.weight", "model.bias", "#1.#0", "#1.#1", "#2"]
    assert ("", "by_user.#0") in events(run, "input_source")[0].tensors("other_batch")
    stored = all_bytes(run)
    for private in b"alice@corp", b"hf_aB3", b"7654321", b"91236.5":
        assert private not in stored


def sample_hashes(run):
    """Of the ids as they are stored and as the model gets them, in two epochs."""
    of_ids = [each for each in events(run, "samples") if each.details["count"] == 100]
    readings = [each.tensors("sample_hash").values() for each in of_ids]
    return np.array([[each.hash for each in reading] for reading in readings], np.uint64)


def test_a_pack_shows_only_which_samples_are_equal(done, cli, tmp_path):
    run = done.folder / "private_data"
    packs = []
    for name, *options in ["first.zip"], ["second.zip"], ["whole.zip", "--tensors"]:
        cli("pack", run, "-o", tmp_path / name, *options)
        packs.append(unpacked(tmp_path / name))
    recorded, first, second, whole = map(sample_hashes, [run, *packs])
    assert (whole == recorded).all()
    assert (first[:2] == first[2:]).all()
    assert len(np.unique(first)) == 200
    assert not np.isin(first >> LABEL_BITS, np.stack([recorded, second]) >> LABEL_BITS).any()

    def labels(hashes):
        return len(np.unique(hashes[0] % (1 << LABEL_BITS)))

    assert labels(recorded) == 2
    assert labels(first) > 90
    stored = all_bytes(packs[0])
    assert not any(each.tobytes() in stored for each in recorded.ravel())
    for ours, packed in zip(events(run, "samples"), events(packs[0], "samples"), strict=True):
        assert ours.rollups("sample_hash") != packed.rollups("sample_hash")
        assert ours.hashes("sample_statistics") == packed.hashes("sample_statistics")
