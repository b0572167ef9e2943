"""Computes tensor fingerprints: a hash, norm, largest magnitude, non-finite count and sketch.

docs/fingerprints.md defines them. tensors.py is the entry point, and plans.py a faster one for
tensors that are fingerprinted in every step. Four implementations give the same results:

- reference.py is the definition, in NumPy.
- kernel/ is C for CPU tensors, called through native.py and host.py.
- fused/ is a Triton kernel for NVIDIA GPUs, called through deferred.py.
- operators.py uses plain torch operators, for any other device.

A device's results arrive in the pinned memory of ring.py, and whole tensors in that of
downloads.py. accelerator.py has all calls to a device's runtime.

Importing this package, `placement`, `reference` or `native` does not import torch.
"""
