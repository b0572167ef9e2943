"""Reading checkpoints without torch and without running their pickles."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from ranktrace._replay.checkpoints.files import UnreadableCheckpoint, tensors_in_file
from ranktrace._replay.checkpoints.matching import WantedTensor, find_tensors
from ranktrace._tracer.format.hashing import hash_of


class LeavesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def contents(tensors):
    found = []
    for tensor in tensors:
        if isinstance(tensor, torch.Tensor):
            data = tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
        else:
            data = tensor
        found.append((tuple(tensor.shape), data.tobytes()))
    return sorted(found)


def test_every_kind_of_tensor_in_torch_save_is_read(tmp_path):
    flat = torch.randn(40)
    tensors = [
        flat[3:9].view(2, 3),
        flat[::4],
        torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        torch.nn.Parameter(torch.randn(3).bfloat16()),
        torch.randn(5).to(torch.float8_e4m3fn),
        torch.randn(2, dtype=torch.complex128),
        torch.tensor(7),
    ]
    tensors[0].partition = "a tensor with an attribute is pickled in another way"
    others = [np.arange(3), {1, 2}, torch.empty(0), torch.nn.ReLU(), torch.device("cpu")]
    torch.save({"tensors": tensors, "others": others}, tmp_path / "file")
    assert contents(tensors_in_file(str(tmp_path / "file"))) == contents(tensors)


def test_nothing_that_a_pickle_names_is_called(tmp_path):
    torch.save([LeavesAFile(tmp_path / "called"), torch.ones(2)], tmp_path / "file")
    assert contents(tensors_in_file(str(tmp_path / "file"))) == contents([torch.ones(2)])
    assert not (tmp_path / "called").exists()

    torch.load(tmp_path / "file", weights_only=False)
    assert (tmp_path / "called").exists()


def test_archives_end_to_end_and_safetensors(tmp_path):
    tensors = [torch.randn(3, 2), torch.randn(5).half()]
    with (tmp_path / "series").open("wb") as file:
        for value in (tensors[0], "no tensor", tensors[1]):
            buffer = io.BytesIO()
            torch.save(value, buffer)
            file.write(buffer.getvalue())
    save_file({"a": tensors[0], "b": tensors[1]}, tmp_path / "safe", metadata={"format": "pt"})
    for name in ("series", "safe"):
        assert contents(tensors_in_file(str(tmp_path / name))) == contents(tensors)


@pytest.mark.parametrize(
    ("data", "reason"),
    [(b"", "is empty"), (b"some text, and more", "is neither"), (b"PK\x03\x04...", "is damaged")],
)
def test_other_files_are_refused_with_a_reason(tmp_path, data, reason):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(UnreadableCheckpoint, match=reason):
        tensors_in_file(str(tmp_path / "file"))


@pytest.mark.parametrize(
    ("elements", "offset", "shape", "strides"),
    [(0, 0, (16_000_000,), (1,)), (4, 0, (5,), (2**60,)), (4, 3, (2,), (1,)), (4, 0, (2,), (-1,))],
)
def test_a_tensor_outside_its_storage_is_refused(tmp_path, elements, offset, shape, strides):
    class Misplaced:
        def __reduce__(self):
            rebuild, (storage, *_) = torch.ones(elements).__reduce_ex__(2)
            return rebuild, (storage, offset, shape, strides, False, {})

    torch.save(Misplaced(), tmp_path / "file")
    with pytest.raises(UnreadableCheckpoint, match="is damaged"):
        tensors_in_file(str(tmp_path / "file"))


def test_shards_are_found_in_the_whole_and_without_their_padding():
    whole = np.arange(1, 25, dtype="u4").reshape(4, 6)
    unpadded = np.arange(50, 57, dtype="u4")

    def wanted(values, whole_shape=None, offsets=None, start=None):
        return WantedTensor(hash_of(values), 4, values.shape, whole_shape, offsets, start)

    present = {
        wanted(whole[2:, 3:], (4, 6), offsets=(2, 3)): whole[2:, 3:],
        wanted(whole.ravel()[5:14], (4, 6), start=5): whole.ravel()[5:14],
        wanted(np.pad(unpadded, (0, 1))): np.pad(unpadded, (0, 1)),
    }
    found = find_tensors([*present, wanted(whole + 1)], [unpadded, whole], hash_of)
    assert found.keys() == present.keys()
    assert all(np.array_equal(found[tensor], present[tensor]) for tensor in present)
