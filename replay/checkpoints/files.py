"""Lists the tensors in a checkpoint's file. Their values are read only when they are used."""

import json
import math
import mmap
import os
import posix
import stat

import numpy as np

from ranktrace._replay.checkpoints.torch_archive import ZIP_MAGIC, bits_dtype, tensors_in_archives

_SAFETENSORS_LENGTH_BYTES = 8  # the file begins with the length of its JSON header


class UnreadableCheckpoint(Exception):
    """The message is a clause about the file, such as "is damaged"."""


def tensors_in_file(path: str) -> list[np.ndarray]:
    """Return a file's tensors as unsigned integers with the same bits, whatever it is called."""
    data = _map_file(path)
    try:
        if data[: len(ZIP_MAGIC)] == ZIP_MAGIC:
            return tensors_in_archives(data)
        if data[_SAFETENSORS_LENGTH_BYTES : _SAFETENSORS_LENGTH_BYTES + 1] == b"{":
            return _tensors_in_safetensors(data)
    except Exception as error:  # the parsers raise anything for a damaged file
        raise UnreadableCheckpoint(f"is damaged or unfinished ({error})") from error
    raise UnreadableCheckpoint("is neither a zip file of torch.save nor safetensors")


def _map_file(path: str) -> mmap.mmap:
    """A sandbox that hides files from the script patches `os`, and leaves `posix` alone."""
    try:
        descriptor = posix.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            status = posix.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode) or not status.st_size:
                raise UnreadableCheckpoint("is empty")
            return mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
        finally:
            posix.close(descriptor)
    except OSError as error:
        raise UnreadableCheckpoint(f"cannot be read ({error.strerror})") from error


def _tensors_in_safetensors(data: mmap.mmap) -> list[np.ndarray]:
    length = int.from_bytes(data[:_SAFETENSORS_LENGTH_BYTES], "little")
    body = _SAFETENSORS_LENGTH_BYTES + length
    header = json.loads(data[_SAFETENSORS_LENGTH_BYTES:body])
    header.pop("__metadata__", None)
    tensors = []
    for entry in header.values():
        begin, end = entry["data_offsets"]
        count = math.prod(entry["shape"])
        if count and end - begin >= count:  # which leaves out types of less than a byte
            dtype = bits_dtype((end - begin) // count)
            tensors.append(np.ndarray(entry["shape"], dtype, data, body + begin))
    return tensors
