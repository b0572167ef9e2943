"""Records the tape while the step runs. None of this changes a bit of the training.

- `mode.py`              The dispatch mode, which sees every op.
- `probes.py`            Sees what is no op: modules, batches, Functions, hooks and `no_grad`.
- `step_tape.py`         Follows one step through its forward passes, backward passes and updates.
- `taper.py`             Decides what an op becomes on the tape.
- `reader.py`            Decides what a tensor becomes: a read of a weight or of another value.
- `storages.py`          Knows which `Value` each storage holds, and preserves the stored ones.
- `flow.py`              Knows whether autograd flows through a read.
- `rerunnable.py`        Makes the functions that call an operator again.
- `collectives.py`       Tapes a collective as this rank's part plus a constant.
- `functions.py`         Tapes the calls of custom autograd Functions.
- `modules.py`           Follows the calls of modules, and names weights.
- `batches.py`           Remembers the latest batches, and finds those that fed a loss.
- `backward_watcher.py`  Watches what the program's own backward pass computes.
- `assembly.py`          Makes the `TapedBackward` when a backward pass begins.
"""
