"""`--keep`: stores whole the tensors that other probes are fingerprinting anyway."""

from typing import Any

from ranktrace._tracer.format.tensor_files import TensorFilePurpose
from ranktrace._tracer.format.vocabulary import Role
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.tensor_bundle import TensorBundle
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList

_MAX_FILE_BYTES = 256 << 20  # beyond this, tensors are written before their step has ended
# The word of `--keep` that chooses each role.
_KEEP_OPTIONS = {
    Role.WEIGHT: "weights",
    Role.BUFFER: "weights",
    Role.UPDATED_WEIGHT: "weights",
    Role.GRADIENT: "grads",
    Role.APPLIED_GRADIENT: "grads",
    Role.BATCH: "inputs",
    Role.INPUT: "inputs",
    Role.OUTPUT: "activations",
    Role.INNER_OUTPUT: "activations",
    Role.LOGGED: "activations",
    Role.OPTIMIZER_STATE: "optimizer",
}


def install(recorder: Recorder) -> None:
    """Follow all readings, and write one file of the chosen tensors for each step."""
    keeper = _TensorKeeper(recorder)
    recorder.hooks.on_read.append(keeper.keep)
    recorder.hooks.on_step_end.append(keeper.flush)
    recorder.hooks.on_exception.append(lambda _error: keeper.flush())
    recorder.hooks.on_exit.append(keeper.flush)
    recorder.hooks.on_trace_opened.append(keeper.reset)


class _TensorKeeper:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.reset()

    def reset(self) -> None:
        self._bundle = TensorBundle()
        self._descriptions: list[dict[str, Any]] = []
        self._step = 0

    def keep(self, event: int, role: Role, tensors: TensorList, _fingerprints: object) -> None:
        kept = self._recorder.kept
        if not kept or _KEEP_OPTIONS.get(role) not in kept:
            return
        added = self._bundle.add(tensors, event, role)
        self._bundle.copy()
        self._descriptions += [{"event": event, "role": role, **piece} for piece in added]
        self._step = self._recorder.step
        if self._bundle.size > _MAX_FILE_BYTES:
            self.flush()

    def flush(self) -> None:
        if not self._descriptions:
            return
        index = {"tensors": self._descriptions}
        self._recorder.tensor_files.submit(TensorFilePurpose.KEPT, self._step, index, self._bundle)
        self.reset()
