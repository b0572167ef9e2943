"""Capsules: one rank's step as a tape of tensor ops, in a file that runs without script or peers.

`record/` writes the tape inside training, and `run/` runs it in a confined process. They share:

- `index.py`          The tape's entries and tables, which are the capsule format.
- `arguments.py`      How an op's arguments are stored.
- `allowed_ops.py`    The ATen ops that a capsule may run.
- `settings.py`       The settings of torch that decide an op's bits.
- `torch_private.py`  The private torch APIs that only capsules use.
"""
