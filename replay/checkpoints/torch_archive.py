"""Reads the zip files that `torch.save` writes. A `.distcp` file is a series of them.

Each storage is an uncompressed member, and `data.pkl` says where the tensors lie in them. That
pickle is only parsed: whatever class or function it names is replaced by one that does nothing,
and no module is imported. Unlike `weights_only=True`, this also gets through a checkpoint that
holds a configuration object, as those of DeepSpeed and Lightning do.
"""

import io
import mmap
import os
import pickle
import struct
import zipfile
from typing import Any, NamedTuple

import numpy as np

from ranktrace._tracer.format.dtypes import storage_dtype

ZIP_MAGIC = b"PK\x03\x04"
# A member's local header, of which only the lengths of the two fields that follow it matter.
_LOCAL_HEADER = struct.Struct("<26xHH")
_PICKLE_NAME = "data.pkl"
_WIDEST_INTEGER_BYTES = 8


def bits_dtype(itemsize: int) -> np.dtype:
    """Return a dtype that holds any element of this size without a change."""
    return np.dtype(f"<u{itemsize}" if itemsize <= _WIDEST_INTEGER_BYTES else f"V{itemsize}")


def tensors_in_archives(data: mmap.mmap) -> list[np.ndarray]:
    """Return the tensors of one archive, or of several that lie end to end.

    An archive's directory is at its end, and says where the archive begins.
    """
    tensors = []
    end = len(data)
    while end > 0:
        with zipfile.ZipFile(_FileStart(data, end)) as archive:
            members = archive.infolist()
        contents = {}
        for member in members:
            if member.compress_type == zipfile.ZIP_STORED:
                _, _, name = member.filename.partition("/")  # all lie in one folder
                contents[name] = _bytes_of(data, member)
        if _PICKLE_NAME in contents:
            tensors += _TensorLister(contents).list_tensors()
        end = min(end - 1, *(member.header_offset for member in members))
    return tensors


def _bytes_of(data: mmap.mmap, member: zipfile.ZipInfo) -> np.ndarray:
    name_length, extra_length = _LOCAL_HEADER.unpack_from(data, member.header_offset)
    start = member.header_offset + _LOCAL_HEADER.size + name_length + extra_length
    return np.frombuffer(data, np.uint8, member.file_size, start)


class _FileStart(io.RawIOBase):
    """The first `length` bytes of a mapped file, as a file."""

    def __init__(self, data: mmap.mmap, length: int) -> None:
        self._data = data
        self._length = length
        self._position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._length}
        if origins[whence] + offset < 0:
            raise OSError("seek before the start of the file")
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        chunk = self._data[self._position : min(self._position + len(buffer), self._length)]
        buffer[: len(chunk)] = chunk
        self._position += len(chunk)
        return len(chunk)


class _Inert:
    """Takes the place of any class, function or object in a pickle."""

    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        pass

    def __call__(self, *_args: Any, **_kwargs: Any) -> "_Inert":
        return _Inert()

    def _ignore(self, *_args: Any, **_kwargs: Any) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = add = _ignore


class _Storage(NamedTuple):
    data: np.ndarray  # its bytes
    elements: int


class _TensorLister(pickle.Unpickler):
    """Notes each tensor that the pickle would build, also inside a parameter or a DTensor."""

    def __init__(self, contents: dict[str, np.ndarray]) -> None:
        super().__init__(io.BytesIO(contents[_PICKLE_NAME].tobytes()))
        self._contents = contents
        self._tensors: list[np.ndarray] = []

    def list_tensors(self) -> list[np.ndarray]:
        self.load()
        return self._tensors

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return self._note_typed_tensor
        if (module, name) == ("torch._utils", "_rebuild_tensor_v3"):
            return self._note_untyped_tensor
        if (module, name) == ("torch._tensor", "_rebuild_from_type_v2"):
            return self._note_tensor_with_attributes
        return type(name, (_Inert,), {})

    def persistent_load(self, identifier: Any) -> _Storage:
        _, _, key, _, elements = identifier
        return _Storage(self._contents[f"data/{key}"], elements)

    def _note_tensor_with_attributes(self, rebuild: Any, _type: Any, args: Any, *_: Any) -> _Inert:
        """`rebuild` has come from `find_class` too, so it is a method of ours or does nothing."""
        rebuild(*args)
        return _Inert()

    def _note_typed_tensor(
        self, storage: _Storage, offset: int, shape: Any, strides: Any, *_: Any
    ) -> _Inert:
        itemsize = len(storage.data) // max(storage.elements, 1)
        self._note(storage, max(itemsize, 1), offset, shape, strides)
        return _Inert()

    def _note_untyped_tensor(
        self, storage: _Storage, offset: int, shape: Any, strides: Any, *more: Any
    ) -> _Inert:
        """For newer dtypes, such as float8, the storage counts bytes and the dtype follows."""
        _requires_grad, _hooks, dtype = more[:3]
        self._note(storage, storage_dtype(dtype.__name__).itemsize, offset, shape, strides)
        return _Inert()

    def _note(
        self, storage: _Storage, itemsize: int, offset: int, shape: Any, strides: Any
    ) -> None:
        numbers = [offset, *shape, *strides]
        if not all(type(number) is int and number >= 0 for number in numbers):
            raise ValueError("a tensor's position is invalid")
        if not all(shape):
            return
        # NumPy's own check misses an empty storage, and strides that overflow.
        last = offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        if (last + 1) * itemsize > len(storage.data):
            raise ValueError("a tensor lies outside its storage")
        byte_strides = [stride * itemsize for stride in strides]
        dtype = bits_dtype(itemsize)
        self._tensors.append(
            np.ndarray(shape, dtype, storage.data, offset * itemsize, byte_strides)
        )
