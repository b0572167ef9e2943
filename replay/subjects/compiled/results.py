"""What is kept of one run of a call: its outputs, gradients and changes of state."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch

from ranktrace._replay.subjects.compiled.sketches import ResultSketch, sketch_of


class ResultKey(NamedTuple):
    """Names one result of a call. Of state, the result is by how much the call changed it."""

    kind: Literal["output", "state", "gradient", "counter"]
    name: str

    @property
    def is_gradient(self) -> bool:
        """Whether it is a gradient, be it of the experiment's backward or of the call's own."""
        return self.kind == "gradient" or self.name.endswith(".grad")


@dataclass
class CallResults:
    """What came of one run of a call."""

    sketches: dict[ResultKey, ResultSketch] = field(default_factory=dict)
    differentiable: set[ResultKey] = field(default_factory=set)
    integers: set[ResultKey] = field(default_factory=set)
    # Attributes that are no parameter or buffer, and were assigned. Many are only for logging.
    assigned: set[ResultKey] = field(default_factory=set)
    created: set[ResultKey] = field(default_factory=set)  # state that did not exist before
    has_gradients: bool = True  # false if the outputs could not be differentiated
    has_drawn: bool = False  # random numbers

    def add(self, key: ResultKey, tensor: torch.Tensor) -> None:
        """Keep a sketch of one result."""
        self.sketches[key] = sketch_of(tensor)
        if tensor.requires_grad or key.is_gradient:
            self.differentiable.add(key)
        if not tensor.is_floating_point() and not tensor.is_complex():
            self.integers.add(key)
