"""Lists and loads a rank's whole tensors: those of `--keep`, of snapshots and of the black box.

Each is matched with the event at which it was read, and is checked against its recorded hash.
export/tensor_query.py finds one by the name that a user gives.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.stored import tensor_files_of
from ranktrace._analyzer.trace.tensor_names import full_tensor_name
from ranktrace._tracer.format.dtypes import as_numbers
from ranktrace._tracer.format.errors import TraceError, Unreadable
from ranktrace._tracer.format.hashing import hash_of
from ranktrace._tracer.format.run_folder import tensors_folder
from ranktrace._tracer.format.tensor_files import TensorFile, TensorFilePurpose
from ranktrace._tracer.format.vocabulary import Role


class KeptTensor(NamedTuple):
    """A tensor, or a rank's shard of it, whose elements are stored."""

    rank: int
    event: Event
    role: str
    model: str  # what every rank calls it
    file: TensorFile
    entry: dict[str, Any]  # in the file's index, which docs/format.md describes

    @property
    def name(self) -> str:
        return full_tensor_name(self.event, self.role, self.entry["name"])

    def load(self, rank: Rank) -> np.ndarray:
        """Return the elements. bfloat16 becomes float32."""
        if "dataset" not in self.entry:
            raise TraceError(
                f"{self.name} is sparse or quantised; its parts are in {self.file.path}"
            )
        stored = load_verified(rank, self.file, self.entry, self._recorded_hash())
        return as_numbers(stored, self.entry["layout"]["dtype"])

    def _recorded_hash(self) -> int | None:
        """None for a snapshot's tensors, which have no fingerprints, and if it was dropped."""
        for reading in reversed(self.event.readings_of(self.role, self.entry["owner"])):
            if tensor := reading.tensors().get(self.entry["name"]):
                return tensor.hash
        return None


def load_verified(
    rank: Rank, file: TensorFile, entry: dict[str, Any], recorded_hash: int | None
) -> np.ndarray:
    """Return a tensor as it is stored.

    Damage raises `Unreadable`, and is among the run's warnings from then on.
    """
    # The rank may have been compacted since its files were listed.
    file = file._replace(path=tensors_folder(rank.file.path) / file.path.name)
    try:
        values = file.load(entry["dataset"])
        if recorded_hash is not None and hash_of(values) != recorded_hash:
            raise Unreadable(
                f"{entry['name']} in {file.path} does not match its hash in the trace: the file "
                "is damaged or another run's, or the tensor was changed before it was stored"
            )
    except Unreadable as error:
        rank.damaged_tensors.add(str(error))
        raise
    return values


@cached
def kept_tensors_of(rank: Rank) -> list[KeptTensor]:
    """Return a rank's whole tensors in order of time, and each once.

    The black box may repeat a batch that was kept.
    """
    events = {event.seq: event for event in rank.events}
    found = {}
    for file in tensor_files_of(rank):
        try:
            entries = list(_indexed_tensors(file))
        except Unreadable as error:
            rank.damaged_tensors.add(str(error))
            continue
        for seq, role, entry in entries:
            if seq in events:
                model = rank.shared_name(entry["owner"])
                kept = KeptTensor(rank.number, events[seq], role, model, file, entry)
                found[seq, role, model, entry["name"]] = kept
    return sorted(found.values(), key=lambda kept: kept.event.position(kept.role))


def _indexed_tensors(file: TensorFile) -> Iterator[tuple[int, str, dict[str, Any]]]:
    """Yield each tensor's event, role and entry. Each purpose arranges its index differently."""
    index = file.read_index()
    if file.purpose == TensorFilePurpose.KEPT:
        for entry in index["tensors"]:
            yield entry["event"], entry["role"], entry
    elif file.purpose == TensorFilePurpose.SNAPSHOT:
        for entry in index["weights"]:
            yield index["event"], str(Role.WEIGHT), entry
        for entry in index["buffers"]:
            yield index["event"], str(Role.BUFFER), entry
    elif file.purpose == TensorFilePurpose.BLACK_BOX:
        for batch in index["batches"]:
            for entry in batch["tensors"]:
                yield batch["event"], batch["role"], entry
