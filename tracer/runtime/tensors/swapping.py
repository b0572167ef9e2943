"""Lets the recorder drop its weak references before `swap_tensors`, which refuses such tensors.

`Module.to` and `load_state_dict` call that function for tensor subclasses, such as DTensor.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch


def before_swaps(release: Callable[[list[torch.Tensor]], None]) -> None:
    """Call `release` with the two tensors before each swap.

    This is not a probe, because it must also run when nothing is recorded any more.
    """
    swap_tensors: Any = torch.utils.swap_tensors

    @functools.wraps(swap_tensors)
    def release_and_swap(*args: Any, **kwargs: Any) -> Any:
        release([*args, *kwargs.values()])
        return swap_tensors(*args, **kwargs)

    vars(torch.utils)["swap_tensors"] = release_and_swap
