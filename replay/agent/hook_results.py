"""Learns what a real backward pass leaves behind besides gradients, for dry steps to do the same.

Hooks that take per-sample gradients leave tensors which the script or its optimizer then uses up.
Those that they set on a parameter, as Opacus's `grad_sample`, can be faked. Those that they put
into the script's own variables cannot, and then forward and backward must really run.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from ranktrace._replay.agent.fake_output import SizeSource, TensorPattern
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.snapshots.training_state import user_variables

# Step 0 makes many tensors that then stay, so the next one is searched for those that come anew.
_SEARCHED_STEP = 1


class HookResults:
    """What the hooks of the real backward passes have left."""

    def __init__(self, recorder: Recorder) -> None:
        self.need_real_backward = False
        self._recorder = recorder
        self._has_searched = False
        # By the parameter's id and the attribute's name.
        self._attributes: dict[tuple[int, str], tuple[torch.Tensor, TensorPattern]] = {}

    @contextmanager
    def watch(self, sizes: Mapping[SizeSource, int]) -> Iterator[None]:
        """Surround a real backward pass. `sizes` are those of its forward pass's arguments."""
        parameters = self._recorder.catalog.all_parameters().tensors
        ids_before = [_attribute_ids(parameter) for parameter in parameters]
        is_searched = self._recorder.step == _SEARCHED_STEP and not self._has_searched
        variables_before = self._tensor_variables() if is_searched else set()
        yield
        if is_searched:
            self._has_searched = True
            self.need_real_backward = bool(self._tensor_variables() - variables_before)
        for parameter, before in zip(parameters, ids_before, strict=True):
            for name, value in vars(parameter).items():
                if type(value) is torch.Tensor and before.get(name) != id(value):
                    self._attributes[id(parameter), name] = (parameter, TensorPattern(value, sizes))

    def fake(self, sizes: Mapping[SizeSource, int]) -> None:
        """Set the parameters' attributes, as the hooks would for arguments of these sizes."""
        for (_, name), (parameter, pattern) in self._attributes.items():
            setattr(parameter, name, pattern.make(sizes))

    def clear(self) -> None:
        """Let go of the parameters."""
        self._attributes.clear()

    def _tensor_variables(self) -> set[tuple[str, str]]:
        names = set()
        for variable in user_variables(self._recorder):
            if type(variable.value) is torch.Tensor:
                names.add((variable.owner, variable.name))
        return names


def _attribute_ids(parameter: torch.Tensor) -> dict[str, int]:
    return {name: id(value) for name, value in vars(parameter).items()}
