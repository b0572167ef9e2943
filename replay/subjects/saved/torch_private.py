"""Private parts of `torch.distributed.checkpoint` and TorchScript."""

import torch

# Every save goes through this function, however the program has imported the public ones.
SAVER_MODULE = "torch.distributed.checkpoint.state_dict_saver"
SAVE_STATE = "_save_state_dict"


def is_tracing() -> bool:
    """Return whether `torch.jit.trace` is running."""
    return torch._C._get_tracing_state() is not None
