"""What a checkpoint's mark holds: a snapshot's index, with hashes in place of the large tensors."""

from typing import Any, NamedTuple

from ranktrace._tracer.fingerprint.tensors import PendingFingerprints, fingerprint
from ranktrace._tracer.format.checkpoint_marks import RequiredState, tensor_entries
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.snapshots.training_state import (
    UserNumbers,
    gather_state,
    number_key,
)
from ranktrace._tracer.runtime.tensors.named import NamedTensor
from ranktrace._tracer.runtime.tensors.tensor_bundle import TensorBundle

# Buffers and the script's own tensors may be in no checkpoint, so the smallest are stored whole.
_MAX_STORED_BYTES = 4 << 20
# Keys of a snapshot's index.
_IN_THE_CHECKPOINT = ("weights", "optimizers", "gradients")
_OFTEN_UNSAVED = ("buffers", "variables")
# The parts of a snapshot that have moved on by the time a mark is gathered, and are left out.
_PAST_THE_BOUNDARY: tuple[str, ...] = ("rng", "marks", "rl")
_PAST_THE_FIRST_FORWARD = ("variables", "numbers", "generators", "gradients", "frameworks")


class StepBoundary(NamedTuple):
    """The generators' states at the start of a step."""

    step: int
    generators: dict[str, Any]
    marks: dict[str, dict[str, Any]]  # of `RngMarks`


class UnwrittenMark(NamedTuple):
    """A mark whose hashes a device may still be computing."""

    step: int
    state: dict[str, Any]  # its index
    bundle: TensorBundle
    entries: list[dict[str, Any]]  # of the index, which await these hashes
    fingerprints: PendingFingerprints


def gather_mark(
    recorder: Recorder, boundary: StepBoundary, constants: UserNumbers, *, has_trained: bool
) -> UnwrittenMark:
    """Start hashing the state as it is now. `has_trained`: the step's first forward is over."""
    bundle = TensorBundle()
    index = gather_state(recorder, bundle, constants)
    index["needs_environment"] = bool(index["rl"])
    for key in _PAST_THE_BOUNDARY + (_PAST_THE_FIRST_FORWARD if has_trained else ()):
        for entry in tensor_entries(index.pop(key, None)):
            if "dataset" in entry:
                bundle.remove(entry["dataset"])
    index.setdefault("variables", [])
    _hide_variable_names(index, bundle)
    _note_required(index, bundle)
    # Whoever turns snapshots off may not want batches and other data in the trace.
    stored_if_small = ("buffers",) if recorder.settings.snapshot_every == 0 else _OFTEN_UNSAVED
    entries = _entries_to_leave_out(index, bundle, stored_if_small)
    tensors = []
    for entry in entries:
        path = entry.pop("dataset")
        tensors.append(bundle.uncopied[path].tensor)
        bundle.remove(path)
    index |= encode_generators(boundary, bundle)
    bundle.copy()
    return UnwrittenMark(boundary.step, index, bundle, entries, fingerprint(tensors))


def encode_generators(boundary: StepBoundary, bundle: TensorBundle) -> dict[str, Any]:
    """Return the keys `rng` and `marks` of an index."""
    pairs = []
    for number, (key, states) in enumerate(boundary.marks.items()):
        pairs.append([key, bundle.encode(states, "marks", number)])
    return {"rng": bundle.encode(boundary.generators, "rng"), "marks": {"dict": pairs}}


def _hide_variable_names(index: dict[str, Any], bundle: TensorBundle) -> None:
    """A name may hold a dictionary's keys, which are the user's data. Its hash takes its place."""
    del index["omitted"]
    for entry in index["variables"]:
        _rename(entry, number_key(entry["owner"], entry["name"]), "variables", bundle)
    for generator in index.get("generators", ()):
        owner, name, state = generator
        key = number_key(owner, name)
        generator[:2] = "", key
        for entry in tensor_entries(state):
            _rename(entry, key, "generators", bundle)


def _rename(entry: dict[str, Any], key: str, group: str, bundle: TensorBundle) -> None:
    entry.update(owner="", name=key)
    for path in entry.pop("parts", ()):  # of a sparse tensor, which no replay restores
        bundle.remove(path)
    if "dataset" in entry:
        tensor = bundle.uncopied[entry["dataset"]].tensor
        bundle.remove(entry["dataset"])
        (renamed,) = bundle.add([NamedTensor(key, tensor)], group)
        entry["dataset"] = renamed["dataset"]


def _note_required(index: dict[str, Any], bundle: TensorBundle) -> None:
    """A frozen weight need not be saved, nor one that an optimizer keeps a master copy of."""
    optimized = set()
    for optimizer in index["optimizers"].values():
        for parameter in optimizer["parameters"]:
            optimized.add((parameter["owner"], parameter["name"]))
            for entry in tensor_entries(parameter):
                entry.update(required=RequiredState.OPTIMIZER, of=parameter["name"])
    for entry in index["weights"]:
        bundled = bundle.uncopied.get(entry.get("dataset"))
        is_updated = not index["optimizers"] or (entry["owner"], entry["name"]) in optimized
        if bundled and bundled.family.requires_grad and is_updated:
            entry.update(required=RequiredState.WEIGHTS, of=entry["name"])


def _entries_to_leave_out(
    index: dict[str, Any], bundle: TensorBundle, stored_if_small: tuple[str, ...]
) -> list[dict[str, Any]]:
    """Return the entries of the tensors that get only a hash. Counters are always stored."""
    sized = []
    for group in (*_IN_THE_CHECKPOINT, *_OFTEN_UNSAVED):
        for entry in tensor_entries(index.get(group)):
            bundled = bundle.uncopied.get(entry.get("dataset", ""))
            if bundled and bundled.tensor.numel() > 1:
                sized.append((bundled.tensor.nbytes, group, entry))
    left_out = []
    room = _MAX_STORED_BYTES
    for size, group, entry in sorted(sized, key=lambda each: each[0]):
        if group in stored_if_small and size <= room:
            room -= size
        else:
            left_out.append(entry)
    return left_out
