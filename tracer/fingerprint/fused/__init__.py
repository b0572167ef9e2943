"""The Triton kernel that fingerprints many GPU tensors in one launch.

- choice.py is the entry point. It uses the kernel on a device once self_test.py has passed.
- trial.py makes that choice for `trace doctor`.
- launcher.py compiles and launches the kernel, with the table of tensors that table.py builds.
- kernel.py is the kernel, with a fast path in plain.py, a path for any tensor in general.py,
  and shared arithmetic in words.py. Only these four import Triton.
"""
