"""Learns which tensors stay the same from a step boundary until the next update begins.

Weights and optimizer state usually do. Running statistics, an average of the weights, and weights
that the program clamps do not. Version counters cannot tell, since writes through `.data` and by
fused kernels pass them by, so the tensors are hashed at both moments.
"""

from collections import deque
from collections.abc import Iterable, Mapping

from ranktrace._tracer.format.tensor_files import TensorFileEntry
from ranktrace._tracer.runtime.snapshots.sharing import LargeTensor, TensorHashes
from ranktrace._tracer.runtime.tensors.tensor_bundle import TensorBundle


class SteadyTensors:
    """What has been seen of the large tensors so far, by their paths."""

    def __init__(self) -> None:
        self.surprises = 0  # comparisons in which a tensor differed that had been steady
        self._steady: set[str] = set()
        self._unsteady: set[str] = set()  # for good: a program may change them only at times
        self._at_boundary: tuple[list[TensorFileEntry], TensorHashes] | None = None
        self._awaited: deque[tuple[TensorHashes, TensorHashes]] = deque()  # at both moments

    @property
    def needs_tensors(self) -> bool:
        """Whether `before_update` is due."""
        return self._at_boundary is not None

    @property
    def is_busy(self) -> bool:
        """Whether a comparison has begun and not ended."""
        return self.needs_tensors or bool(self._awaited)

    def is_steady(self, path: str) -> bool:
        """Return whether a tensor was compared, and has never differed."""
        return path in self._steady and self.is_trusted(path)

    def is_trusted(self, path: str) -> bool:
        """Return whether a tensor has never differed."""
        return path not in self._unsteady

    def distrust(self, paths: Iterable[str]) -> None:
        """Note that tensors have changed when they were not expected to."""
        self._unsteady.update(paths)

    def at_boundary(self, tensors: Mapping[str, LargeTensor], hashes: TensorHashes) -> None:
        """Begin a comparison."""
        self._at_boundary = ([tensor.entry for tensor in tensors.values()], hashes)

    def before_update(self, bundle: TensorBundle) -> None:
        """Hash the tensors again, which `bundle` has gathered anew."""
        if self._at_boundary is not None:
            entries, before = self._at_boundary
            self._at_boundary = None
            self._awaited.append((before, TensorHashes(bundle.tensors_like(entries))))

    def poll(self) -> None:
        """End the comparisons whose hashes have arrived."""
        while self._awaited:
            before, after = (hashes.get() for hashes in self._awaited[0])
            if before is None or after is None:
                return
            self._awaited.popleft()
            changed = {path for path in after if after[path] != before[path]}
            if changed & self._steady:
                self.surprises += 1
            self._steady = after.keys() - changed - self._unsteady
            self._unsteady |= changed
