"""Decides whether a checkpoint that the job saved can still be started from, and by which files.

Only a few small tensors are read here. Each rank's agent checks all others before its first step.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.stored import tensor_files_of
from ranktrace._replay.checkpoints.files import UnreadableCheckpoint, tensors_in_file
from ranktrace._replay.checkpoints.matching import WantedTensor, find_tensors
from ranktrace._replay.mailbox import CheckpointSource
from ranktrace._replay.planning.plan import ReplayPlan
from ranktrace._tracer.format.checkpoint_marks import RequiredState, tensor_entries
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.hashing import hash_of
from ranktrace._tracer.format.tensor_files import TensorFile, TensorFilePurpose
from ranktrace._tracer.format.vocabulary import Kind, Role

_TENSORS_CHECKED = 4  # of each rank's weights, and of its optimizers' state
_LARGEST_CHECKED_BYTES = 16 << 20  # for a larger tensor, one of the same size is enough
# A checkpoint may be renamed, or be written in the background. It is then looked for among the
# files that were written at about its time, as far as the clocks of a file system and a node agree.
_NEARBY_SECONDS = 600
_NEARBY_FILES_PER_RANK = 8
_MAX_LISTED_FILES = 20_000


class UnusableCheckpoint(Exception):
    """The message is a clause that says why."""


class CheckpointSearch:
    """The marks of a run's checkpoints, and the files on this machine that may belong to them."""

    def __init__(self, plan: ReplayPlan) -> None:
        self._plan = plan
        self.marks: dict[int, dict[int, TensorFile]] = {}  # by predicted step, and by rank
        for number, rank in plan.run.ranks.items():
            for file in tensor_files_of(rank):
                if file.purpose == TensorFilePurpose.CHECKPOINT_MARK:
                    self.marks.setdefault(file.step, {})[number] = file

    def sources(self, step: int) -> dict[int, CheckpointSource]:
        """Return what each rank restores to start from a step, or raise `UnusableCheckpoint`."""
        indexes = self._read_marks(step)
        savers = {number: index for number, index in indexes.items() if "weights" in index}
        if any(index["needs_environment"] for index in savers.values()):
            raise UnusableCheckpoint("only a snapshot holds the environment and the replay buffer")
        for number in indexes.keys() - savers.keys():
            if 0 not in savers or not self._has_weights_of_rank_0(number, step):
                raise UnusableCheckpoint(f"rank {number} saved nothing, and has weights of its own")
        files = self._find_files(step, list(savers.values()))
        sources = {}
        for number in indexes:
            saver = number if number in savers else 0
            own_first = _own_first(files, savers[saver]["paths"], saver)
            sources[number] = CheckpointSource(
                str(self.marks[step][saver].path.absolute()), saver == number, own_first
            )
        return sources

    def _read_marks(self, step: int) -> dict[int, dict[str, Any]]:
        indexes = {}
        for number in self._plan.run.ranks:
            mark = self.marks[step].get(number)
            if mark is None:
                raise UnusableCheckpoint(f"the trace lacks rank {number}'s generators of that step")
            try:
                mark.verify()
                indexes[number] = mark.read_index()
            except TraceError as error:
                raise UnusableCheckpoint(str(error)) from error
        return indexes

    def _has_weights_of_rank_0(self, number: int, step: int) -> bool:
        ranks = self._plan.run.ranks
        return _last_weights(ranks[number], step) == _last_weights(ranks[0], step)

    def _find_files(self, step: int, indexes: list[dict[str, Any]]) -> list[str]:
        """Return files that hold a sample of the marks' tensors, if possible those they name."""
        sample = _sample_of(indexes)
        saved_at = max(index["time"] for index in indexes)
        paths = list(dict.fromkeys(path for index in indexes for path in index["paths"]))
        rewritten = self._saved_after(step)
        named = [file for file in _files_in(paths) if file not in rewritten]
        contents = _FileContents()
        files = contents.read(named)
        missing = contents.lacking(sample)
        if missing:
            files += contents.read(self._nearby_files(paths, saved_at))
            missing = contents.lacking(sample)
        if missing:
            raise UnusableCheckpoint(self._explain(step, paths, saved_at, missing, contents))
        return files

    def _saved_after(self, step: int) -> set[str]:
        """Return the files that the job wrote again in a later step."""
        return {path for path, last_step in self._last_saves.items() if last_step > step}

    @cached_property
    def _last_saves(self) -> dict[str, int]:
        steps: dict[str, int] = {}
        for rank in self._plan.run.ranks.values():
            for save in rank.of_kind(Kind.SAVE_FILE):
                path = save.details["path"]
                steps[path] = max(save.predicted_step, steps.get(path, 0))
        return steps

    @cached_property
    def _leftover_files(self) -> list[str]:
        return _files_in(self._plan.leftovers.paths)

    def _nearby_files(self, paths: list[str], saved_at: float) -> list[str]:
        candidates = set(self._leftover_files)
        for folder in {os.path.dirname(path) for path in paths}:
            with contextlib.suppress(OSError), os.scandir(folder) as entries:
                listed = islice(entries, _MAX_LISTED_FILES)
                candidates.update(entry.path for entry in listed if entry.is_file())
        distances = {file: abs(_modified_time(file) - saved_at) for file in candidates}
        nearby = [file for file in candidates if distances[file] < _NEARBY_SECONDS]
        nearby.sort(key=lambda file: (distances[file], file))
        return nearby[: _NEARBY_FILES_PER_RANK * len(self._plan.run.ranks)]

    def _explain(
        self,
        step: int,
        paths: list[str],
        saved_at: float,
        missing: set[RequiredState],
        contents: "_FileContents",
    ) -> str:
        short_path = self._plan.run.short_path
        if not paths:
            return "its file was not found"
        for path in paths:
            if not os.path.exists(path):
                return f"{short_path(path)} is gone"
        for file in _files_in(paths):
            if file in self._saved_after(step) or _modified_time(file) > saved_at:
                return f"{short_path(file)} has been overwritten"
        for path in paths:
            if path in contents.unreadable:
                return f"{short_path(path)} {contents.unreadable[path]}"
        return f"{short_path(paths[0])} lacks the {' and the '.join(sorted(missing))}"


