"""Restores one of the job's own checkpoints, with the mark that the recorder wrote for it.

A replay starts at a step's boundary, but the job saved a little later: after it had stepped its
scheduler, counted the step and averaged its weights. So the state is put back in three parts:

1. At the boundary: weights, buffers, the optimizers' state, scalers and generators.
2. At the first batch or forward pass: all of the models again, learning rates and scalers.
3. At the first forward pass with gradients, where the mark was gathered: the variables too.

All that is computed from the boundary on is compared with the recording, as after any snapshot.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ranktrace._replay.agent.restore import SnapshotRestorer
from ranktrace._replay.agent.snapshot import SnapshotReader, TensorEntry, set_global_generators
from ranktrace._replay.checkpoints.files import UnreadableCheckpoint, tensors_in_file
from ranktrace._replay.checkpoints.matching import WantedTensor, find_tensors
from ranktrace._replay.mailbox import CheckpointSource, Mailbox
from ranktrace._tracer.fingerprint.tensors import fingerprint
from ranktrace._tracer.format.checkpoint_marks import tensor_entries
from ranktrace._tracer.runtime.checkpoints.marks import is_training_forward
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.torch_private.training import SCALER_FACTORS


class CheckpointReader(SnapshotReader):
    """A mark, read as a snapshot whose large tensors come from the checkpoint's files."""

    def __init__(self, source: CheckpointSource, mailbox: Mailbox) -> None:
        """Find the tensors. Raise `UnreadableCheckpoint` if training cannot do without one."""
        super().__init__(Path(source.mark))
        entries = [entry for entry in tensor_entries(self.index) if "hash" in entry]
        stored = _stored_tensors(source.files, mailbox)
        self._found = find_tensors(map(WantedTensor.of, entries), stored, _hash_of_array)
        for entry in entries:
            if WantedTensor.of(entry) in self._found:
                entry["dataset"] = ""  # an entry without one is left as the script has it
            elif "required" in entry:
                raise UnreadableCheckpoint(f"lacks the {entry['required']} of {entry['of']}")

    def fill(self, target: torch.Tensor, entry: TensorEntry) -> bool:
        """Hashing a tensor that is right already is far quicker than to read it again."""
        is_comparable = "hash" in entry and target.layout is torch.strided
        if is_comparable and list(target.shape) == entry["layout"]["shape"]:
            has_dtype = target.dtype == getattr(torch, entry["layout"]["dtype"])
            if has_dtype and _hash_of(target) == entry["hash"]:
                return True
        return super().fill(target, entry)

    def _load_on_host(self, entry: TensorEntry) -> torch.Tensor:
        if "hash" not in entry:
            return super()._load_on_host(entry)
        layout = entry["layout"]
        data = _as_bytes(self._found[WantedTensor.of(entry)])
        return data.view(getattr(torch, layout["dtype"])).reshape(layout["shape"])


class CheckpointRestorer:
    """Restores a checkpoint in the three parts. The first is `restore`, the others `correct`."""

    def __init__(
        self,
        recorder: Recorder,
        own_mark: SnapshotReader,
        source: CheckpointSource,
        mailbox: Mailbox,
    ) -> None:
        self._recorder = recorder
        self._own_mark = own_mark
        self._has_own_state = source.is_own
        self._reader = CheckpointReader(source, mailbox)
        self._index = self._reader.index
        self._awaits_first_call = False
        self._awaits_training = False

    def restore(self) -> None:
        """Put back what a step's first calls do not change."""
        optimizers = {}
        for label, state in self._index["optimizers"].items():
            optimizers[label] = state | {"groups": []}
        # The saved scale is the one after the scaler's coming `update`, which must leave it alone.
        scalers = {}
        for label, state in self._index["scalers"].items():
            scalers[label] = {"dict": [*state["dict"], *([name, 1.0] for name in SCALER_FACTORS)]}
        changes = {"optimizers": optimizers, "scalers": scalers, "schedulers": {}}
        self._restore(self._shared_state() | changes)
        set_global_generators(self._own_mark.decode(self._own_mark.index["rng"]))
        self._awaits_first_call = self._awaits_training = True

    def correct(self) -> None:
        """Put back the rest when it is due. Call this before each batch and forward pass."""
        is_training = self._awaits_training and is_training_forward(self._recorder)
        if not is_training and not self._awaits_first_call:
            return
        self._awaits_first_call = False
        self._awaits_training = not is_training
        # The variables of a rank that saved nothing are its own, such as its batch.
        has_variables = is_training and self._has_own_state
        index = dict(self._index) if has_variables else self._shared_state()
        index.pop("rng", None)
        index["optimizers"] = {}
        for label, state in self._index["optimizers"].items():
            index["optimizers"][label] = state | {"parameters": []}
        self._restore(index)

    def _shared_state(self) -> dict[str, Any]:
        """Return the part of the mark that is the same on ranks with the same weights."""
        index: dict[str, Any] = {"variables": []}
        for key in ("weights", "buffers", "optimizers", "schedulers", "scalers"):
            index[key] = self._index[key]
        return index

    def _restore(self, index: dict[str, Any]) -> None:
        self._reader.index = index
        SnapshotRestorer(self._recorder, self._reader, is_edited=False).restore()


def _stored_tensors(files: list[str], mailbox: Mailbox) -> Iterator[np.ndarray]:
    for file in files:
        alias = mailbox.checkpoint_alias(file)
        try:
            yield from tensors_in_file(str(alias) if alias.stat().st_size else file)
        except UnreadableCheckpoint as error:
            raise UnreadableCheckpoint(f"in {file} {error}") from error


def _as_bytes(array: np.ndarray) -> torch.Tensor:
    """Copy an array, since torch takes none that is read-only."""
    return torch.from_numpy(np.array(array, order="C").reshape(-1).view(np.uint8))


def _hash_of_array(array: np.ndarray) -> int:
    return _hash_of(_as_bytes(array))


def _hash_of(tensor: torch.Tensor) -> int:
    return int(fingerprint([tensor]).result()["hash"][0])
