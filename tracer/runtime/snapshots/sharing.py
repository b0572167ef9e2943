"""Decides which of a snapshot's tensors go into shared files, and groups them by their contents.

Ranks never talk about this. They follow the same rules, so equal tensors end up in files of equal
names, and a replica that differs in one bit gets a file of its own.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from ranktrace._tracer.fingerprint.tensors import fingerprint
from ranktrace._tracer.format.shared_files import shared_name
from ranktrace._tracer.format.tensor_files import TensorFileEntry
from ranktrace._tracer.runtime.process.facts import rank_facts
from ranktrace._tracer.runtime.tensors.tensor_bundle import TensorBundle, TensorFamily
from ranktrace._tracer.torch_private.tensors import MetadataUnobserved

# Smaller tensors, and smaller families, would save less than their files and their hashes cost.
_SMALLEST_TENSOR = 1 << 10
_SMALLEST_FAMILY = 1 << 20
# Few enough files for a parallel file system, and little to store again if one tensor differs.
_FILE_BYTES = 64 << 20
_TRAINED_GROUPS = ("optimizers", "gradients")


class LargeTensor(NamedTuple):
    """Describes a tensor that goes into a shared file, without keeping it alive."""

    entry: TensorFileEntry
    family: TensorFamily
    size: int  # in bytes
    is_on_host: bool
    may_be_replica: bool  # whether it is one, only the hashes can show

    @property
    def is_trained(self) -> bool:
        return self.family.requires_grad or self.family.group in _TRAINED_GROUPS

    @property
    def belongs_to_training(self) -> bool:
        """Whether it is a model's or an optimizer's, and not just in a variable of the program."""
        return self.family.group in ("weights", "buffers", *_TRAINED_GROUPS)


class SharedFile(NamedTuple):
    """The plan for one shared file."""

    name: str
    tensors: tuple[LargeTensor, ...]
    is_constant: bool  # its tensors have not changed lately, so they can be copied in a later step

    @property
    def paths(self) -> list[str]:
        return [tensor.entry.path for tensor in self.tensors]

    @property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors)


class TensorHashes:
    """The hashes of tensors as they are now. Those of a device's tensors arrive later."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._paths = list(tensors)
        self._pending = fingerprint(list(tensors.values())) if tensors else None
        self._hashes: dict[str, int] = {}

    def get(self) -> dict[str, int] | None:
        """Return the hashes by their datasets' paths, or None until all have arrived."""
        if self._pending is not None:
            if not self._pending.ready():
                return None
            hashes = self._pending.result()["hash"].tolist()
            self._hashes = dict(zip(self._paths, hashes, strict=True))
            self._pending = None
        return self._hashes


def describe_tensors(bundle: TensorBundle) -> dict[str, LargeTensor]:
    """Describe all of a bundle's uncopied tensors, by their paths."""
    has_peers = rank_facts()["world_size"] > 1
    described = {}
    with MetadataUnobserved():
        for path, (entry, tensor, family) in bundle.uncopied.items():
            may_be_replica = has_peers and not family.is_shard
            described[path] = LargeTensor(
                entry, family, tensor.nbytes, tensor.is_cpu, may_be_replica
            )
    return described


def worth_sharing(tensors: Mapping[str, LargeTensor]) -> dict[str, LargeTensor]:
    """Return those tensors that go into shared files. The others stay in the snapshot's own."""
    candidates = {path: each for path, each in tensors.items() if each.size >= _SMALLEST_TENSOR}
    family_sizes: Counter[TensorFamily] = Counter()
    for tensor in candidates.values():
        family_sizes[tensor.family] += tensor.size
    large = {}
    for path, tensor in candidates.items():
        if family_sizes[tensor.family] >= _SMALLEST_FAMILY:
            large[path] = tensor
    return large


class FilePlanner:
    """Groups the tensors of one snapshot after another, so that unchanged files recur."""

    def __init__(self) -> None:
        self._hashes: dict[str, int] = {}  # at the last boundary that was seen
        self._has_changed: dict[str, bool] = {}  # between that boundary and the one before
        self._files: list[SharedFile] = []

    def expects_change(self, tensor: LargeTensor) -> bool:
        """Guess whether a tensor differs from what it was in the last snapshot."""
        return self._has_changed.get(tensor.entry.path, tensor.is_trained)

    def was_unchanged(self, path: str) -> bool:
        """Return whether a tensor was the same at the last two boundaries that were seen."""
        return self._has_changed.get(path) is False

    def observe(self, hashes: dict[str, int]) -> None:
        """Note the hashes at a step boundary, for comparison with those at the next one."""
        known = hashes.keys() & self._hashes.keys()
        self._has_changed = {path: hashes[path] != self._hashes[path] for path in known}
        self._hashes = hashes

    def plan(self, tensors: Mapping[str, LargeTensor], hashes: dict[str, int]) -> list[SharedFile]:
        """Return the shared files that hold these tensors."""
        self.observe(hashes)
        files = []
        remaining = dict(tensors)
        for file in self._files:
            is_same = all(tensors.get(each.entry.path) == each for each in file.tensors)
            if is_same and _name_of(file.tensors, hashes) == file.name:
                files.append(file._replace(is_constant=True))
                for path in file.paths:
                    del remaining[path]

        groups: dict[tuple[TensorFamily, bool], list[LargeTensor]] = {}
        for tensor in remaining.values():
            groups.setdefault((tensor.family, not self.expects_change(tensor)), []).append(tensor)
        for (_, is_constant), group in groups.items():
            for members in _split_by_size(group):
                files.append(SharedFile(_name_of(members, hashes), members, is_constant))

        self._files = files
        return files


def _split_by_size(tensors: Iterable[LargeTensor]) -> list[tuple[LargeTensor, ...]]:
    runs: list[list[LargeTensor]] = []
    size = 0
    for tensor in tensors:
        if not runs or size + tensor.size > _FILE_BYTES:
            runs.append([])
            size = 0
        runs[-1].append(tensor)
        size += tensor.size
    return [tuple(run) for run in runs]


def _name_of(tensors: tuple[LargeTensor, ...], hashes: Mapping[str, int]) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for tensor in tensors:
        path, layout = tensor.entry
        digest.update(repr((path, layout["dtype"], layout["shape"], hashes[path])).encode())
    return shared_name(digest.hexdigest(), sum(tensor.size for tensor in tensors))
