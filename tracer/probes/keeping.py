"""`--keep`: stores whole the tensors that are being fingerprinted anyway."""

from typing import Any

from ranktrace._tracer.format.tensor_files import TensorFilePurpose
from ranktrace._tracer.format.vocabulary import Role
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.tensor_bundle import TensorBundle
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList

_LARGEST_FILE = 256 << 20
_KEPT_AS = {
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
    keeper = _Keeper(recorder)
    recorder.on_read.append(keeper.keep)
    recorder.on_step_end.append(keeper.flush)
    recorder.on_exception.append(lambda _error: keeper.flush())
    recorder.on_exit.append(keeper.flush)
    recorder.on_trace_opened.append(keeper.reset)


class _Keeper:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.reset()

    def reset(self) -> None:
        self._parcel = TensorBundle()
        self._tensors: list[dict[str, Any]] = []
        self._step = 0

    def keep(self, event: int, role: Role, tensors: TensorList, _samples: object) -> None:
        if self._recorder.kept and _KEPT_AS.get(role) in self._recorder.kept:
            added = self._parcel.add(tensors, event, role)
            self._parcel.copy()
            self._tensors += [{"event": event, "role": role, **each} for each in added]
            self._step = self._recorder.step
            if self._parcel.size > _LARGEST_FILE:
                self.flush()

    def flush(self) -> None:
        if self._tensors:
            index = {"tensors": self._tensors}
            self._recorder.archive.submit(TensorFilePurpose.KEPT, self._step, index, self._parcel)
            self.reset()
