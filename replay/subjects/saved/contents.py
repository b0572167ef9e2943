"""What the files of a step hold of one trained model."""

from typing import NamedTuple

import torch

from ranktrace._replay.subjects.saved.module_copies import copy_module, run_copy
from ranktrace._replay.subjects.saved.observed import (
    ModelTensor,
    SavedFile,
    SavedInStep,
    TrainedPart,
)
from ranktrace._replay.subjects.saved.outputs import nearest_pair, tolerance_for
from ranktrace._replay.subjects.saved.values import is_stored_in, precision_of
from ranktrace._replay.verify.experiment import CannotRun


class FileEntry(NamedTuple):
    file: SavedFile
    key: str
    tensor: torch.Tensor


class FileContents:
    """Matches each tensor of a model with the entries of all files, by value and else by key."""

    def __init__(self, parts: list[TrainedPart], saved: SavedInStep) -> None:
        self.model = parts[0]
        self.parts = parts
        self._live = saved.live
        self.entries: list[FileEntry] = []
        for file in saved.files:
            self.entries += [FileEntry(file, key, tensor) for key, tensor in file.tensors.items()]
        self.held: dict[ModelTensor, list[FileEntry]] = {}  # where each is stored as it is now
        self.namesakes: dict[ModelTensor, list[FileEntry]] = {}  # other values under its name
        explained = set()
        for tensor in self.model.tensors:
            for entry in self.entries:
                part = tensor.part_of(entry.tensor)
                if part is not None and is_stored_in(tensor.value, part):
                    self.held.setdefault(tensor, []).append(entry)
                    explained.add(id(entry))
                elif part is not None and tensor.is_named_by(entry.key):
                    self.namesakes.setdefault(tensor, []).append(entry)
        self.unexplained = [entry for entry in self.entries if id(entry) not in explained]
        self.trained = [t for t in self.model.tensors if t.is_trained and t.is_parameter]
        self.unsaved = [tensor for tensor in self.trained if tensor not in self.held]

    def distance_with(self, stored: dict[ModelTensor, torch.Tensor]) -> float | None:
        """Return how far the model's output moves when some of its tensors get other values.

        0 if that is within rounding, and None if the model cannot run.
        """
        by_address = {old.value.data_ptr(): new.to(old.value) for old, new in stored.items()}
        is_rounded = any(precision_of(tensor).itemsize == 2 for tensor in stored.values())
        distances = []
        for part in self.parts:
            if part.module is None or not part.calls:
                continue
            loaded = copy_module(part.module, lambda it: by_address.get(it.data_ptr(), it))
            inputs = part.calls[-1].inputs
            try:
                trained = run_copy(part.module, inputs, self._live)
                pair = nearest_pair(run_copy(loaded, inputs, self._live), trained)
            except CannotRun:
                continue
            if pair is not None:
                is_close = pair.distance <= tolerance_for(trained, is_rounded=is_rounded)
                distances.append(0.0 if is_close else pair.distance)
        return max(distances, default=None)
