"""A backward pass, with a tape of the ATen ops that computed its loss.

The tape makes the loss a function of the weights and the batch which can be run again, without the
program's Python code and without collectives. Random draws and discrete choices stay as they were.

- `taped_backward.py`  `TapedBackward`, the subject. Start here.
- `tape.py`            What a tape is made of: `TapeOp`, `Value`, `Read` and `Weight`.
- `calls.py`           The calls of modules and of custom Functions, and the loader's batches.
- `real_backward.py`   What the program's own backward pass computed.
- `rerun.py`           Runs ops again, and differentiates them.
- `folding.py`         Small summaries of large tensors, by which those are compared.
- `observer.py`        Hands over each distinct backward pass of the step.
- `record/`            How all this is recorded. Experiments need nothing from there.
- `torch_private.py`   The private torch APIs that only the tape uses.
"""
