"""The weights from which a NaN came are kept, although the host hears of it after the update."""

from pathlib import Path
from unittest import mock

import pytest
import torch

from ranktrace._analyzer.trace.opening import open_run
from ranktrace._replay.planning.weights_before_nan import weights_before_nan
from ranktrace._tracer.format.hashing import hash_of
from ranktrace._tracer.format.tensor_files import TensorFile, TensorFilePurpose
from ranktrace._tracer.runtime.black_box import device_copy
from tests.commands import PROGRAMS
from tests.tracer.weights_before_nan import KEPT, NAN_STEP, NOT_KEPT, assert_kept, assert_not_kept


@pytest.mark.parametrize("case", KEPT)
def test_they_are_kept(ran, case):
    assert_kept(ran("weights_before_nan", "cpu", case).folder)


@pytest.mark.parametrize("case", NOT_KEPT)
def test_spoilt_or_unwanted_weights_are_not(ran, case):
    assert_not_kept(ran("weights_before_nan", "cpu", case).folder)


@pytest.mark.parametrize(
    ("case", "ranks", "tensors", "updates"),
    [("second-optimizer", 1, 7, 1), pytest.param("sharded", 2, 5, 0, marks=pytest.mark.matrix)],
)
def test_they_have_the_hashes_that_replay_asks_for(ran, case, ranks, tensors, updates):
    recorded = open_run(ran("weights_before_nan", "cpu", case, ranks=ranks).folder / "run")
    for rank in recorded.ranks.values():
        message = weights_before_nan(rank, NAN_STEP)
        file = TensorFile(Path(message.file), TensorFilePurpose.KEPT, NAN_STEP)
        stored = [hash_of(file.load(each["dataset"])) for each in file.read_index()["tensors"]]
        assert (message.hashes, len(stored), message.updates) == (stored, tensors, updates)


@pytest.mark.matrix
@pytest.mark.filterwarnings("error")
def test_the_kernel_compiles_once_for_an_h100(tmp_path, monkeypatch):
    """Everything is Triton's own but for its driver."""
    import triton
    from triton.backends.compiler import GPUTarget

    driver = mock.Mock()
    driver.get_current_device.return_value = 0
    driver.get_current_target.return_value = GPUTarget("cuda", 90, 32)
    driver.utils.get_device_properties.return_value = {"max_shared_mem": 48 << 10}
    driver.utils.load_binary.return_value = ("module", "function", 64, 0, 1024)
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    copy = device_copy.DeviceCopy(torch.device("cpu"))
    ring, table = torch.zeros(1024, dtype=torch.uint8), torch.zeros(5, dtype=torch.int64)
    copy._launch(ring, 16, 1, table)
    copy._launch(ring, 144, 3, table)
    first, second = (call.args for call in driver.launcher_cls.return_value.call_args_list)
    assert (len(first), first[-3:-1], second[-3:-1]) == (len(second), (16, 1), (144, 3))
    assert not copy._compiled.src.constants  # one fingerprint is no special case
    assert "st.release.sys" in copy._compiled.asm["ptx"]


def test_nor_are_those_that_a_graph_has_updated(forker, tmp_path):
    words = [PROGRAMS / "graphed.py", "cpu", "step", "--nan"]
    done = forker.run(*words, cwd=tmp_path, record_into="run")
    assert done.returncode == 0, done.stderr
    assert open_run(tmp_path / "run").rank(0).of_kind("black_box")
    assert_not_kept(tmp_path)


def test_no_word_is_read_that_holds_nothing_of_the_tensor():
    flat = torch.zeros(16, dtype=torch.bfloat16)
    parts = [flat[:4], flat[3:5], flat[12:], flat[:9]]
    assert [device_copy._words_around(part) for part in parts] == [1, 2, 1, 3]


def test_pinned_memory_is_hardly_more_than_the_weights_and_is_used_again():
    sizes = [(4096 * 4096 * 4), 4096 * 4, (11008 * 4096 * 4)] * 20
    blocks = []
    places = device_copy._lay_out(sizes, blocks)
    assert sum(blocks) < 1.15 * sum(sizes)
    assert all(place.offset + place.size <= blocks[place.block] for place in places)
    assert len(set(places)) == len(sizes)
    first_blocks = list(blocks)
    assert (device_copy._lay_out(sizes, blocks), blocks) == (places, first_blocks)