class _FileContents:
    """The tensors of the files that have been looked at for one checkpoint."""

    def __init__(self) -> None:
        self.unreadable: dict[str, str] = {}  # with the reasons
        self._tensors: dict[str, list[np.ndarray]] = {}

    def read(self, files: Iterable[str]) -> list[str]:
        """List the files' tensors, and return those files that are new and have any."""
        added = []
        for file in files:
            if file in self._tensors:
                continue
            try:
                self._tensors[file] = tensors_in_file(file)
            except UnreadableCheckpoint as error:
                self.unreadable[file] = str(error)
                continue
            if self._tensors[file]:
                added.append(file)
        return added

    def lacking(self, sample: dict[WantedTensor, RequiredState]) -> set[RequiredState]:
        """Return the kinds of state of which some tensor is in none of the files."""
        stored = (array for arrays in self._tensors.values() for array in arrays)
        found = find_tensors(sample, stored, _hash_if_small)
        return {state for tensor, state in sample.items() if tensor not in found}


def _hash_if_small(array: np.ndarray) -> int | None:
    return hash_of(array) if array.nbytes <= _LARGEST_CHECKED_BYTES else None


def _sample_of(indexes: list[dict[str, Any]]) -> dict[WantedTensor, RequiredState]:
    """Return the smallest of each rank's required tensors."""
    sample: dict[WantedTensor, RequiredState] = {}
    for index in indexes:
        entries = [entry for entry in tensor_entries(index) if "hash" in entry]
        for state in RequiredState:
            tensors = [WantedTensor.of(e) for e in entries if e.get("required") == state]
            tensors.sort(key=lambda tensor: tensor.size)
            sample |= dict.fromkeys(tensors[:_TENSORS_CHECKED], state)
    return sample


def _last_weights(rank: Rank, step: int) -> tuple[int, ...]:
    """Return the hashes of the weights that the last update before a step gave."""
    for update in reversed(rank.updates):
        if update.call.predicted_step < step:
            return update.call.rollups(Role.UPDATED_WEIGHT)
    return ()


def _own_first(files: list[str], own_paths: list[str], rank: int) -> list[str]:
    """An agent reads files until it has all its tensors, which a rank mostly wrote itself."""
    prefix_in_distributed_checkpoint = f"__{rank}_"

    def is_own(file: str) -> bool:
        return file in own_paths or Path(file).name.startswith(prefix_in_distributed_checkpoint)

    return sorted(files, key=lambda file: not is_own(file))


def _files_in(paths: Iterable[str]) -> list[str]:
    """Return those of the paths that are files, and the files below those that are folders."""

    def walk() -> Iterator[str]:
        for path in paths:
            if os.path.isfile(path):
                yield path
            for folder, _, names in os.walk(path):
                for name in sorted(names):
                    yield os.path.join(folder, name)

    return list(islice(walk(), _MAX_LISTED_FILES))


def _modified_time(path: str) -> float:
    try:
        return os.stat(path).st_mtime
    except OSError:
        return 0.0
