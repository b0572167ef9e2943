"""Watchers of single ATen ops, for the agent inside training and for running a capsule.

- `records.py`        What the watchers report, as plain dataclasses. It does not import torch.
- `observe.py`        Makes those records from live ops and tensors.
- `nan_origin.py`     Traces a NaN or Inf back to the op that produced it.
- `non_finite.py`     Grades such values, and says whether a call made them or passed them on.
- `new_memory.py`     Marks the NaN that uninitialised memory comes with.
- `tensor_access.py`  Lists the ops that read or write certain weights and gradients.
"""
