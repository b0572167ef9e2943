"""Finds gradients that accumulate in a parameter's attribute `main_grad`, and not in `.grad`.

Megatron and TransformerEngine work so. Their `.grad` is at most one micro-batch's gradient, which
lives for the length of a hook. With fused accumulation it is uninitialised memory, returned only to
make that hook run. So it is never read.
"""

import torch

from ranktrace._tracer.runtime.tensors.fingerprints import FingerprintRows


class MainGradients:
    """What the adapters know about `main_grad`. Parameters go by their ids."""

    def __init__(self) -> None:
        self.are_possible = False  # other jobs are spared the search for the attribute
        self.cleared: set[int] = set()  # since the last backward pass, so they count as absent
        # A collective may be writing these. The fingerprints from just before it stand for them.
        self.being_reduced: set[int] = set()
        self.before_reduction: list[FingerprintRows] = []

    def belongs_to(self, parameter: torch.Tensor) -> bool:
        """Return whether a parameter's gradient accumulates in `main_grad`."""
        return self.are_possible and vars(parameter).get("main_grad") is not None

    def others_among(self, parameters: list[torch.Tensor]) -> list[torch.Tensor]:
        """Return the parameters whose gradients accumulate in `.grad`."""
        if not self.are_possible:
            return parameters
        return [parameter for parameter in parameters if not self.belongs_to(parameter)]

    def end_reductions(self) -> None:
        """Note that every reduction has been waited for."""
        self.being_reduced.clear()
        self.before_reduction = []


main_gradients = MainGradients()


def gradient_of(parameter: torch.Tensor) -> torch.Tensor | None:
    """Return the gradient that a parameter has accumulated, if it has one that can be read now."""
    if not main_gradients.belongs_to(parameter):
        return parameter.grad if parameter.is_leaf else None  # asking a non-leaf warns
    if id(parameter) in main_gradients.cleared or id(parameter) in main_gradients.being_reduced:
        return None
    gradient: torch.Tensor = vars(parameter)["main_grad"]
    return gradient
