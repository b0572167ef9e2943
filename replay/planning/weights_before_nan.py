"""Finds the weights that a rank's recorder kept when a step's loss or gradient was not finite."""

from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.stored import tensor_files_of
from ranktrace._replay.mailbox import WeightsBeforeNan
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.tensor_files import TensorFile, TensorFilePurpose
from ranktrace._tracer.format.vocabulary import Kind, Role


def weights_before_nan(rank: Rank, step_number: int) -> WeightsBeforeNan | None:
    """Return the message that has an agent restore them, or None if this step has none."""
    if not 0 < step_number <= rank.step_count:
        return None
    step = rank.steps[step_number]
    for call in step.of_kind(Kind.SCALE_LOSS, Kind.BACKWARD, Kind.OPTIMIZER_STEP):
        if not any(map(call.nonfinite, (Role.LOSS, Role.GRADIENT, Role.APPLIED_GRADIENT))):
            continue
        for file in tensor_files_of(rank):
            if keys := _weights_kept_at(rank, file, call):
                hashes = _latest_hashes(rank, call)
                updates = sum(
                    each.last_seq < call.seq for each in step.of_kind(Kind.OPTIMIZER_STEP)
                )
                path = str(file.path.absolute())
                return WeightsBeforeNan(path, [hashes.get(key) for key in keys], updates)
    return None


def _weights_kept_at(rank: Rank, file: TensorFile, call: Event) -> list[TensorKey]:
    """Return the file's tensors if they are the weights at this call, and the file is intact."""
    if file.purpose != TensorFilePurpose.KEPT or file.step != call.predicted_step:
        return []
    try:
        entries = file.read_index()["tensors"]
        if not all((each["event"], each["role"]) == (call.seq, Role.WEIGHT) for each in entries):
            return []
        file.verify()
    except TraceError as error:
        rank.damaged_tensors.add(str(error))
        return []
    return [(entry["owner"], entry["name"]) for entry in entries]


def _latest_hashes(rank: Rank, call: Event) -> dict[TensorKey, int]:
    """Return each weight's hash from its last reading before a call."""
    hashes: dict[TensorKey, int] = {}
    for event in (*rank.steps[call.step - 1].events, *rank.steps[call.step].events):
        for role in (Role.WEIGHT, Role.UPDATED_WEIGHT):
            if event.position(role) < call.seq:
                hashes |= event.hashes(role)
    return hashes
