"""Support for the recording levels below `step`, which see inside a forward or backward pass.

submodules.py     the level `module`: inputs, outputs and gradients of each submodule
node_origins.py   the level `op`: the module and the line of each autograd node
op_calls.py       the level `op`: the interface through which a replay watches each op
same_formulas.py  the level `op`: keeps its dispatch mode from changing results

The dispatch mode itself is in `probes/ops.py`.
"""
