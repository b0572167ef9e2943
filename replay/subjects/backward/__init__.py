"""A backward pass, with a tape of the ATen ops that computed its loss.

The tape makes the loss a function of the weights and the batch which can be run again, without the
program's Python code and without collectives. Random draws and discrete choices stay as they were.

What experiments use:

- `taped_backward.py`  `TapedBackward`, the subject. Start here.
- `tape.py`            What a tape is made of: `TapeOp`, `Value`, `Read` and `Weight`.
- `calls.py`           The calls of modules and of custom Functions, and the loader's batches.
- `rerun.py`           Runs ops again, and differentiates them.
- `folding.py`         Small summaries of large tensors, by which those are compared.

How it is recorded:

- `observer.py`        Puts probes around torch, and hands over each distinct backward pass.
- `mode.py`            The dispatch mode, which sees every op.
- `step_tape.py`       Follows one step through its forward passes, backward passes and updates.
- `assembly.py`        Makes the `TapedBackward` when a backward pass begins.
- `taper.py`           Decides what an op becomes on the tape.
- `rerunnable.py`      Makes the functions that call an operator again.
- `storages.py`        Knows which `Value` each storage holds, and preserves those that are stored.
- `flow.py`            Knows whether autograd flows through a read.
- `collectives.py`     Tapes a collective as this rank's part plus a constant.
- `functions.py`       Tapes the calls of custom autograd Functions.
- `modules.py`         Follows the calls of modules, and names weights.
- `batches.py`         Remembers the latest batches, and finds those that fed a loss.
- `real_backward.py`   Watches what the program's own backward pass computes.
- `torch_private.py`   The private torch APIs that only this folder uses.
"""
