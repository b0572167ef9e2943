"""Private torch APIs that reach the generator states with which cuDNN applies dropout in RNNs.

They lie in one buffer for each device, in a static variable of ATen. It fills that from the
device's generator at the first call with dropout, and again whenever that generator has been set.
Every RNN call saves the buffer for backward, which is the only way to it from Python.
"""

import warnings
from typing import Any

import torch

from ranktrace._tracer.torch_private.tensors import operators_unobserved


def rnn_dropout_state(device: torch.device) -> torch.Tensor | None:
    """Return the live buffer, if there is one. This neither draws nor waits for the device."""
    return _call_tiny_rnn(device, with_dropout=False)


def set_rnn_dropout_state(device: torch.device, state: torch.Tensor) -> None:
    """Make the next RNN go on from `state`, although the device's generator has just been set."""
    generator = torch.cuda.default_generators[device.index]
    own_state = generator.graphsafe_get_state()
    # ATen refills the buffer now, and draws its seed from a copy. To swap states back, unlike to
    # set one, does not ask for another refill.
    generator.graphsafe_set_state(generator.clone_state())
    try:
        buffer = _call_tiny_rnn(device, with_dropout=True)
    finally:
        generator.graphsafe_set_state(own_state)
    if buffer is not None and buffer.shape == state.shape:
        buffer.data.copy_(state)


def _call_tiny_rnn(device: torch.device, *, with_dropout: bool) -> torch.Tensor | None:
    with operators_unobserved(), torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the weights are not one block of memory
        inputs = torch.zeros(1, 1, 1, dtype=torch.float32, device=device, requires_grad=True)
        weights = [inputs.new_zeros(1, 1), inputs.new_zeros(1, 1)]
        output, _ = torch.rnn_tanh(
            inputs,
            inputs.new_zeros(1, 1, 1),
            weights,
            has_biases=False,
            num_layers=1,
            dropout=0.5,
            train=with_dropout,
            bidirectional=False,
            batch_first=False,
        )
        node: Any = output.grad_fn
        return getattr(node, "_saved_dropout_state", None)  # the node is another without cuDNN
