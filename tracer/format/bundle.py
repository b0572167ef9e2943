"""Files of whole tensors: those that were kept, snapshots, and the black box of a failure."""

import json
import math
import os
import re
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .dtypes import storage_dtype
from .image import Image, new_file, reserve
from .tables import opened, plain_dataset
from .writer import to_json

# A replay really runs the steps before it, in which DDP settles its buckets.
FIRST_USABLE_SNAPSHOT = 3
_NAME = re.compile(r"(kept|snapshot|blackbox)-([0-9]+)(?:-[0-9]+)?\.h5")


class Purpose(StrEnum):
    KEPT = "kept"
    SNAPSHOT = "snapshot"
    BLACK_BOX = "blackbox"


class Entry(NamedTuple):
    """A tensor in a bundle. `path` is its dataset's."""

    path: str
    layout: dict[str, Any]


class Bundle(NamedTuple):
    path: Path
    purpose: Purpose
    step: int  # provisional

    def read_index(self) -> Any:
        """What the bundle says about its tensors. docs/format.md gives the keys."""
        with opened(self.path) as file:
            return json.loads(plain_dataset(file, "index")[:].tobytes())

    def load(self, dataset: str) -> np.ndarray:
        """A dtype that NumPy lacks comes as unsigned integers with the same bits."""
        with opened(self.path) as file:
            return np.asarray(plain_dataset(file, dataset)[()])

    def copy_to(self, folder: Path, shift: int) -> None:
        """For a trace in which its events' sequence numbers are higher by `shift`."""
        index = self.read_index()
        for holder in (index, *index.get("tensors", ())):
            if "event" in holder:
                holder["event"] += shift
        with opened(self.path) as file:
            names: list[str] = []
            file.visit(names.append)
            found = [(name, file[name]) for name in names if "dtype" in file[name].attrs]
            tensors = [
                (
                    Entry(name, {"shape": d.shape, "dtype": d.attrs["dtype"].decode()}),
                    d[()].tobytes(),
                )
                for name, d in found
            ]
        write_bundle(folder, self.purpose, self.step, index, tensors)


def bundles_in(folder: Path) -> list[Bundle]:
    matches = [(path, _NAME.fullmatch(path.name)) for path in sorted(folder.glob("*.h5"))]
    return [Bundle(path, Purpose(match[1]), int(match[2])) for path, match in matches if match]


def dataset_path(*parts: object) -> str:
    """A slash in a name would make a group, and a lone dot is HDF5's own."""
    escaped = (re.sub(r"[%/\0\ud800-\udfff]|^\.$", _escape, str(part)) for part in parts)
    return "/".join(part for part in escaped if part)


def write_bundle(
    folder: Path, purpose: Purpose, step: int, index: Any, tensors: Sequence[tuple[Entry, Any]]
) -> None:
    """Each tensor comes with a buffer of its bytes in row-major order."""
    text = to_json(index).encode()
    image = Image()
    with new_file(image) as file:
        file.attrs["purpose"] = np.bytes_(purpose)
        contents = [(reserve(file, "index", (len(text),), "u1").id.get_offset(), text)]
        for (name, layout), data in tensors:
            shape, dtype = layout["shape"], storage_dtype(layout["dtype"])
            if math.prod(shape) > 1:
                dataset = reserve(file, name, shape, dtype)
                contents.append((dataset.id.get_offset(), data))
            else:  # h5py reserves no place for a scalar
                dataset = file.create_dataset(name, data=np.frombuffer(data, dtype).reshape(shape))
            dataset.attrs["dtype"] = np.bytes_(layout["dtype"])
    folder.mkdir(exist_ok=True)
    path, part = folder / f"{purpose}-{step:06}.h5", 1
    while path.exists():
        part += 1
        path = folder / f"{purpose}-{step:06}-{part}.h5"
    os.close(image.create(path, contents))


def _escape(match: re.Match[str]) -> str:
    return f"%{ord(match[0]):02X}"
